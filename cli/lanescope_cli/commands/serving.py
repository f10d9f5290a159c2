"""Commands that run servers."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lanescope_cli import options
from lanescope_cli.output import progress, say

if TYPE_CHECKING:
    from lanescope_collector.ingest.rows import IngestSettings
    from lanescope_collector.server.access import Access

_PORT = click.IntRange(1, 65535)
_PEM_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
no_browser_option = click.option("--no-browser", is_flag=True, help="Do not open a browser.")


def _secret_option(flag: str, variable: str, text: str) -> Callable[[options.Command], options.Command]:
    def refuse_empty(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
        # Click takes an empty variable for one that is not set.
        given = os.environ.get(variable) if value is None else value
        if given is not None and not given.strip():
            raise click.BadParameter(f"it is empty. Give a secret, or leave out both {flag} and {variable}.")
        return value

    return click.option(flag, envvar=variable, show_envvar=True, help=text, callback=refuse_empty)


def access_options(command: options.Command) -> options.Command:
    """Add the flags that control who may connect, and pass them to the command as `access`."""

    @click.option("--ui-port", type=_PORT, default=8501, help="The dashboard's port.")
    @click.option("--host", default="127.0.0.1", help="The address to listen on.")
    @_secret_option(
        "--password",
        "LANESCOPE_PASSWORD",
        "Require this password for the dashboard. Any user name is accepted. Defaults to the token.",
    )
    @_secret_option(
        "--token",
        "LANESCOPE_TOKEN",
        "Require this bearer token to send spans and to read /metrics. Defaults to the password.",
    )
    @click.option(
        "--tls-cert", type=_PEM_FILE, help="Serve TLS on every port, with this PEM certificate chain."
    )
    @click.option("--tls-key", type=_PEM_FILE, help="The certificate's private key.")
    @click.option(
        "--insecure", is_flag=True, help="Allow a non-loopback --host without a token, a password or TLS."
    )
    @functools.wraps(command)
    def with_access(
        host: str,
        password: str | None,
        tls_cert: Path | None,
        tls_key: Path | None,
        insecure: bool,
        token: str | None,
        **rest: Any,
    ) -> Any:
        from lanescope.host.addresses import is_loopback
        from lanescope_collector.server.access import Access

        if bool(tls_cert) != bool(tls_key):
            raise click.UsageError("--tls-cert and --tls-key go together.")
        missing = []
        if not token and not password:
            missing.append("--token or --password")
        if not tls_cert:
            missing.append("--tls-cert with --tls-key")
        if missing and not insecure and not is_loopback(host):
            raise click.UsageError(
                f"listening on {host} needs {', '.join(missing)}. To listen without that protection, pass --insecure."
            )
        # Either secret stands in for the other, so that no port is left open.
        access = Access(
            host=host, token=token or password, password=password or token, certificate=tls_cert, key=tls_key
        )
        return command(access=access, **rest)

    return with_access


def server_options(command: options.Command) -> options.Command:
    """Add the flags that `serve`, `demo` and `watch` share, which `run_servers` takes."""
    for option in (
        access_options,
        options.engine,
        options.timezone,
        options.intake,
        click.option(
            "--no-span-metrics",
            is_flag=True,
            help="Serve only the collector's own metrics at /metrics, not the applications'.",
        ),
        click.option(
            "--retention",
            type=options.duration,
            metavar="AGE",
            help="Remove spans older than this, such as 30d.",
        ),
        click.option("--no-ui", is_flag=True, help="Do not serve the dashboard."),
        click.option("--grpc-port", type=_PORT, default=4317, help="The port for OTLP/gRPC."),
        click.option(
            "--http-port", type=_PORT, default=4318, help="The port for OTLP/HTTP, /metrics and /healthz."
        ),
    ):
        command = option(command)
    return command


def run_servers(
    *,
    store: str,
    engine: str | None,
    access: "Access",
    http_port: int,
    grpc_port: int,
    ui_port: int,
    no_ui: bool,
    retention: timedelta | None,
    settings: "IngestSettings",
    no_span_metrics: bool,
    logs: Sequence[Path] = (),
    browser: bool = False,
    follow: Callable[[], object] | None = None,
) -> None:
    """Run the collector and the dashboard until interrupted. `follow` is called about once a second."""
    from lanescope_collector import connect
    from lanescope_collector.server import run
    from lanescope_collector.store.store import Store
    from lanescope_dashboard.launch import in_background
    from lanescope_dashboard.setup import Setup

    opened = Store(store, create=True)
    if engine:
        # A first query reports an unusable engine now, and not on the dashboard's first page.
        connect(store, engine=engine).rows("SELECT 1 FROM spans LIMIT 1")

    def ready() -> None:
        say(f"Store      {opened.location.uri}", err=True)
        say(f"OTLP       {access.url(http_port)} (HTTP), {access.address(grpc_port)} (gRPC)", err=True)
        if not no_ui:
            say(f"Dashboard  {access.url(ui_port)}", err=True)
        if browser and not no_ui and sys.stderr.isatty():
            import threading
            import webbrowser

            threading.Thread(target=webbrowser.open, args=[access.url(ui_port)], daemon=True).start()

    with ExitStack() as stack:
        if not no_ui:
            setup = Setup(
                store=opened.location.uri,
                engine=engine,
                intake=settings,
                collector=access.url(http_port),
                needs_token=bool(access.token),
                logs=_logs_to_name_from(logs, access),
            )
            stack.enter_context(in_background(setup, access, ui_port))
        run.serve(
            opened,
            access,
            http_port=http_port,
            grpc_port=grpc_port,
            retention=retention,
            settings=settings,
            span_metrics=not no_span_metrics,
            follow=follow,
            ready=ready,
        )


def _logs_to_name_from(logs: Sequence[Path], access: "Access") -> tuple[str, ...]:
    """Return where the dashboard may look up names: nowhere, if another machine can open it."""
    from lanescope.host.addresses import is_loopback
    from lanescope_collector.ingest.logs.following import usual_folders

    if not is_loopback(access.host):
        return ()
    return tuple(str(path.absolute()) for path in logs or usual_folders())


@click.command()
@options.store()
@options.logs
@server_options
def serve(**server_flags: Any) -> None:
    """Receive OTLP traces, and serve the dashboard."""
    run_servers(**server_flags)


@click.command()
@options.store("lanescope-demo")
@server_options
@no_browser_option
def demo(no_browser: bool, **server_flags: Any) -> None:
    """Open the dashboard on sample traffic.

    It fills a store with the samples, and then serves it as `serve` does.
    """
    from lanescope_cli.demo.samples import fill
    from lanescope_collector.store.store import Store

    with progress() as bar:
        bar.add_task("Loading recorded traffic and a simulated week", total=None)
        fill(Store(server_flags["store"], create=True))
    run_servers(browser=not no_browser, **server_flags)


@click.command()
@options.store()
@options.engine
@options.timezone
@options.logs
@options.intake
@access_options
def dashboard(
    store: str,
    engine: str | None,
    logs: Sequence[Path],
    settings: "IngestSettings",
    access: "Access",
    ui_port: int,
) -> None:
    """Serve only the dashboard.

    Use it for a store that other processes write to.
    """
    from lanescope_collector import connect
    from lanescope_collector.server.run import listen
    from lanescope_dashboard.server import run
    from lanescope_dashboard.setup import Setup

    reader = connect(store, engine=engine)
    if not reader.damage.faults:
        reader.rows("SELECT 1 FROM spans LIMIT 1")
    listener = listen(access.host, ui_port, "--ui-port")
    say(f"Dashboard  {access.url(ui_port)}", err=True)
    setup = Setup(store=store, engine=engine, intake=settings, logs=_logs_to_name_from(logs, access))
    run(setup, access, listener)


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def grafana(folder: Path) -> None:
    """Write Grafana and Prometheus configuration files to DIR.

    They are a Grafana dashboard with its provisioning, and Prometheus rules and scrape settings.
    """
    from lanescope.errors import LanescopeError
    from lanescope_cli.assets import asset

    source = asset("dashboard")
    files: dict[Path, bytes] = {}
    for name in ("grafana", "prometheus"):
        for path in sorted((source / name).rglob("*")):
            if path.suffix in (".json", ".yml"):
                files[folder / path.relative_to(source)] = path.read_bytes()
    # Every file is checked before any is written, so that a refusal changes nothing.
    for path, data in files.items():
        if path.exists() and path.read_bytes() != data:
            raise LanescopeError("file_exists", f"{path} exists and differs. Name a new folder.")
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        say(str(path))


COMMANDS = (serve, demo, dashboard, grafana)

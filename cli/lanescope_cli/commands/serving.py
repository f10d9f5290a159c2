"""Commands that run servers."""

import functools
import sys
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lanescope_cli import options
from lanescope_cli.output import progress, say

if TYPE_CHECKING:
    from lanescope_collector.ingest.rows import Settings
    from lanescope_collector.server.access import Access

_PORT = click.IntRange(1, 65535)
_PEM = click.Path(exists=True, dir_okay=False, path_type=Path)
no_browser_option = click.option("--no-browser", is_flag=True, help="Do not open a browser.")


def _secret(flag: str, variable: str, text: str) -> Callable[[options.Command], options.Command]:
    return click.option(flag, envvar=variable, show_envvar=True, help=text)


def access_options(command: options.Command) -> options.Command:
    """Adds the flags for who may connect, and passes `access`."""

    @click.option("--ui-port", type=_PORT, default=8501, help="The dashboard's port.")
    @click.option("--host", default="127.0.0.1", help="The address to listen on.")
    @_secret("--password", "LANESCOPE_PASSWORD", "The dashboard's password, for any user name.")
    @click.option("--tls-cert", type=_PEM, help="A PEM certificate chain, for every port.")
    @click.option("--tls-key", type=_PEM, help="The certificate's private key.")
    @click.option(
        "--insecure", is_flag=True, help="Listen beyond loopback without a token, a password or TLS."
    )
    @functools.wraps(command)
    def checked(
        host: str,
        password: str | None,
        tls_cert: Path | None,
        tls_key: Path | None,
        insecure: bool,
        **rest: Any,
    ) -> Any:
        from lanescope_collector.server.access import Access, is_loopback

        if bool(tls_cert) != bool(tls_key):
            raise click.UsageError("--tls-cert and --tls-key go together.")
        given = {
            "--token": rest.get("token", True),
            "--password": password or rest.get("no_ui"),
            "--tls-cert with --tls-key": tls_cert,
        }
        if (missing := [flag for flag, value in given.items() if not value]) and not (
            insecure or is_loopback(host)
        ):
            raise click.UsageError(
                f"listening on {host} needs {', '.join(missing)}. To do without, pass --insecure."
            )
        return command(access=Access(host, rest.pop("token", None), password, tls_cert, tls_key), **rest)

    return checked


def server_options(command: options.Command) -> options.Command:
    for option in (
        access_options,
        options.engine,
        options.intake,
        click.option("--no-span-metrics", is_flag=True, help="Leave applications' metrics out of /metrics."),
        click.option(
            "--retention",
            type=options.duration,
            metavar="AGE",
            help="Remove spans older than this, such as 30d.",
        ),
        _secret("--token", "LANESCOPE_TOKEN", "The bearer token for ingest and /metrics."),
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
    settings: "Settings",
    no_span_metrics: bool,
    browser: bool = False,
    follow: Callable[[], object] | None = None,
) -> None:
    from lanescope_collector import connect
    from lanescope_collector.server import run
    from lanescope_collector.store.store import Store
    from lanescope_dashboard.launch import in_background
    from lanescope_dashboard.setup import Setup

    opened = Store(store, create=True)
    if engine:
        connect(store, engine=engine).rows("SELECT 1 FROM spans LIMIT 1")

    def ready() -> None:
        say(f"Store      {opened.location.uri}", err=True)
        say(f"OTLP       {access.url(http_port)} (HTTP), {access.address(grpc_port)} (gRPC)", err=True)
        if not no_ui:
            say(f"Dashboard  {access.url(ui_port)}", err=True)
        if access.token and not (access.password or no_ui):
            say(
                "warning: the dashboard is open to anyone who reaches it; the token does not guard it. Add --password.",
                err=True,
            )
        if browser and not no_ui and sys.stderr.isatty():
            import threading
            import webbrowser

            threading.Thread(target=webbrowser.open, args=[access.url(ui_port)], daemon=True).start()

    with ExitStack() as stack:
        if not no_ui:
            stack.enter_context(
                in_background(
                    Setup(opened.location.uri, engine, settings, access.url(http_port), bool(access.token)),
                    access,
                    ui_port,
                )
            )
        run.serve(
            opened, access, http_port=http_port, grpc_port=grpc_port,
            retention=retention, settings=settings, span_metrics=not no_span_metrics, follow=follow, ready=ready,
        )  # fmt: skip


@click.command()
@options.store()
@server_options
def serve(**settings: Any) -> None:
    """Receive OTLP traces, and serve the dashboard."""
    run_servers(**settings)


@click.command()
@options.store("lanescope-demo")
@server_options
@no_browser_option
def demo(no_browser: bool, **settings: Any) -> None:
    """Fill a store with sample traffic, serve it, and open the dashboard."""
    from lanescope_cli.demo.samples import fill
    from lanescope_collector.store.store import Store

    with progress() as bar:
        bar.add_task("Loading recorded traffic and a simulated week", total=None)
        fill(Store(settings["store"], create=True))
    run_servers(browser=not no_browser, **settings)


@click.command()
@options.store()
@options.engine
@options.intake
@access_options
def dashboard(store: str, engine: str | None, settings: "Settings", access: "Access", ui_port: int) -> None:
    """Serve only the dashboard, for a store that other processes write."""
    from lanescope_collector import connect
    from lanescope_collector.server.run import listen
    from lanescope_dashboard.server import run
    from lanescope_dashboard.setup import Setup

    if not (reader := connect(store, engine=engine)).damage.faults:
        reader.rows("SELECT 1 FROM spans LIMIT 1")
    listener = listen(access.host, ui_port, "--ui-port")
    say(f"Dashboard  {access.url(ui_port)}", err=True)
    run(Setup(store, engine, settings), access, listener)


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def grafana(folder: Path) -> None:
    """Write a Grafana dashboard and provisioning, and Prometheus rules and scrape settings, to DIR."""
    from lanescope.errors import LanescopeError
    from lanescope_cli.assets import asset

    source = asset("dashboard")
    found = (path for name in ("grafana", "prometheus") for path in sorted((source / name).rglob("*")))
    files = {
        folder / path.relative_to(source): path.read_bytes()
        for path in found
        if path.suffix in (".json", ".yml")
    }
    if edited := [path for path, data in files.items() if path.exists() and path.read_bytes() != data]:
        raise LanescopeError("file_exists", f"{edited[0]} exists and differs. Name a new folder.")
    for path, data in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        say(str(path))


COMMANDS = (serve, demo, dashboard, grafana)

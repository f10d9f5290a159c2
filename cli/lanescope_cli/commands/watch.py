"""The `watch` command, which follows agents' logs and serves the dashboard."""

import threading
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lanescope_cli import options
from lanescope_cli.commands.serving import no_browser_option, run_servers, server_options
from lanescope_cli.output import progress, say
from lanescope_cli.signals import handling_termination

if TYPE_CHECKING:
    from lanescope_collector.ingest.logs.following import Follower
    from lanescope_collector.ingest.logs.outbox import Outbox
    from lanescope_collector.ingest.report import Report

POLL_SECONDS = 1
RETRY_SECONDS = 5


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path, exists=True))
@options.store()
@click.option(
    "--collector",
    type=options.collector_url,
    metavar="URL",
    help="Send the calls, with no text, to this shared collector, and serve nothing here. --token is then its token.",
)
@server_options
@no_browser_option
def watch(paths: Sequence[Path], collector: str | None, no_browser: bool, **server_flags: Any) -> None:
    """Follow coding agents' logs, and open the dashboard.

    Without PATHS, it looks in the usual log folders of Claude Code, Codex and pi. It also receives traces, as `serve`
    does.
    """
    from lanescope_collector.derived.deriver import Deriver
    from lanescope_collector.ingest.logs.following import Follower, usual_folders
    from lanescope_collector.ingest.logs.outbox import Outbox, outbox_folder
    from lanescope_collector.store.store import Store

    paths = paths or usual_folders()
    settings = server_flags["settings"]
    store = Store(
        outbox_folder(collector, settings.tenant) if collector else server_flags["store"], create=True
    )
    if retention := server_flags["retention"]:
        store.prune(datetime.now(UTC) - retention)
    follower = Follower(store, settings, paths)
    _read_what_is_there(follower, paths)
    if collector:
        from lanescope.telemetry.sender import otlp_exporter

        _forward(follower, Outbox(store, otlp_exporter(collector, server_flags["access"].token)), collector)
        return
    with progress() as bar:
        bar.add_task("Working out costs and cache misses", total=None)
        Deriver(store).catch_up()
    run_servers(browser=not no_browser, follow=lambda: _warn(follower.poll()), logs=paths, **server_flags)


def _read_what_is_there(follower: "Follower", paths: Sequence[Path]) -> None:
    from lanescope_collector.ingest.logs.formats import agents_in_words
    from lanescope_collector.wording import count

    existing = ", ".join(str(path) for path in paths if path.exists())
    say(f"Looking for logs in {existing or 'the usual folders'}", err=True)
    with progress() as bar:
        task = bar.add_task("Reading logs", total=None)
        report = follower.poll(lambda done, total: bar.update(task, completed=done, total=total))
    _warn(report)
    if report.files:
        say("\n".join([*report.by_kind(), report.summary()]), err=True)
    if follower.unchanged_logs:
        say(f"Nothing is new in {count(follower.unchanged_logs, 'log')}.", err=True)
    elif not report.files:
        say(f"Found no logs of {agents_in_words()} in:", err=True)
        for path in paths:
            note = "" if path.exists() else " (does not exist)"
            say(f"  {path}{note}", err=True)
        say("Still watching there. For logs kept elsewhere, run `lanescope watch PATH`.", err=True)


def _forward(follower: "Follower", outbox: "Outbox", collector: str) -> None:
    """Send new calls to the collector until interrupted. Say only when it stops or starts taking them."""
    from lanescope_collector.wording import count

    shown_url = options.without_secrets(collector)
    stopping = threading.Event()
    was_delivering = None
    with handling_termination(lambda number: stopping.set()):
        while not stopping.is_set():
            sent = outbox.send()
            is_delivering = not outbox.waiting
            if is_delivering and not was_delivering:
                say(
                    f"Sent {count(sent, 'span')} to {shown_url}. New calls follow as they are logged.",
                    err=True,
                )
            elif not is_delivering and was_delivering is not False:
                waiting = count(outbox.waiting, "span")
                say(
                    f"warning: {shown_url} is not taking calls. {waiting} will be sent when it does.",
                    err=True,
                )
            was_delivering = is_delivering
            stopping.wait(POLL_SECONDS if is_delivering else RETRY_SECONDS)
            _warn(follower.poll())


def _warn(report: "Report") -> None:
    for problem in [*report.problems, *report.notices]:
        say(f"warning: {problem}", err=True)


COMMANDS = (watch,)

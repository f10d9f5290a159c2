"""The `watch` command, which follows agents' logs and serves the dashboard."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lanescope_cli import options
from lanescope_cli.commands.serving import no_browser_option, run_servers, server_options
from lanescope_cli.output import progress, say

if TYPE_CHECKING:
    from lanescope_collector.ingest.report import Report


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(path_type=Path, exists=True))
@options.store()
@server_options
@no_browser_option
def watch(paths: Sequence[Path], no_browser: bool, **server_flags: Any) -> None:
    """Follow coding agents' logs, and open the dashboard.

    Without PATHS, it looks in the usual log folders of Claude Code, Codex and pi. It also receives traces, as `serve`
    does.
    """
    from lanescope_collector.derived.deriver import Deriver
    from lanescope_collector.ingest.logs.following import Follower, usual_folders
    from lanescope_collector.ingest.logs.formats import agents_in_words
    from lanescope_collector.store.store import Store
    from lanescope_collector.wording import count

    paths = paths or usual_folders()
    store = Store(server_flags["store"], create=True)
    if retention := server_flags["retention"]:
        store.prune(datetime.now(UTC) - retention)
    follower = Follower(store, server_flags["settings"], paths)
    existing = ", ".join(str(path) for path in paths if path.exists())
    say(f"Looking for logs in {existing or 'the usual folders'}", err=True)
    with progress() as bar:
        task = bar.add_task("Reading logs", total=None)
        report = follower.poll(lambda done, total: bar.update(task, completed=done, total=total))
        bar.update(task, visible=False)
        bar.add_task("Working out costs and cache misses", total=None)
        Deriver(store).catch_up()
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
    run_servers(browser=not no_browser, follow=lambda: _warn(follower.poll()), **server_flags)


def _warn(report: "Report") -> None:
    for problem in [*report.problems, *report.notices]:
        say(f"warning: {problem}", err=True)


COMMANDS = (watch,)

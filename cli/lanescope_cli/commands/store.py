"""Commands that fill, query and maintain a store."""

import sys
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lanescope_cli import options
from lanescope_cli.output import progress, say, show

if TYPE_CHECKING:
    from lanescope_collector.ingest.rows import IngestSettings

_COUNT_DUPLICATE_SPANS = (
    "SELECT count(*) AS n FROM (SELECT 1 FROM spans GROUP BY trace_id, span_id HAVING count(*) > 1)"
)


@click.command()
@click.argument(
    "paths", nargs=-1, required=True, type=click.Path(path_type=Path, allow_dash=True, readable=False)
)
@options.store()
@options.intake
def ingest(paths: Sequence[Path], store: str, settings: "IngestSettings") -> None:
    """Import agents' logs and trace files into a store.

    PATHS are files, folders, or - for standard input. It reads the same logs as `watch`, and traces from OTLP (JSON,
    JSON Lines, protobuf), Jaeger, Tempo and the Python console exporter. Files may be plain, gzip or zstd. Other files
    in a folder are skipped.

    A bad record in a trace file is reported, the rest are imported, and the exit status is 1. A bad line in a log is
    reported, but does not change the exit status.
    """
    from lanescope_collector.derived.rollups import derive_all
    from lanescope_collector.garbage import COMMAND_THRESHOLD, reduce_gc_frequency
    from lanescope_collector.ingest.files import find_files, oldest_first
    from lanescope_collector.ingest.importer import Importer
    from lanescope_collector.store.reader import DuckDbReader
    from lanescope_collector.store.store import Store

    reduce_gc_frequency(COMMAND_THRESHOLD)
    files = oldest_first(find_files(path for path in paths if str(path) != "-"))
    opened = Store(store, create=True)
    importer = Importer(opened, settings)
    size = sum(path.stat().st_size for path in files)
    with progress() as bar:
        task = bar.add_task("Reading", total=size or None)
        if "-" in map(str, paths):
            importer.add_stream(sys.stdin.buffer, "standard input")
        importer.add_paths(files, set(paths), partial(bar.advance, task))
        report = importer.finish()
        bar.add_task("Working out costs and cache misses", total=None)
        derive_all(opened)
        reader = DuckDbReader(opened, partial=True)
        importer.correct_call_count(reader)
    for fault in reader.damage.of_sources:
        say(f"warning: the store is damaged: {fault}. Run `lanescope store repair`.", err=True)
    for problem in report.problems:
        say(f"error [invalid_trace]: {problem}", err=True)
    for notice in report.notices:
        say(f"warning: {notice}", err=True)
    for name in report.without_spans:
        say(f"{name} holds no spans: it is empty, or has only logs or metrics.", err=True)
    say("\n".join([*report.by_kind(), report.summary()]), err=True)
    failed = report.rejected or not report.files
    sys.exit(1 if failed else 0)


@click.command()
@click.argument("query", required=False)
@click.option("--list", "listing", is_flag=True, help="Show the saved queries.")
@options.store()
@options.engine
@options.timezone
@options.output()
def sql(query: str | None, listing: bool, store: str, engine: str | None, form: str) -> None:
    """Run a SQL query on the store's views.

    QUERY is SQL, the name of a saved query, or - to read SQL from standard input.
    """
    from lanescope.errors import LanescopeError
    from lanescope_collector.store.saved import saved_queries, summary
    from lanescope_collector.store.views import PUBLIC

    saved = saved_queries()
    if listing or not query:
        show(({"name": name, "answers": summary(text)} for name, text in saved.items()), form)
        return
    text = saved.get(query, query)
    if query == "-":
        try:
            text = sys.stdin.buffer.read().decode("utf-8-sig")
        except UnicodeError:
            raise LanescopeError(
                "invalid_query", "the SQL on standard input is not UTF-8. Save it as UTF-8."
            ) from None
    batches = options.open_reader(store, engine).batches(text)
    try:
        first = next(batches)
    except LanescopeError as error:
        message = str(error)
        if error.code == "invalid_query":
            message += f"\nThe views are {', '.join(PUBLIC)}. `lanescope sql --list` shows the saved queries."
        raise LanescopeError(error.code, message) from None
    columns = _distinct_names(first.schema.names)
    renamed = (batch.rename_columns(columns) for batch in chain([first], batches))
    rows = chain.from_iterable(batch.to_pylist() for batch in renamed)
    show(rows, form, columns)


def _distinct_names(names: list[str]) -> list[str]:
    """Return the column names, with the column's position appended to any name that repeats an earlier one."""
    distinct = []
    for index, name in enumerate(names):
        if name in names[:index]:
            distinct.append(f"{name}_{index + 1}")
        else:
            distinct.append(name)
    return distinct


@click.group("store")
def store_group() -> None:
    """Inspect and maintain a store."""


@store_group.command()
@options.store()
@options.output()
def info(store: str, form: str) -> None:
    """Show the store's format version, size and time range."""
    from lanescope_collector.store.health import describe
    from lanescope_collector.store.store import Store

    show([describe(Store(store))], form)


@store_group.command()
@options.store()
def check(store: str) -> None:
    """Check the store for damage.

    It verifies every file's checksum, and looks for lost commits, orphaned files and duplicate spans.
    """
    from lanescope_collector.store import health, losses
    from lanescope_collector.store.reader import DuckDbReader
    from lanescope_collector.store.store import Store

    opened = Store(store)
    problems = [f"{problem}. Run `lanescope store repair`." for problem in health.check(opened)]
    if not problems:
        duplicates = DuckDbReader(opened).rows(_COUNT_DUPLICATE_SPANS)[0]["n"]
        if duplicates:
            problems.append(
                f"{duplicates} pairs of trace and span id are stored twice, with different start times."
            )
    for problem in problems:
        say(f"error [store_damaged]: {problem}", err=True)
    if note := losses.note(opened.location):
        say(f"warning: {note}", err=True)
    if problems:
        sys.exit(1)
    say("ok")


@store_group.command()
@options.store()
def repair(store: str) -> None:
    """Repair a damaged store.

    It moves damaged files aside, restores intact ones, and reports any data that was lost.
    """
    from lanescope_collector.derived.rollups import derive_all
    from lanescope_collector.store.repair import repair

    opened, report = repair(store)
    for line in report.done:
        say(line)
    for loss in report.lost:
        say(loss.in_words())
    derive_all(opened)
    if not report.lost:
        say("No span was lost." if report.done else "Nothing is damaged.")


@store_group.command()
@click.option(
    "--before",
    type=options.utc_moment,
    metavar="WHEN",
    help="Remove spans from before this point: an age such as 30d, or a UTC time.",
)
@click.option(
    "--after",
    type=options.utc_moment,
    metavar="WHEN",
    help="Remove spans from after this point, such as those from a machine with a wrong clock.",
)
@click.option("--service", "services", multiple=True, help="Only this service. May be repeated.")
@click.option(
    "--now",
    is_flag=True,
    help="Free the disk space now instead of after an hour. Queries that are running may fail.",
)
@options.store()
def prune(
    before: datetime | None, after: datetime | None, services: tuple[str, ...], now: bool, store: str
) -> None:
    """Remove the spans that match all of the given conditions.

    Calls in that range stay out when an agent's log is read again.
    """
    from lanescope_collector.derived.rollups import derive_all
    from lanescope_collector.store.rewrite import Removal
    from lanescope_collector.store.store import Store
    from lanescope_collector.store.table import to_ms
    from lanescope_collector.wording import count

    if not (before or after or services):
        raise click.UsageError("give --before, --after or --service.")
    if before and after and after >= before:
        raise click.UsageError(
            "no span is both after --after and before --before. To remove both ends, prune twice."
        )
    opened = Store(store)
    # A removal includes both of its ends, whereas --after and --before exclude theirs.
    everything = Removal()
    first_ms = to_ms(after) + 1 if after else everything.first_ms
    last_ms = to_ms(before) - 1 if before else everything.last_ms
    removed = opened.remove(Removal(first_ms=first_ms, last_ms=last_ms, services=services))
    opened.vacuum(now=now)
    bounds = []
    if after:
        bounds.append(f"after {after:%Y-%m-%d %H:%M} UTC")
    if before:
        bounds.append(f"before {before:%Y-%m-%d %H:%M} UTC")
    which = ""
    if services:
        which += f" of {', '.join(services)}"
    if bounds:
        which += f" from {' and '.join(bounds)}"
    say(f"Removed {count(removed, 'span')}{which}.", err=True)
    derive_all(opened)
    opened.vacuum(now=now)


@store_group.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@options.store()
def backup(folder: Path, store: str) -> None:
    """Copy the store to the new folder DIR, as it is at one moment.

    Collectors can go on writing meanwhile. The copy is a store of its own: to restore it, move it into place.
    """
    from lanescope_collector.derived.rollups import derive_all
    from lanescope_collector.store.backup import back_up
    from lanescope_collector.store.store import Store
    from lanescope_collector.wording import count

    copy = back_up(Store(store), folder)
    derive_all(copy)
    _, files = copy.spans.snapshot()
    say(f"Copied {count(sum(file.rows for file in files), 'span')} to {copy.location.uri}.", err=True)


@store_group.command()
@options.store()
def rebuild(store: str) -> None:
    """Rebuild the derived data from the stored spans.

    That is the calls, items, cache causes, rollups and views.sql.
    """
    from lanescope_collector.derived.rollups import derive_all
    from lanescope_collector.store.store import Store

    derive_all(Store(store), rebuild=True)
    say("Rebuilt.", err=True)


@store_group.command()
@options.store()
@options.engine
def register(store: str, engine: str | None) -> None:
    """Create the store's tables and views in Trino.

    Give the Trino server with --engine.
    """
    from lanescope_collector import connect
    from lanescope_collector.derived.deriver import Deriver
    from lanescope_collector.store.store import Store

    if not engine or engine == "duckdb":
        raise click.UsageError("name a Trino with --engine.")
    Deriver(Store(store, create=True)).catch_up()
    connect(store, engine=engine).register()
    say("Registered.", err=True)


COMMANDS = (ingest, sql, store_group)

"""Commands that fill, query and look after a store."""

import sys
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lanescope_cli import options
from lanescope_cli.output import progress, say, show

if TYPE_CHECKING:
    from lanescope_collector.ingest.rows import Settings


@click.command()
@click.argument(
    "paths", nargs=-1, required=True, type=click.Path(path_type=Path, allow_dash=True, readable=False)
)
@options.store()
@options.intake
def ingest(paths: Sequence[Path], store: str, settings: "Settings") -> None:
    """Read agents' logs, trace files, folders, or - for standard input.

    It reads the logs that `watch` does, OTLP (JSON, JSON Lines, protobuf), Jaeger, Tempo and the Python
    console exporter; plain, gzip or zstd. A folder's other files are passed over. A bad record in a trace file is
    reported and the rest are kept; the exit status is then 1. A bad line in a log is only reported.
    """
    from lanescope_collector.derived.rollups import derive_all
    from lanescope_collector.garbage import collect_seldom
    from lanescope_collector.ingest.files import find_files, oldest_first
    from lanescope_collector.ingest.importer import Importer
    from lanescope_collector.store.reader import DuckDbReader
    from lanescope_collector.store.store import Store

    collect_seldom()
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
        importer.settle_count(reader := DuckDbReader(opened, partial=True))
    for fault in reader.damage.of_sources:
        say(f"warning: the store is damaged: {fault}. Run `lanescope store repair`.", err=True)
    for problem in report.problems:
        say(f"error [invalid_trace]: {problem}", err=True)
    for notice in report.notices:
        say(f"warning: {notice}", err=True)
    for name in report.without_spans:
        say(f"{name} holds no spans: it is empty, or has only logs or metrics.", err=True)
    say("\n".join([*report.by_kind(), report.summary()]), err=True)
    sys.exit(1 if report.rejected or not report.files else 0)


@click.command()
@click.argument("query", required=False)
@click.option("--list", "listing", is_flag=True, help="Show the saved queries.")
@options.store()
@options.engine
@options.output()
def sql(query: str | None, listing: bool, store: str, engine: str | None, form: str) -> None:
    """Run QUERY on the views: SQL, the name of a saved query, or - for standard input."""
    from itertools import chain

    from lanescope.errors import LanescopeError
    from lanescope_collector.store.saved import saved_queries, summary
    from lanescope_collector.store.views import PUBLIC

    saved = saved_queries()
    if listing or not query:
        show(({"name": name, "answers": summary(text)} for name, text in saved.items()), form)
        return
    text = sys.stdin.buffer.read().decode("utf-8-sig", "replace") if query == "-" else saved.get(query, query)
    batches = options.open_reader(store, engine).batches(text)
    try:
        first = next(batches)
    except LanescopeError as error:
        hint = f"The views are {', '.join(PUBLIC)}. `lanescope sql --list` shows the saved queries."
        raise LanescopeError(error.code, f"{error}" + f"\n{hint}" * (error.code == "invalid_query")) from None
    names = first.schema.names
    names = [name if name not in names[:index] else f"{name}_{index + 1}" for index, name in enumerate(names)]
    show(
        (row for batch in chain([first], batches) for row in batch.rename_columns(names).to_pylist()),
        form,
        names,
    )


@click.group("store")
def store_group() -> None:
    """Inspect and look after a store."""


@store_group.command()
@options.store()
@options.output()
def info(store: str, form: str) -> None:
    """Show the format, size and time range."""
    from lanescope_collector.store.health import describe
    from lanescope_collector.store.store import Store

    show([describe(Store(store))], form)


@store_group.command()
@options.store()
def check(store: str) -> None:
    """Read every file against its checksum, and look for lost commits, orphaned files and spans stored twice."""
    from lanescope_collector.store import health, losses
    from lanescope_collector.store.reader import DuckDbReader
    from lanescope_collector.store.store import Store

    opened = Store(store)
    problems = [f"{problem}. Run `lanescope store repair`." for problem in health.check(opened)]
    twice = "SELECT count(*) AS n FROM (SELECT 1 FROM spans GROUP BY trace_id, span_id HAVING count(*) > 1)"
    if not problems and (count := DuckDbReader(opened).rows(twice)[0]["n"]):
        problems.append(f"{count} pairs of trace and span id are stored twice, with different start times.")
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
    """Set damaged files aside, take back intact ones, and say what is gone."""
    from lanescope_collector.derived.rollups import derive_all
    from lanescope_collector.store.repair import repair

    opened, report = repair(store)
    for line in (*report.done, *(loss.in_words() for loss in report.lost)):
        say(line)
    derive_all(opened)
    if not report.lost:
        say("No span was lost." if report.done else "Nothing is damaged.")


@store_group.command()
@click.option("--before", type=options.moment, metavar="WHEN", help="An age such as 30d, or a time in UTC.")
@click.option(
    "--after", type=options.moment, metavar="WHEN", help="The same. Use it for spans with a wrong clock."
)
@click.option("--service", "services", multiple=True, help="Only this service. May be repeated.")
@click.option(
    "--now", is_flag=True, help="Free the space at once, not after an hour. Running queries may fail."
)
@options.store()
def prune(
    before: datetime | None, after: datetime | None, services: tuple[str, ...], now: bool, store: str
) -> None:
    """Remove the spans that meet every condition given."""
    from lanescope_collector.derived.rollups import derive_all
    from lanescope_collector.store.rewrite import Removal
    from lanescope_collector.store.store import Store
    from lanescope_collector.store.table import to_ms

    if not (before or after or services):
        raise click.UsageError("give --before, --after or --service.")
    if before and after and after >= before:
        raise click.UsageError(
            "no span is both after --after and before --before. To remove both ends, prune twice."
        )
    opened = Store(store)
    everything = Removal()
    removed = opened.remove(
        Removal(
            to_ms(after) + 1 if after else 0, to_ms(before) - 1 if before else everything.last_ms, services
        )
    )
    opened.vacuum(now=now)
    ends = [
        f"{word} {time:%Y-%m-%d %H:%M} UTC" for word, time in (("after", after), ("before", before)) if time
    ]
    which = f" of {', '.join(services)}" * bool(services) + f" from {' and '.join(ends)}" * bool(ends)
    say(f"Removed {removed:,} spans{which}.", err=True)
    derive_all(opened)
    opened.vacuum(now=now)


@store_group.command()
@options.store()
def rebuild(store: str) -> None:
    """Derive the calls, items, cache causes, rollups and views.sql again from the spans."""
    from lanescope_collector.derived.rollups import derive_all
    from lanescope_collector.store.store import Store

    derive_all(Store(store), rebuild=True)
    say("Rebuilt.", err=True)


@store_group.command()
@options.store()
@options.engine
def register(store: str, engine: str | None) -> None:
    """Make the store's tables and views in the Trino that --engine names."""
    from lanescope_collector import connect
    from lanescope_collector.derived.deriver import Deriver
    from lanescope_collector.store.store import Store

    if not engine or engine == "duckdb":
        raise click.UsageError("name a Trino with --engine.")
    Deriver(Store(store, create=True)).catch_up()
    connect(store, engine=engine).register()
    say("Registered.", err=True)


COMMANDS = (ingest, sql, store_group)

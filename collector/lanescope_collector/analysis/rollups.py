"""Saved answers to the queries that every page of a large store needs.

A rollup names the data files that it was made from. Wherever the store's files differ from those, the query runs on
the views instead. So an answer is never out of date, and a missing or damaged rollup costs only time.
"""

import zlib
from collections.abc import Iterator
from itertools import pairwise

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec import Struct
from msgspec.structs import replace

from lanescope.selection.digests import digest
from lanescope_collector.analysis.queries import Scope, Sql, names_in, render
from lanescope_collector.analysis.subsets import CONDITIONS
from lanescope_collector.store.datafiles import DataFile
from lanescope_collector.store.reader import REACH, Reader
from lanescope_collector.store.schema import TABLES
from lanescope_collector.store.table import from_ms, to_ms

GRAIN_MS = 900_000
REACH_MS = round(1000 * REACH.total_seconds())  # A span can change a row this far from it in time.
ALL_TIME_NS = GRAIN_MS * 10**13  # A bucket that holds everything.
SAMPLE = "sample_calls"
NAMES = (
    "inventory", "series_requests", "series_lanes", "series_drops", "series_calls", "series_cache", "series_spend",
    "series_parts", "release_figures", SAMPLE,
)  # fmt: skip
PIECE_SPANS = 200_000  # A long range is read in pieces of about this size, to bound memory.
END_MS = ALL_TIME_NS // 10**6
ABOVE_ALL_HEX_IDS = "g"

Interval = tuple[int, int]  # In milliseconds, without its end.


class RollupSource(Struct):
    definition: str  # A digest of the query, the views and the prices.
    bound: str  # The sample holds the calls whose ids are below it.
    files: list[DataFile]


def id_bound(share: float) -> str:
    """That share of random span ids sorts below the result."""
    return ABOVE_ALL_HEX_IDS if share >= 1 else f"{int(share * 16**6):06x}"


def read(
    reader: Reader, name: str, scope: Scope, width_ns: int = ALL_TIME_NS, bound: str = ABOVE_ALL_HEX_IDS
) -> pa.Table:
    """The rows of sql/NAME.sql, in buckets of `width_ns`."""
    # Allocations have no model of their own, so their rollups cannot be narrowed to one.
    fits = width_ns % (GRAIN_MS * 10**6) == 0 and not (scope.models and "requests" in names_in(name))
    fits = fits and "" not in scope.models and not (scope.traces or scope.shadow) and not reader.damage.faults
    saved = load(reader, name) if fits else None
    if saved is None or (name == SAMPLE and bound > saved[0].bound):
        return reader.table(query(name, scope, width_ns, bound))
    origin, file = saved
    whole = to_ms(scope.since) if scope.since else 0, to_ms(scope.until) if scope.until else END_MS
    broken_grains = [(end, end + 1) for end in whole if end % GRAIN_MS]
    stale = _whole_grains([*_changes(reader, origin), *broken_grains])
    gaps = [(max(first, whole[0]), min(last, whole[1])) for first, last in stale]
    gaps = [(first, last) for first, last in gaps if first < last]
    wanted = _during(name, whole)
    for gap in stale:
        wanted &= ~_during(name, gap)
    for column, values in (
        ("service", scope.services),
        ("policy_release", scope.releases),
        ("model", scope.models),
    ):
        wanted = wanted & pc.field(column).isin(values) if values else wanted
    if name == SAMPLE:
        wanted &= pc.field("call_id") < bound
    try:
        kept = pq.read_table(file, filters=wanted)
    except (OSError, pa.ArrowException):
        return reader.table(query(name, scope, width_ns, bound))
    scopes = (each for gap in gaps for each in pieces_of(reader, scope, gap))
    rows = pa.concat_tables([kept, *(reader.table(query(name, each, width_ns, bound)) for each in scopes)])
    if name == SAMPLE:
        return rows.sort_by([("start_ns", "ascending"), ("call_id", "ascending")])
    return _add_up(rows, width_ns)


def query(name: str, scope: Scope, width_ns: int, bound: str) -> str:
    return render(name, scope, bucket=Sql(f"start_ns - start_ns % {width_ns}"), bound=bound, **CONDITIONS)


def definition(reader: Reader, name: str) -> str:
    return digest(
        [str(query(name, Scope(), GRAIN_MS, ABOVE_ALL_HEX_IDS)), reader.snapshot and reader.snapshot.views]
    )


def source_files(reader: Reader) -> list[DataFile]:
    return [file for table in TABLES if table.by_time for file in reader.damage.files.get(table.name, ())]


def load(reader: Reader, name: str) -> tuple[RollupSource, pa.BufferReader] | None:
    try:
        if reader.snapshot is None or (data := reader.store.location.read(f"rollups/{name}.rollup")) is None:
            return None
        if zlib.crc32(content := memoryview(data)[4:]) != int.from_bytes(data[:4]):
            return None
        file = pa.BufferReader(content)
        origin = msgspec.json.decode(pq.read_schema(file).metadata[b"origin"], type=RollupSource)
    except (OSError, pa.ArrowException, msgspec.DecodeError):
        return None
    return (origin, file) if origin.definition == definition(reader, name) else None


def _changes(reader: Reader, origin: RollupSource) -> Iterator[Interval]:
    for file in set(origin.files) ^ set(source_files(reader)):
        yield file.first_ms - REACH_MS, file.last_ms + REACH_MS


def _whole_grains(intervals: list[Interval]) -> list[Interval]:
    """Widened to whole grains, and joined where they touch."""
    joined: list[Interval] = []
    for first, last in sorted(intervals):
        first = first - first % GRAIN_MS
        last = last + -last % GRAIN_MS
        if joined and first <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(last, joined[-1][1])
        else:
            joined.append((first, last))
    return joined


def pieces_of(reader: Reader, scope: Scope, interval: Interval) -> list[Scope]:
    cuts = set(interval)
    spans = 0
    for file in reader.damage.files["spans"]:
        if interval[0] < file.last_ms < interval[1] and (spans := spans + file.rows) >= PIECE_SPANS:
            cuts.add(file.last_ms)
            spans = 0
    return [
        replace(scope, since=from_ms(first), until=from_ms(last)) for first, last in pairwise(sorted(cuts))
    ]


def _during(name: str, interval: Interval) -> pc.Expression:
    time = pc.field("start_ns" if name == SAMPLE else "bucket")
    first, last = (min(max(end, 0), END_MS) * 10**6 for end in interval)
    return (time >= first) & (time < last)


def _add_up(rows: pa.Table, width_ns: int) -> pa.Table:
    """Numbers add, first and last times and peaks extend, and every other column is a key."""
    names = rows.schema.names
    rows = rows.set_column(
        names.index("bucket"), "bucket", pc.multiply(pc.divide(rows["bucket"], width_ns), width_ns)
    )
    steps = {
        field.name: {"first_ns": "min", "last_ns": "max", "peak_input_tokens": "max"}.get(field.name, "sum")
        for field in rows.schema
        if field.name != "bucket" and (pa.types.is_integer(field.type) or pa.types.is_floating(field.type))
    }
    totals = rows.group_by([name for name in names if name not in steps], use_threads=False).aggregate(
        list(steps.items())
    )
    return totals.rename_columns({f"{name}_{step}": name for name, step in steps.items()}).select(names)

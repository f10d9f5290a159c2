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
from lanescope_collector.analysis.queries import Scope, Sql, placeholders_in, render
from lanescope_collector.analysis.subsets import CONDITIONS
from lanescope_collector.store.datafiles import DataFile
from lanescope_collector.store.reader import REACH_MS, Reader
from lanescope_collector.store.schema import TABLES
from lanescope_collector.store.table import from_ms, to_ms

NS_PER_MS = 10**6
GRAIN_MS = 900_000  # A grain is the quarter hour that one row of a rollup covers.
ALL_TIME_NS = GRAIN_MS * 10**13  # A bucket that holds everything.
SAMPLE = "sample_calls"
NAMES = (
    "inventory", "series_requests", "series_lanes", "series_drops", "series_calls", "series_cache", "series_spend",
    "series_parts", SAMPLE,
)  # fmt: skip
PIECE_SPANS = 200_000  # A long range is read in pieces of about this size, to bound memory.
END_MS = ALL_TIME_NS // NS_PER_MS
ABOVE_ALL_HEX_IDS = "g"
_CHECKSUM_BYTES = 4  # A rollup file is a CRC-32 followed by Parquet.
# These columns are not summed when buckets merge.
_AGGREGATES = {"first_ns": "min", "last_ns": "max", "peak_input_tokens": "max"}

Interval = tuple[int, int]  # The start and the exclusive end, in milliseconds.


class RollupSource(Struct):
    """This records what a rollup was made from, so that a reader can tell where it is out of date."""

    definition: str  # A digest of the query, the views and the prices.
    bound: str  # The sample holds the calls whose ids are below it.
    files: list[DataFile]
    until_ms: int  # It holds nothing from this time on.


def id_bound(share: float) -> str:
    """Return the id below which that share of random span ids sorts."""
    if share >= 1:
        return ABOVE_ALL_HEX_IDS
    return f"{int(share * 16**6):06x}"


def read(
    reader: Reader,
    name: str,
    scope: Scope,
    width_ns: int = ALL_TIME_NS,
    bound: str = ABOVE_ALL_HEX_IDS,
    shift_ns: int = 0,
) -> pa.Table:
    """Return the rows of sql/NAME.sql in buckets of `width_ns`, from the rollup wherever it is current.

    Buckets begin `shift_ns` before the multiples of their width, so that they can follow local days.
    """

    def from_views(part: Scope) -> pa.Table:
        return reader.table(query(name, part, width_ns, bound, shift_ns))

    saved = load(reader, name) if _can_use_rollup(reader, name, scope, width_ns) else None
    if saved is None:
        return from_views(scope)
    origin, file = saved
    if name == SAMPLE and bound > origin.bound:
        # The saved sample is smaller than the one that is asked for.
        return from_views(scope)

    since_ms = to_ms(scope.since) if scope.since else 0
    until_ms = to_ms(scope.until) if scope.until else END_MS
    # The rollup cannot answer for a grain whose files changed, or which the range covers only in part.
    partial_grains = [(edge, edge + 1) for edge in (since_ms, until_ms) if edge % GRAIN_MS]
    stale = _whole_grains([*_stale_intervals(reader, origin), *partial_grains])

    wanted = _time_filter(name, (since_ms, until_ms))
    for interval in stale:
        wanted &= ~_time_filter(name, interval)
    for column, values in (
        ("service", scope.services),
        ("policy_release", scope.releases),
        ("model", scope.models),
    ):
        if values:
            wanted &= pc.field(column).isin(values)
    if name == SAMPLE:
        wanted &= pc.field("call_id") < bound
    try:
        tables = [pq.read_table(file, filters=wanted)]
    except (OSError, pa.ArrowException):
        return from_views(scope)

    for stale_start, stale_end in stale:
        start = max(stale_start, since_ms)
        end = min(stale_end, until_ms)
        if start < end:
            for piece in pieces_of(reader, scope, (start, end)):
                tables.append(from_views(piece))
    rows = pa.concat_tables(tables)
    if name == SAMPLE:
        return rows.sort_by([("start_ns", "ascending"), ("call_id", "ascending")])
    return _merge_buckets(rows, width_ns, shift_ns)


def _can_use_rollup(reader: Reader, name: str, scope: Scope, width_ns: int) -> bool:
    if width_ns % (GRAIN_MS * NS_PER_MS) != 0:
        return False
    if scope.models and "requests" in placeholders_in(name):
        # Allocations have no model of their own, so their rollups cannot be narrowed to one.
        return False
    if "" in scope.models or scope.tenants or scope.tasks or scope.traces or scope.shadow:
        return False
    return not reader.damage.faults


def query(name: str, scope: Scope, width_ns: int, bound: str, shift_ns: int = 0) -> str:
    """Return the SQL that computes a rollup from the views."""
    bucket = Sql(f"start_ns - (start_ns + {shift_ns}) % {width_ns}")
    return render(name, scope, bucket=bucket, bound=bound, **CONDITIONS)


def definition(reader: Reader, name: str) -> str:
    """Return a digest that changes whenever the query, the views or the prices do."""
    sql = query(name, Scope(), width_ns=GRAIN_MS, bound=ABOVE_ALL_HEX_IDS)
    views = reader.snapshot.views if reader.snapshot else None
    return digest([str(sql), views])


def source_files(reader: Reader) -> list[DataFile]:
    """Return the data files that a rollup made now would come from."""
    files: list[DataFile] = []
    for table in TABLES:
        if table.by_time:
            files.extend(reader.damage.files.get(table.name, ()))
    return files


def load(reader: Reader, name: str) -> tuple[RollupSource, pa.BufferReader] | None:
    """Return a rollup's source and its Parquet data, or None if it is missing, damaged or defined
    differently.
    """
    try:
        if reader.snapshot is None:
            return None
        data = reader.store.location.read(f"rollups/{name}.rollup")
        if data is None:
            return None
        checksum = int.from_bytes(data[:_CHECKSUM_BYTES])
        content = memoryview(data)[_CHECKSUM_BYTES:]
        if zlib.crc32(content) != checksum:
            return None
        file = pa.BufferReader(content)
        origin = msgspec.json.decode(pq.read_schema(file).metadata[b"origin"], type=RollupSource)
    except (OSError, pa.ArrowException, msgspec.DecodeError):
        return None
    if origin.definition != definition(reader, name):
        return None
    return origin, file


def _stale_intervals(reader: Reader, origin: RollupSource) -> Iterator[Interval]:
    """Yield the time that the rollup leaves out, and that affected by each file added or removed since it was made."""
    if origin.until_ms < END_MS:
        yield origin.until_ms, END_MS
    for file in set(origin.files) ^ set(source_files(reader)):
        yield file.first_ms - REACH_MS, file.last_ms + REACH_MS


def _whole_grains(intervals: list[Interval]) -> list[Interval]:
    """Widen the intervals to whole grains, and join those that touch."""
    joined: list[Interval] = []
    for first, last in sorted(intervals):
        first = first // GRAIN_MS * GRAIN_MS
        last = (last + GRAIN_MS - 1) // GRAIN_MS * GRAIN_MS
        if joined and first <= joined[-1][1]:
            previous_first, previous_last = joined.pop()
            joined.append((previous_first, max(last, previous_last)))
        else:
            joined.append((first, last))
    return joined


def pieces_of(reader: Reader, scope: Scope, interval: Interval) -> list[Scope]:
    """Split the interval into scopes that each hold about PIECE_SPANS spans."""
    start, end = interval
    cuts = {start, end}
    spans = 0
    for file in reader.damage.files["spans"]:
        if not start < file.last_ms < end:
            continue
        spans += file.rows
        if spans >= PIECE_SPANS:
            cuts.add(file.last_ms)
            spans = 0
    return [
        replace(scope, since=from_ms(first), until=from_ms(last)) for first, last in pairwise(sorted(cuts))
    ]


def _time_filter(name: str, interval: Interval) -> pc.Expression:
    time = pc.field("start_ns" if name == SAMPLE else "bucket")
    start, end = interval
    start_ns = min(max(start, 0), END_MS) * NS_PER_MS
    end_ns = min(max(end, 0), END_MS) * NS_PER_MS
    return (time >= start_ns) & (time < end_ns)


def _merge_buckets(rows: pa.Table, width_ns: int, shift_ns: int) -> pa.Table:
    """Merge the rows into buckets of `width_ns`, aggregating the numbers and grouping by all else."""
    names = rows.schema.names
    # The division is of integers, so this rounds each time down to the start of its bucket.
    whole_widths = pc.divide(pc.add(rows["bucket"], shift_ns), width_ns)
    buckets = pc.subtract(pc.multiply(whole_widths, width_ns), shift_ns)
    rows = rows.set_column(names.index("bucket"), "bucket", buckets)

    aggregates = {}
    for field in rows.schema:
        is_number = pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
        if is_number and field.name != "bucket":
            aggregates[field.name] = _AGGREGATES.get(field.name, "sum")
    keys = [name for name in names if name not in aggregates]
    totals = rows.group_by(keys, use_threads=False).aggregate(list(aggregates.items()))
    original_names = {f"{name}_{function}": name for name, function in aggregates.items()}
    return totals.rename_columns(original_names).select(names)

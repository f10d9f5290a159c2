"""Keeps rollups/ in step with the store. A rollup is Parquet, behind four bytes of checksum."""

import io
import time
import zlib

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from lanescope_collector.analysis import rollups
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.derived.deriver import Deriver
from lanescope_collector.store import freshness
from lanescope_collector.store.reader import REACH_MS, DuckDbReader, Reader
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import from_ms

MAX_SAMPLED = 1 / 16  # The sample holds at most this share of the calls.
SAMPLED_SPANS = 500_000  # The share is lowered so that the sample covers at most this many spans.


def update_rollups(reader: Reader, *, rebuild: bool = False, is_being_written: bool = False) -> None:
    """Rewrite each rollup whose source files have changed. A small store gets no rollups.

    While spans are arriving, the hour that they can change is left out, since it would be out of date at once.
    """
    reader.refresh()
    if reader.damage.faults:
        return
    location = reader.store.location
    spans = sum(file.rows for file in reader.damage.files["spans"])
    with reader.store.storage_errors():
        present = {entry.base_name for entry in location.listing("rollups")}
        for name in present:
            # Earlier releases kept other files here, and some name conversations that may since have been pruned.
            if name.endswith((".parquet", "answers")):
                location.delete(f"rollups/{name}")
    if not (freshness.is_large(reader.store) or "inventory.rollup" in present):
        return
    until_ms = rollups.END_MS
    if is_being_written:
        settled_ms = round(1000 * time.time()) - REACH_MS
        until_ms = settled_ms - settled_ms % rollups.GRAIN_MS
    for name in rollups.NAMES:
        saved = None if rebuild else rollups.load(reader, name)
        if saved and saved[0].files == rollups.source_files(reader) and saved[0].until_ms >= until_ms:
            continue
        sampled_share = min(MAX_SAMPLED, SAMPLED_SPANS / max(1, spans))
        saved_bound = saved[0].bound if saved else rollups.ABOVE_ALL_HEX_IDS
        bound = min(rollups.id_bound(sampled_share), saved_bound)
        width = rollups.GRAIN_MS * 10**6
        if saved:
            rows = rollups.read(reader, name, Scope(until=from_ms(until_ms)), width, bound)
        else:
            pieces = rollups.pieces_of(reader, Scope(), (0, until_ms))
            rows = pa.concat_tables(
                reader.table(rollups.query(name, piece, width, bound)) for piece in pieces
            )
        origin = rollups.RollupSource(
            definition=rollups.definition(reader, name),
            bound=bound,
            files=rollups.source_files(reader),
            until_ms=until_ms,
        )
        rows = rows.replace_schema_metadata({"origin": msgspec.json.encode(origin)})
        sink = io.BytesIO()
        pq.write_table(rows, sink, compression="zstd")
        parquet = sink.getvalue()
        checksum = zlib.crc32(parquet).to_bytes(4)
        with reader.store.storage_errors():
            location.replace(f"rollups/{name}.rollup", checksum + parquet, durable=False)


def derive_all(store: Store, *, rebuild: bool = False) -> None:
    """Bring the derived tables and the rollups up to date, after a command has written to the store."""
    Deriver(store).catch_up(rebuild=rebuild)
    update_rollups(DuckDbReader(store, partial=True), rebuild=rebuild)

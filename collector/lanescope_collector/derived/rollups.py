"""Keeps rollups/ in step with the store. A rollup is Parquet, behind four bytes of checksum."""

import io
import zlib
from collections.abc import Sequence

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from lanescope_collector.analysis import prepared, rollups
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.store.reader import Reader

MAX_SAMPLED = 1 / 16  # The share of calls in the sample,
SAMPLED_SPANS = 500_000  # and a cap on the spans that it stands on.


def update_rollups(reader: Reader, names: Sequence[str] = rollups.NAMES, *, rebuild: bool = False) -> None:
    reader.refresh()
    assert not reader.trailing, "a rollup must hold every call of the files that it names"
    if reader.damage.faults:
        return
    location, spans = (
        reader.store.location,
        sum(file.rows for file in rollups.source_files(reader, "inventory")),
    )
    for name in names:
        path, saved = f"rollups/{name}.rollup", None if rebuild else rollups.load(reader, name)
        if spans < rollups.MIN_SPANS and location.read(path) is None:
            continue
        if saved and saved[0].files == rollups.source_files(reader, name):
            continue
        bound = min(
            rollups.id_bound(min(MAX_SAMPLED, SAMPLED_SPANS / max(1, spans))),
            saved[0].bound if saved else rollups.EVERY_ID,
        )
        width = rollups.GRAIN_MS * 10**6
        if saved:
            rows = rollups.read(reader, name, Scope(), width, bound)
        else:
            pieces = rollups.pieces_of(reader, Scope(), (0, rollups.END_MS))
            rows = pa.concat_tables(reader.table(rollups.query(name, each, width, bound)) for each in pieces)
        origin = rollups.Origin(rollups.definition(reader, name), bound, rollups.source_files(reader, name))
        rows = rows.replace_schema_metadata({"origin": msgspec.json.encode(origin)})
        pq.write_table(rows, sink := io.BytesIO(), compression="zstd")
        with reader.store.reaching():
            location.replace(path, zlib.crc32(sink.getvalue()).to_bytes(4) + sink.getvalue(), durable=False)
            location.delete(f"rollups/{name}.parquet")  # As format 1 kept it.


def update_answers(reader: Reader, *, rebuild: bool = False) -> None:
    reader.refresh()
    if reader.damage.faults or not prepared.is_large(reader):
        return
    if rebuild or (saved := prepared.load(reader)) is None or saved.as_of:
        from lanescope_collector.derived.answers import prepare_answers  # A small store never needs pandas.

        prepare_answers(reader)


def update_all(reader: Reader, *, rebuild: bool = False) -> None:
    update_rollups(reader, rebuild=rebuild)
    update_answers(reader, rebuild=rebuild)

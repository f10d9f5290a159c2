"""Processes that decode for a busy collector. None is started until requests have to wait for each other."""

import threading
from functools import cache

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from lanescope.telemetry.records import RECORDS
from lanescope_collector import workers
from lanescope_collector.arrow_bytes import from_bytes, to_bytes
from lanescope_collector.ingest.rows import IngestSettings, RowMaker
from lanescope_collector.server.decoding import Event, SpanBatch, decode

MAX_HELPERS = 3  # More would only wait for the one writer.
MAX_ANSWER_BYTES = 32 * 2**20
_row_maker = cache(RowMaker)


class _PackedBatch(Struct):
    """A SpanBatch as bytes, in which form it passes between processes."""

    spans: bytes
    nodes: bytes
    other_fields: bytes


class Decoders:
    """A pool of helper processes that decode request bodies."""

    def __init__(self, settings: IngestSettings) -> None:
        self._settings = IngestSettings(keep=tuple(settings.keep), tenant_attribute=settings.tenant_attribute)
        # The collector and upkeep need a core each.
        count = max(0, min(MAX_HELPERS, workers.cores() - 2))
        self._slots = threading.Semaphore(2 * count)  # When all are taken, the collector decodes too.
        self._pool = workers.Pool(count)

    def decode(self, body: bytes, is_json: bool) -> list[SpanBatch] | None:
        """Decode a body in a helper process, or return None if the caller must decode it itself.

        That happens when all helpers are busy, one has died, or the batches are too large to hold at once.
        """
        if not self._slots.acquire(blocking=False):
            return None
        try:
            packed = self._pool.run(_decode_whole, body, is_json, self._settings)
            return None if packed is None else list(map(_unpack, packed))
        except workers.WorkerDied:
            return None
        finally:
            self._slots.release()

    def close(self) -> None:
        self._pool.close()


def _decode_whole(body: bytes, is_json: bool, settings: IngestSettings) -> list[_PackedBatch] | None:
    """Return all of a body's batches, or None if they are too large. This runs in a helper process."""
    batches = []
    size = 0
    for batch in decode(body, is_json, _row_maker(settings)):
        size += batch.size
        if size > MAX_ANSWER_BYTES:
            return None
        batches.append(_pack(batch))
    return batches


def _pack(batch: SpanBatch) -> _PackedBatch:
    events: list[tuple[object, ...] | None] = []
    for event in batch.events:
        if event is None:
            events.append(None)
        else:
            record, seconds, trace_id = event
            events.append((record.span_name, astuple(record), seconds, trace_id))
    other_fields = msgspec.msgpack.encode((events, batch.rejected, batch.problem, batch.is_last))
    return _PackedBatch(spans=to_bytes(batch.spans), nodes=to_bytes(batch.nodes), other_fields=other_fields)


def _unpack(packed: _PackedBatch) -> SpanBatch:
    packed_events, rejected, problem, is_last = msgspec.msgpack.decode(packed.other_fields)
    events: list[Event | None] = []
    for event in packed_events:
        if event is None:
            events.append(None)
        else:
            span_name, fields, seconds, trace_id = event
            events.append((RECORDS[span_name](*fields), seconds, trace_id))
    return SpanBatch(
        spans=from_bytes(packed.spans),
        nodes=from_bytes(packed.nodes),
        events=events,
        rejected=rejected,
        problem=problem,
        is_last=is_last,
    )

"""Processes that decode for a busy collector. None is started until requests have to wait for each other."""

import threading
from functools import cache

import msgspec
from msgspec.structs import astuple

from lanescope.telemetry.records import RECORDS
from lanescope_collector import workers
from lanescope_collector.arrow_bytes import from_bytes, to_bytes
from lanescope_collector.ingest.rows import RowMaker, Settings
from lanescope_collector.server.decoding import SpanBatch, decode

MAX_HELPERS = 3  # More would only wait for the one writer.
MAX_ANSWER_BYTES = 32 * 2**20
_Packed = tuple[bytes, bytes, bytes]
_maker = cache(RowMaker)


class Decoders:
    def __init__(self, settings: Settings) -> None:
        self._settings = Settings(tuple(settings.keep), settings.tenant_attribute)
        count = min(MAX_HELPERS, workers.cores() - 1)
        self._places = threading.Semaphore(2 * count)  # Past that, the collector decodes too.
        self._pool = workers.Pool(count)

    def decode(self, body: bytes, is_json: bool) -> list[SpanBatch] | None:
        """None if the caller must do it: they are all busy, one has died, or the batches are too large to hold."""
        if not self._places.acquire(blocking=False):
            return None
        try:
            packed = self._pool.run(_decode_whole, body, is_json, self._settings)
            return None if packed is None else list(map(_unpack, packed))
        except workers.WorkerDied:
            return None
        finally:
            self._places.release()

    def close(self) -> None:
        self._pool.close()


def _decode_whole(body: bytes, is_json: bool, settings: Settings) -> list[_Packed] | None:
    batches = []
    size = 0
    for batch in decode(body, is_json, _maker(settings)):
        if (size := size + batch.size) > MAX_ANSWER_BYTES:
            return None
        batches.append(_pack(batch))
    return batches


def _pack(batch: SpanBatch) -> _Packed:
    events = [event and (event[0].span_name, astuple(event[0]), *event[1:]) for event in batch.events]
    rest = msgspec.msgpack.encode((events, batch.rejected, batch.problem, batch.is_last))
    return to_bytes(batch.spans), to_bytes(batch.nodes), rest


def _unpack(packed: _Packed) -> SpanBatch:
    listed, *rest = msgspec.msgpack.decode(packed[2])
    events = [event and (RECORDS[event[0]](*event[1]), event[2], event[3]) for event in listed]
    return SpanBatch(from_bytes(packed[0]), from_bytes(packed[1]), events, *rest)

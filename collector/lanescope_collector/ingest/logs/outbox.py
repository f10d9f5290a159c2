"""Sends a person's logged calls to a shared collector.

The calls are first read into a private store, which has already dropped their text and their repeats. Its spans keep
their ids on the way, so one that is sent twice is stored once.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult
from opentelemetry.trace import SpanContext

from lanescope.prompts.items import Caching, Prompt
from lanescope.prompts.packing import pack
from lanescope.prompts.tree import Node, items_of
from lanescope.telemetry.emitter import span_attributes
from lanescope.telemetry.records import CallRecord
from lanescope.telemetry.sender import BATCH_BYTES
from lanescope_collector.ingest.logs.calls import hex_id
from lanescope_collector.store import schema
from lanescope_collector.store.reader import DuckDbReader
from lanescope_collector.store.store import Store
from lanescope_collector.store.views import id_set

SENT_FILE = "sent.bin"  # The ids of the spans that the collector has taken, at eight bytes each.
READ_SPANS = 2000
_RECORD_COLUMNS = [name for name in CallRecord.__struct_fields__ if name in schema.SPANS.names]
_SPAN_COLUMNS = (
    "trace_id span_id start_ns duration_ns service service_version dialect revision prompt_node caching"
)


def outbox_folder(collector: str, tenant: str | None) -> Path:
    """Return the private store for one collector and tenant. Nothing else is read into it, so nothing else is sent."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return state / "lanescope" / f"outbox-{hex_id(collector.rstrip('/'), tenant)[:16]}"


class Outbox:
    def __init__(self, store: Store, exporter: SpanExporter) -> None:
        self._store = store
        self._exporter = exporter
        self._reader = DuckDbReader(store, partial=True)
        self._sent = np.frombuffer(store.location.read(SENT_FILE) or b"", dtype=np.uint64)
        self._finished_version: int | None = None
        self.waiting = 0  # The spans that the last `send` could not deliver.

    def send(self) -> int:
        """Send the spans that the collector has not taken yet, and return how many it took."""
        version, _ = self._store.spans.snapshot()
        if version == self._finished_version:
            return 0
        unsent = self._unsent_ids()
        self.waiting = len(unsent)
        for batch in self._batches(unsent):
            if self._exporter.export(batch) != SpanExportResult.SUCCESS:
                break
            self._note_sent(batch)
            self.waiting -= len(batch)
        if not self.waiting:
            self._finished_version = version
        return len(unsent) - self.waiting

    def _unsent_ids(self) -> list[str]:
        self._reader.refresh()
        ids = self._reader.table("SELECT span_id FROM _spans ORDER BY start_ns")["span_id"].to_pylist()
        was_sent = np.isin(np.array([int(span_id, 16) for span_id in ids], dtype=np.uint64), self._sent)
        return [span_id for span_id, is_done in zip(ids, was_sent, strict=True) if not is_done]

    def _batches(self, ids: list[str]) -> Iterator[list[ReadableSpan]]:
        columns = ", ".join([*_SPAN_COLUMNS.split(), *_RECORD_COLUMNS])
        for start in range(0, len(ids), READ_SPANS):
            wanted = id_set(ids[start : start + READ_SPANS])
            rows = self._reader.rows(
                f"SELECT {columns} FROM _spans WHERE span_id IN {wanted} ORDER BY start_ns"
            )
            tips = self._store.nodes.load(
                row["prompt_node"] for row in rows if row["prompt_node"] is not None
            )
            batch = []
            size = 0
            for row in rows:
                record = _record_of(row, tips.get(row["prompt_node"]))
                batch.append(_span_of(row, record))
                size += len(record.items or "")
                if size >= BATCH_BYTES:
                    yield batch
                    batch = []
                    size = 0
            if batch:
                yield batch

    def _note_sent(self, batch: list[ReadableSpan]) -> None:
        ids = np.array([span.context.span_id for span in batch], dtype=np.uint64)
        self._sent = np.concatenate([self._sent, ids])
        with self._store.storage_errors():
            self._store.location.replace(SENT_FILE, self._sent.tobytes())


def _record_of(row: dict[str, Any], tip: Node | None) -> CallRecord:
    fields = {name: row[name] for name in _RECORD_COLUMNS if row[name] is not None}
    record = CallRecord(**fields, log_dialect=row["dialect"], log_revision=row["revision"])
    if tip:
        record.items = pack(Prompt(items_of(tip), msgspec.json.decode(row["caching"], type=Caching)))
    return record


def _span_of(row: dict[str, Any], record: CallRecord) -> ReadableSpan:
    resource = {"service.name": row["service"]}
    if row["service_version"]:
        resource["service.version"] = row["service_version"]
    return ReadableSpan(
        name=CallRecord.span_name,
        context=SpanContext(int(row["trace_id"], 16), int(row["span_id"], 16), is_remote=False),
        resource=Resource(resource),
        attributes=span_attributes(record),
        start_time=row["start_ns"],
        end_time=row["start_ns"] + row["duration_ns"],
    )

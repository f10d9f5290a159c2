"""Turns logged calls into spans, each call once.

A stored span never changes. So a call that was read while its answer was still being logged is stored again, as a
higher revision in the same trace, and the views keep the highest.
"""

from collections.abc import Sequence
from functools import cached_property

from lanescope.prompts.digests import Digester
from lanescope.prompts.items import Caching
from lanescope_collector.ingest.logs.calls import LoggedCall, hex_id
from lanescope_collector.ingest.spans import ModelCall, Span
from lanescope_collector.store.reader import DuckDbReader
from lanescope_collector.store.store import Store
from lanescope_collector.store.views import many

Logged = tuple[str, LoggedCall]  # With the agent's service.


class SpanMaker:
    def __init__(self, store: Store, digester: Digester) -> None:
        self._store = store
        self._key = digester.key

    @cached_property
    def _reader(self) -> DuckDbReader:
        return DuckDbReader(self._store, partial=True)

    def new_spans(self, calls: Sequence[Logged]) -> list[Span | None]:
        """A span for each call, or None where it, or a fuller account of it, is already there."""
        traces = [[hex_id(service, key) for key in (call.key, *call.copy_of)] for service, call in calls]
        known = self._stored([trace for each in traces for trace in each])
        spans: list[Span | None] = []
        for (service, call), (trace, *originals) in zip(calls, traces, strict=True):
            revision, start_ns = known.get(trace, (-1, call.start_ns))
            if revision >= call.revision or any(each in known for each in originals):
                spans.append(None)
            else:
                known[trace] = (call.revision, start_ns)
                spans.append(span_of(service, call, trace, start_ns, self._key))
        return spans

    def _stored(self, traces: list[str]) -> dict[str, tuple[int, int]]:
        """The highest revision of each, and its start."""
        if not self._store.spans.snapshot()[1]:
            return {}
        self._reader.refresh()
        rows = self._reader.rows(
            "SELECT trace_id, max(revision) AS revision, min(start_ns) AS start_ns FROM _spans "
            f"WHERE kind = 'model_call' AND revision IS NOT NULL AND trace_id IN {many(traces)} GROUP BY 1"
        )
        return {row["trace_id"]: (row["revision"], row["start_ns"]) for row in rows}


def span_of(service: str, call: LoggedCall, trace: str, start_ns: int, digest_key: int | None) -> Span:
    dialect = f"{service.replace('-', '_')}_log"
    caching = Caching(settings=call.settings, key=digest_key, partial=True)
    described = ModelCall(dialect, call.record, call.tip, caching, revision=call.revision)
    resource = {"service.name": service, "service.version": call.version}
    end_ns = start_ns + max(10**6, call.end_ns - call.start_ns)
    span_id = hex_id(trace, call.revision)[:16]
    return Span(trace, span_id, None, "chat", start_ns, end_ns, {}, resource, call=described)

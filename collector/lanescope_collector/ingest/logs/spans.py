"""Turns logged calls into spans, each call once.

A stored span never changes. So a call that was read while its answer was still being logged is stored again, as a
higher revision in the same trace, and the views keep the highest.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain

from msgspec import Struct

from lanescope.prompts.digests import Digester
from lanescope.prompts.items import Caching
from lanescope_collector.ingest.logs.calls import NS_PER_MS, READERS_RELEASE, LoggedCall, hex_id
from lanescope_collector.ingest.spans import ModelCall, Span
from lanescope_collector.store.reader import DuckDbReader
from lanescope_collector.store.store import Store
from lanescope_collector.store.views import id_set

_RELEASE_SHIFT = 56


class ServiceCall(Struct):
    """A logged call, with the service name of the agent that made it."""

    service: str
    call: LoggedCall


class _KnownCall(Struct):
    """The highest revision of a call that has a span, and the start time that all its revisions share."""

    revision: int
    start_ns: int


class SpanMaker:
    """Makes spans for the logged calls that the store lacks. Each call has a trace of its own."""

    def __init__(self, store: Store, digester: Digester) -> None:
        self._store = store
        self._digest_key = digester.key

    @cached_property
    def _reader(self) -> DuckDbReader:
        return DuckDbReader(self._store, partial=True)

    def new_spans(self, calls: Sequence[ServiceCall]) -> list[Span | None]:
        """Return a span for each call, or None if the call is already known at this revision or a higher one."""
        trace_ids_by_call = [_trace_ids(logged) for logged in calls]
        known = self._find_stored(list(chain.from_iterable(trace_ids_by_call)))
        spans: list[Span | None] = []
        for logged, (trace_id, *original_ids) in zip(calls, trace_ids_by_call, strict=True):
            call = logged.call
            earlier = known.get(trace_id)
            is_outdated = earlier is not None and earlier.revision >= _stored_revision(call)
            is_copy = any(original_id in known for original_id in original_ids)
            if is_outdated or is_copy:
                spans.append(None)
                continue
            start_ns = earlier.start_ns if earlier else call.start_ns
            known[trace_id] = _KnownCall(revision=_stored_revision(call), start_ns=start_ns)
            spans.append(span_of(logged.service, call, trace_id, start_ns, self._digest_key))
        return spans

    def _find_stored(self, trace_ids: list[str]) -> dict[str, _KnownCall]:
        """Return those of the calls that are in the store, by trace id."""
        _version, files = self._store.spans.snapshot()
        if not files:
            return {}
        self._reader.refresh()
        rows = self._reader.rows(
            "SELECT trace_id, max(revision) AS revision, min(start_ns) AS start_ns FROM _spans "
            f"WHERE kind = 'model_call' AND revision IS NOT NULL AND trace_id IN {id_set(trace_ids)} GROUP BY 1"
        )
        return {row["trace_id"]: _KnownCall(row["revision"], row["start_ns"]) for row in rows}


def _stored_revision(call: LoggedCall) -> int:
    """Return a revision by which any account from newer readers sorts above all from older ones."""
    return READERS_RELEASE << _RELEASE_SHIFT | call.revision


def _trace_ids(logged: ServiceCall) -> list[str]:
    """Return the call's own trace id, followed by those of the calls that it may be a copy of."""
    keys = (logged.call.key, *logged.call.copy_of)
    return [hex_id(logged.service, key) for key in keys]


def span_of(service: str, call: LoggedCall, trace: str, start_ns: int, digest_key: int | None) -> Span:
    """Return the span for one revision of a logged call."""
    model_call = ModelCall(
        dialect=f"{service.replace('-', '_')}_log",
        record=call.record,
        tip=call.tip,
        caching=Caching(settings=call.settings, key=digest_key, partial=True),
        revision=_stored_revision(call),
    )
    duration_ns = max(NS_PER_MS, call.end_ns - call.start_ns)
    return Span(
        trace_id=trace,
        span_id=hex_id(trace, model_call.revision)[:16],
        parent_span_id=None,
        name="chat",
        start_ns=start_ns,
        end_ns=start_ns + duration_ns,
        attributes={},
        resource={"service.name": service, "service.version": call.version},
        call=model_call,
    )

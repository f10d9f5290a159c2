"""Runs an allocation inside its span. A failed one is recorded too."""

import logging
import random
import time
from collections.abc import Collection, Sequence

import msgspec
from msgspec import Struct
from opentelemetry.trace import Span

from lanescope.errors import LanescopeError, RequiredOverflow
from lanescope.selection.allocation import allocate
from lanescope.selection.candidate import Candidate
from lanescope.selection.manifest import ALLOCATOR_RELEASE, HISTORY_RELEASE, Manifest
from lanescope.selection.policy import Policy
from lanescope.telemetry import detail
from lanescope.telemetry.emitter import Emitter, guard, span_id
from lanescope.telemetry.records import AllocationRecord
from lanescope.telemetry.summaries import describe_allocation

MAX_SOURCE_BYTES = 32 * 1024
_log = logging.getLogger("lanescope")


class Origin(Struct, frozen=True):
    """Whose request it is."""

    conversation: str | None
    task: str | None
    tenant: str | None
    adapter_release: str | None = None
    shadow: bool = False
    model: str | None = None
    output_cap: int | None = None


class AllocationRecorder:
    def __init__(self, emitter: Emitter, source: Policy, max_detail_bytes: int, detail_rate: float) -> None:
        text = msgspec.json.encode(source).decode()
        self._source = text if len(text) <= MAX_SOURCE_BYTES else None
        self._varies = bool(source.profiles or source.adaptive_output or source.clear)
        self._emitter = emitter
        self._max_detail_bytes = max_detail_bytes
        self._detail_rate = detail_rate
        self._random = random.Random()  # The application's own seeded sequence stays undisturbed.
        self._warned = False

    def allocate(
        self,
        origin: Origin,
        policy: Policy,
        candidates: Sequence[Candidate],
        removed: Collection[str] = (),
        supersedes: Span | None = None,
    ) -> tuple[Manifest, Span]:
        outcome, span = self.attempt(origin, policy, candidates, removed, supersedes)
        if isinstance(outcome, LanescopeError):
            raise outcome
        return outcome, span

    def attempt(
        self,
        origin: Origin,
        policy: Policy,
        candidates: Sequence[Candidate],
        removed: Collection[str] = (),
        supersedes: Span | None = None,
    ) -> tuple[Manifest | LanescopeError, Span]:
        span = self._emitter.start(AllocationRecord, supersedes)
        started = time.perf_counter()
        outcome: Manifest | LanescopeError
        try:
            outcome = allocate(policy, candidates, removed=removed)
        except LanescopeError as error:
            outcome = error
        self._finish(span, origin, policy, candidates, outcome, supersedes, time.perf_counter() - started)
        return outcome, span

    def fail(
        self,
        origin: Origin,
        policy: Policy,
        candidates: Sequence[Candidate],
        error: LanescopeError,
        supersedes: Span | None = None,
    ) -> Span:
        span = self._emitter.start(AllocationRecord, supersedes)
        self._finish(span, origin, policy, candidates, error, supersedes, 0)
        return span

    def _finish(
        self,
        span: Span,
        origin: Origin,
        policy: Policy,
        candidates: Sequence[Candidate],
        outcome: Manifest | LanescopeError,
        supersedes: Span | None,
        seconds: float,
    ) -> None:
        record = AllocationRecord(
            policy_release=policy.release,
            allocator_release=HISTORY_RELEASE if origin.adapter_release else ALLOCATOR_RELEASE,
            shadow=origin.shadow,
            adapter_release=origin.adapter_release,
            conversation=origin.conversation,
            task=origin.task,
            tenant=origin.tenant,
            context_window=policy.context_window,
            input_capacity=policy.input_capacity,
        )
        with guard:
            record.policy_sha256 = policy.sha256
            if supersedes is not None:
                record.supersedes = span_id(supersedes) or "unsampled"
            manifest = outcome if isinstance(outcome, Manifest) else None
            if isinstance(outcome, Manifest):
                describe_allocation(record, candidates, outcome)
            else:
                record.error = outcome.code
            if isinstance(outcome, RequiredOverflow):
                record.error_candidate = outcome.candidate_id
                record.shortfall = outcome.shortfall
            if (candidates or manifest) and span.is_recording() and self._random.random() < self._detail_rate:
                record.detail = self._detail(origin, policy, candidates, manifest)
        self._emitter.finish(span, record, seconds)

    def _detail(
        self, origin: Origin, policy: Policy, candidates: Sequence[Candidate], manifest: Manifest | None
    ) -> str | None:
        source = self._source if self._varies or origin.model or origin.output_cap else None
        text = detail.encode(policy, candidates, manifest, source, origin.model, origin.output_cap)
        if len(text) > min(detail.PLAIN_BYTES, self._max_detail_bytes) > 0:
            text = detail.deflate(text)
        if len(text) <= self._max_detail_bytes:
            return text.decode()
        if self._max_detail_bytes and not self._warned:
            self._warned = True
            _log.warning(
                "a request's detail takes %d bytes, which is over max_detail_bytes (%d). Such requests keep their "
                "totals, but cannot be explained or replayed",
                len(text),
                self._max_detail_bytes,
            )
        return None

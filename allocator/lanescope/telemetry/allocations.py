"""Runs an allocation inside its span. A failed one is recorded too."""

import logging
import random
import time
from collections.abc import Collection, Sequence

import msgspec
from msgspec import Struct
from opentelemetry.trace import Span

from lanescope.errors import LanescopeError, RequiredOverflow
from lanescope.rollouts.stage import Assignment
from lanescope.selection.allocation import allocate
from lanescope.selection.candidate import Candidate
from lanescope.selection.manifest import ALLOCATOR_RELEASE, HISTORY_RELEASE, Manifest
from lanescope.selection.policy import Policy
from lanescope.telemetry import detail
from lanescope.telemetry.emitter import Emitter, guard, span_id
from lanescope.telemetry.records import AllocationRecord, CallRecord
from lanescope.telemetry.summaries import describe_allocation

MAX_SOURCE_BYTES = 32 * 1024
_log = logging.getLogger("lanescope")


class Origin(Struct, frozen=True):
    """Who made a request and how, for the labels of its span.

    conversation: The application's conversation id.
    task: The task that chose the profile.
    tenant: The tenant that chose the profile.
    adapter_release: Set when the candidates came from `fit`.
    shadow: Whether the selection is only recorded, and the request is sent unchanged.
    model: The model that `fit` was given.
    output_cap: The output limit that `fit` was given.
    assignment: The request's arm, in a rollout.
    beside_live: Whether it is in shadow while another allocation of the same request is enforced.
    """

    conversation: str | None
    task: str | None
    tenant: str | None
    adapter_release: str | None = None
    shadow: bool = False
    model: str | None = None
    output_cap: int | None = None
    assignment: Assignment | None = None
    beside_live: bool = False

    def describe_arm(self, record: AllocationRecord | CallRecord) -> None:
        if assignment := self.assignment:
            record.arm = assignment.arm
            record.arm_unit = assignment.arm_unit
            record.arm_share = assignment.arm_share
            record.rollout_id = assignment.rollout_id
            record.candidate_release = assignment.candidate_release


class AllocationRecorder:
    """Runs allocations, and emits one span for each.

    `source` is the policy as the application loaded it, before any change for one request. A share `detail_rate` of
    the spans also carry their candidates, if those fit in `max_detail_bytes`.
    """

    def __init__(self, emitter: Emitter, source: Policy, max_detail_bytes: int, detail_rate: float) -> None:
        self.source = source
        source_json = msgspec.json.encode(source).decode()
        self._source_json = source_json if len(source_json) <= MAX_SOURCE_BYTES else None
        self._varies_by_request = bool(source.profiles or source.adaptive_output or source.clear)
        self._emitter = emitter
        self._max_detail_bytes = max_detail_bytes
        self._detail_rate = detail_rate
        # A generator of its own leaves the application's seeded sequence undisturbed.
        self._random = random.Random()
        self._warned_of_size = False

    def allocate(
        self,
        origin: Origin,
        policy: Policy,
        candidates: Sequence[Candidate],
        removed: Collection[str] = (),
        supersedes: Span | None = None,
    ) -> tuple[Manifest, Span]:
        """Allocate and record it, or raise the error. `supersedes` is the allocation that a repair replaces."""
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
        """Allocate and record it. If the allocation fails, return the error in place of the manifest."""
        span = self._emitter.start(AllocationRecord, supersedes)
        started = time.perf_counter()
        outcome: Manifest | LanescopeError
        try:
            outcome = allocate(policy, candidates, removed=removed)
        except LanescopeError as error:
            outcome = error
        seconds = time.perf_counter() - started
        self._finish(span, origin, policy, candidates, outcome, supersedes, seconds)
        return outcome, span

    def fail(
        self,
        origin: Origin,
        policy: Policy,
        candidates: Sequence[Candidate],
        error: LanescopeError,
        supersedes: Span | None = None,
    ) -> Span:
        """Record a failure that was found outside `allocate`."""
        span = self._emitter.start(AllocationRecord, supersedes)
        self._finish(span, origin, policy, candidates, error, supersedes, seconds=0)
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
            source_sha256=self.source.source_sha256,
            beside_live=origin.beside_live,
        )
        origin.describe_arm(record)
        with guard:
            record.policy_sha256 = policy.sha256
            if supersedes is not None:
                record.supersedes = span_id(supersedes) or "unsampled"
            manifest = None
            if isinstance(outcome, Manifest):
                manifest = outcome
                describe_allocation(record, candidates, manifest)
            else:
                record.error = outcome.code
            if isinstance(outcome, RequiredOverflow):
                record.error_candidate = outcome.candidate_id
                record.shortfall = outcome.shortfall
            has_detail = bool(candidates) or manifest is not None
            if has_detail and self._samples_detail(span):
                record.detail = self._detail(origin, policy, candidates, manifest)
        self._emitter.finish(span, record, seconds)

    def _samples_detail(self, span: Span) -> bool:
        return span.is_recording() and self._random.random() < self._detail_rate

    def _detail(
        self, origin: Origin, policy: Policy, candidates: Sequence[Candidate], manifest: Manifest | None
    ) -> str | None:
        """Return the `lanescope.detail` attribute, or None if it is too large."""
        # The loaded policy is needed only where this request's policy may differ from it.
        source = None
        if self._varies_by_request or origin.model or origin.output_cap:
            source = self._source_json
        text = detail.encode(
            policy, candidates, manifest, source=source, model=origin.model, output_cap=origin.output_cap
        )
        max_plain_bytes = min(detail.PLAIN_BYTES, self._max_detail_bytes)
        if max_plain_bytes > 0 and len(text) > max_plain_bytes:
            text = detail.deflate(text)
        if len(text) <= self._max_detail_bytes:
            return text.decode()
        if self._max_detail_bytes and not self._warned_of_size:
            self._warned_of_size = True
            _log.warning(
                "a request's detail takes %d bytes, which is over max_detail_bytes (%d). Such requests keep their "
                "totals, but cannot be explained or replayed",
                len(text),
                self._max_detail_bytes,
            )
        return None

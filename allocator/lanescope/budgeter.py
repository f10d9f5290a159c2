"""The entry point for applications: a policy, a counter, and somewhere to report."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from lanescope.content.offer import Offer
from lanescope.content.receipts import Receipts
from lanescope.context import Context
from lanescope.counters import Counter, Estimator
from lanescope.errors import InvalidInput, LanescopeError
from lanescope.lengths import OutputLengths
from lanescope.prompts.digests import Digester
from lanescope.providers.render import ADAPTER_RELEASE
from lanescope.providers.usage import Usage
from lanescope.selection.allocation import by_position
from lanescope.selection.candidate import Candidate, check_count
from lanescope.selection.policy import Policy, effective
from lanescope.telemetry.allocations import AllocationRecorder, Origin
from lanescope.telemetry.emitter import Emitter, guard
from lanescope.telemetry.records import ScoreRecord

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry

    from lanescope.spend import Ledger

RESERVE_STEP = 64  # An adapted reserve moves in steps, so that capacity and the cached prefix rarely shift.


class Budgeter:
    """Make one and share it: it is safe across threads and tasks.

    Spans go to `tracer_provider` and metrics to `registry`; both default to the global ones. `ledger` holds
    the tenants' ceilings. Each candidate's fate is sent for the share `detail_rate` of requests, and only
    while it fits `max_detail_bytes`; totals are always sent.
    """

    def __init__(
        self,
        policy: Policy,
        *,
        counter: Counter | None = None,
        tracer_provider: "TracerProvider | None" = None,
        registry: "CollectorRegistry | None" = None,
        ledger: "Ledger | None" = None,
        detail_rate: float = 1.0,
        max_detail_bytes: int = 256 * 1024,
    ) -> None:
        if not isinstance(policy, Policy):
            raise InvalidInput("invalid_policy", "Budgeter takes a Policy. Read one with Policy.load(path).")
        if not 0 <= detail_rate <= 1:
            raise InvalidInput("invalid_request", f"detail_rate must be from 0 to 1, not {detail_rate}.")
        self._policy, self.ledger = policy, ledger
        self._receipts = Receipts(counter or Estimator())
        self._emitter = Emitter(tracer_provider, registry)
        self._recorder = AllocationRecorder(self._emitter, max_detail_bytes, detail_rate)
        self._lengths = OutputLengths()
        self._digester = Digester.from_environment()
        self._variant = lru_cache(maxsize=1024)(self._build_variant)
        with guard:
            if self._emitter.metrics:
                self._emitter.metrics.release(policy.release)

    @property
    def policy(self) -> Policy:
        return self._policy

    def allocate(
        self,
        candidates: Iterable[Candidate],
        *,
        conversation: str | None = None,
        task: str | None = None,
        tenant: str | None = None,
    ) -> Context:
        """Select from identities that the application has counted itself."""
        origin = Origin(_label(conversation), _label(task), _label(tenant))
        policy = self._policy_for(origin)
        try:
            ordered = by_position(candidates)
        except LanescopeError as error:
            self._recorder.fail(origin, policy, (), error)
            raise
        return Context(self, origin, policy, ordered)

    def fit(
        self,
        messages: Sequence[Any] | str,
        *,
        system: Any = None,
        tools: Sequence[Any] | None = None,
        evidence: Sequence[Any] | None = None,
        memory: Sequence[Any] | None = None,
        demonstrations: Sequence[Any] | None = None,
        summaries: Mapping[int, str] | None = None,
        media_tokens: Mapping[int, int] | None = None,
        conversation: str | None = None,
        task: str | None = None,
        tenant: str | None = None,
    ) -> Context:
        """Select from OpenAI or Anthropic messages, as dicts or SDK objects.

        `evidence` and `memory` take Chunks, strings, or dicts with id, text and score. `summaries` and
        `media_tokens` are keyed by index in `messages`.
        """
        origin = Origin(_label(conversation), _label(task), _label(tenant), ADAPTER_RELEASE)
        policy = self._policy_for(origin)
        offer = Offer(self._receipts)
        try:
            lists = (() if isinstance(messages, str) else messages, tools, evidence, memory, demonstrations)
            check_count(sum(len(each or ()) for each in lists))
            offer.lay_out(
                messages,
                system=system,
                tools=tools or (),
                demonstrations=demonstrations or (),
                memory=memory or (),
                evidence=evidence or (),
                summaries=summaries or {},
                media_tokens=media_tokens or {},
            )
        except LanescopeError as error:
            self._recorder.fail(origin, policy, (), error)
            raise
        return Context(self, origin, policy, offer.candidates, offer)

    def score(self, call_id: str | None, value: float, *, name: str = "quality") -> None:
        """Rate a call, at any later time and from any process. `call_id` is its `Call.id`. Higher is better."""
        if not math.isfinite(value):
            raise InvalidInput("invalid_request", f"a score must be a finite number, not {value}.")
        if call_id is not None:
            self._emitter.emit(ScoreRecord(call_id=call_id, score_name=name, score=float(value)))

    def _policy_for(self, origin: Origin) -> Policy:
        profiles = self._policy.profiles
        task = origin.task if profiles and origin.task in profiles.task else None
        tenant = origin.tenant if profiles and origin.tenant in profiles.tenant else None
        output = None
        if bounds := self._variant(task, tenant, None, None).adaptive_output:
            seen = self._lengths.quantile(origin.task, bounds.quantile)
            output = None if seen is None else math.ceil(1.2 * seen / RESERVE_STEP) * RESERVE_STEP
        return self._variant(task, tenant, output, origin.adapter_release is not None)

    def _build_variant(
        self, task: str | None, tenant: str | None, output: int | None, fitted: bool | None
    ) -> Policy:
        """With `fitted` None, the profile as written; otherwise as a request applies it."""
        resolved = self._policy.resolve(task=task, tenant=tenant)
        return resolved if fitted is None else effective(resolved, output=output, fitted=fitted)

    def _learn(self, origin: Origin, policy: Policy, usage: Usage) -> None:
        if usage.output_tokens is not None:
            answer = max(0, usage.output_tokens - min(usage.reasoning_tokens or 0, policy.reserves.reasoning))
            # A truncated answer wanted more than it got.
            self._lengths.add(origin.task, 2 * answer if usage.output_truncated else answer)


def _label(value: object) -> str | None:
    return None if value is None else str(value)[:512]

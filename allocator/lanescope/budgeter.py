"""The entry point for applications: a policy, a counter, and somewhere to report."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from opentelemetry.trace import Span

from lanescope.content import stand_ins
from lanescope.content.offer import Offer
from lanescope.content.receipts import Receipts
from lanescope.content.selected import Given, Piece, Summarise
from lanescope.context import Content, Context
from lanescope.counters import Counter, Estimator
from lanescope.counters.calibrated import Calibrated
from lanescope.errors import InvalidInput, LanescopeError, typed
from lanescope.learning import Learning
from lanescope.outgoing import Outgoing, Shared
from lanescope.prompts.digests import Digester
from lanescope.providers.render import ADAPTER_RELEASE
from lanescope.selection.allocation import allocate, by_position
from lanescope.selection.candidate import Candidate
from lanescope.selection.manifest import Manifest
from lanescope.selection.policy import Policy
from lanescope.telemetry.allocations import AllocationRecorder, Origin
from lanescope.telemetry.emitter import Emitter, guard
from lanescope.telemetry.records import printable

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry

    from lanescope.spend import Ledger

_log = logging.getLogger("lanescope")


class Budgeter:
    """Make one and share it: it is safe across threads and tasks.

    Spans go to `tracer_provider` and metrics to `registry`; both default to the global ones. `ledger` holds
    the tenants' ceilings. Each candidate's fate is sent for the share `detail_rate` of requests, and only
    while it fits `max_detail_bytes`; totals are always sent.

    With `shadow`, `fit` records what it would do, and the request is rendered as it was given. With `fail_open`,
    so is a request that cannot be counted or fitted, and the error is recorded.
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
        max_detail_bytes: int = 2 * 2**20,
        shadow: bool = False,
        fail_open: bool = False,
    ) -> None:
        if not isinstance(policy, Policy):
            raise InvalidInput("invalid_policy", "Budgeter takes a Policy. Read one with Policy.load(path).")
        if not 0 <= detail_rate <= 1:
            raise InvalidInput("invalid_request", f"detail_rate must be from 0 to 1, not {detail_rate}.")
        self._policy, self._shadow = policy, shadow
        calibrated = counter is None and policy.counter is not None
        emitter, fixed = Emitter(tracer_provider, registry), Receipts(counter or Estimator())
        self._receipts = lru_cache(maxsize=16)(
            lambda model: Receipts(Calibrated(model)) if calibrated else fixed
        )
        self._summaries = stand_ins.Summaries()
        self._shared = Shared(
            emitter,
            Digester.from_environment(),
            ledger,
            AllocationRecorder(emitter, policy, max_detail_bytes, detail_rate),
            Learning(policy, calibrated=calibrated),
            fail_open or shadow,
        )
        with guard:
            if emitter.metrics:
                emitter.metrics.release(policy.release)

    @property
    def policy(self) -> Policy:
        return self._policy

    @property
    def ledger(self) -> "Ledger | None":
        return self._shared.ledger

    @ledger.setter
    def ledger(self, ledger: "Ledger | None") -> None:
        self._shared.ledger = ledger

    def allocate(
        self,
        candidates: Iterable[Candidate],
        *,
        conversation: str | None = None,
        task: str | None = None,
        tenant: str | None = None,
    ) -> Context:
        """Select from identities that the application has counted itself."""
        shared, origin = (
            self._shared,
            Origin(_label(conversation), _label(task), _label(tenant), shadow=self._shadow),
        )
        policy = shared.learning.policy_for(origin)
        try:
            ordered = by_position(candidates)
        except LanescopeError as error:
            shared.recorder.fail(origin, policy, (), error)
            raise
        manifest, span = shared.recorder.allocate(origin, policy, ordered)
        return Context(
            Outgoing(
                shared=shared, origin=origin, policy=policy, candidates=ordered, manifest=manifest, span=span
            )
        )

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
        pin: Sequence[int | str] | None = None,
        summarise: Summarise | None = None,
        model: str | None = None,
        max_output_tokens: int | None = None,
    ) -> Context:
        """Select from OpenAI or Anthropic messages, as dicts or SDK objects.

        `evidence` and `memory` take Chunks, strings, or dicts with id, text and score. `summaries` and
        `media_tokens` are keyed by index in `messages`, and `pin` takes such indexes or tool-call ids. `summarise`
        is given the messages that are cut, once for each cut, and its answer is sent in their place. `model` and
        `max_output_tokens` are the call's own, where they differ from the policy's.
        """
        shared, model = self._shared, _label(model)
        if max_output_tokens is not None and (type(max_output_tokens) is not int or max_output_tokens < 1):
            raise InvalidInput("invalid_request", "max_output_tokens must be a whole number above 0.")
        labels = _label(conversation), _label(task), _label(tenant)
        origin = Origin(*labels, ADAPTER_RELEASE, self._shadow, model, max_output_tokens)
        policy = shared.learning.policy_for(origin)
        given = Given(
            messages=[{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages),
            plain_input=isinstance(messages, str),
            system=system,
            tools=tools or (),
            demonstrations=demonstrations or (),
            memory=memory or (),
            evidence=evidence or (),
            retrieves=evidence is not None or memory is not None,
            summaries=summaries or {},
            media_tokens=media_tokens or {},
            pin=pin or (),
        )
        try:
            offer = Offer(self._receipts(model or policy.model), policy, given)
            room = stand_ins.room_for_stand_in(offer.receipts, policy, summarise is not None)
            policy, lesson = shared.learning.apply(policy, origin, offer, model, room)
        except Exception as failure:
            span = shared.recorder.fail(origin, policy, (), typed(failure))
            return self._failed(
                origin, policy, Content(given, None, None, model, max_output_tokens), failure, span
            )
        outcome, span = shared.recorder.attempt(origin, policy, offer.candidates)
        if not isinstance(outcome, Manifest):
            return self._failed(
                origin, policy, Content(given, offer, None, model, max_output_tokens), outcome, span
            )
        stand_in = None if self._shadow else self._stand_in(origin, given, offer, outcome, summarise)
        outgoing = Outgoing(
            shared=shared,
            origin=origin,
            policy=policy,
            candidates=offer.candidates,
            manifest=outcome,
            span=span,
            lesson=lesson,
            needs_rendering=not self._shadow,
            stand_in_tokens=stand_ins.tokens_of(stand_in) if stand_in else 0,
        )
        return Context(outgoing, Content(given, offer, stand_in, model, max_output_tokens))

    def score(self, call_id: str | None, value: float, *, name: str = "quality") -> None:
        """Rate a call, at any later time and from any process. `call_id` is its `Call.id`. Higher is better."""
        self._shared.score(call_id, value, name)

    def _failed(
        self, origin: Origin, policy: Policy, content: Content, failure: Exception, span: Span
    ) -> Context:
        if not self._shared.fail_open:
            raise failure
        candidates = content.offer.candidates if content.offer else []
        outgoing = Outgoing(
            shared=self._shared,
            origin=origin,
            policy=policy,
            candidates=candidates,
            manifest=allocate(policy, ()),
            span=span,
            failed=True,
        )
        return Context(outgoing, content, typed(failure))

    def _stand_in(
        self, origin: Origin, given: Given, offer: Offer, manifest: Manifest, summarise: Summarise | None
    ) -> Piece | None:
        if not (room := manifest.history.stand_in_tokens if manifest.history else 0):
            return None
        piece = stand_ins.stand_in(offer.receipts)
        try:
            if summarise:
                text = self._summaries.of(
                    origin.conversation, offer.dropped(manifest), given.messages, summarise
                )
                piece = stand_ins.summary_within(offer.receipts, text, room)
        except Exception as failure:
            if not self._shared.fail_open:
                raise
            _log.warning("summarise raised %s, so a marker stands in for the cut", type(failure).__name__)
        return piece if stand_ins.tokens_of(piece) <= room else None


def _label(value: object) -> str | None:
    return None if value is None else printable(str(value)[:512])

"""From what an application gave to a selection: count it, apply what has been learned, allocate, and record."""

import logging
from collections.abc import Callable, Sequence

from msgspec import Struct
from opentelemetry.trace import Span

from lanescope.content import stand_ins
from lanescope.content.layout import lay_out
from lanescope.content.offer import Offer
from lanescope.content.receipts import Receipts
from lanescope.content.selected import FitArguments, Piece, Summarise
from lanescope.counters import Counter
from lanescope.errors import LanescopeError, typed
from lanescope.learning.learner import ConversationState, Learner
from lanescope.prompts.itemizer import Itemizer
from lanescope.request.context import Context, ContextContent
from lanescope.request.prepared import FitServices, PreparedRequest, Sinks
from lanescope.selection.allocation import allocate, by_position
from lanescope.selection.candidate import Candidate
from lanescope.selection.manifest import Manifest
from lanescope.selection.policy import Policy
from lanescope.telemetry.allocations import AllocationRecorder, Origin

MAX_DETAIL_BYTES = 2 * 2**20
_log = logging.getLogger("lanescope")


class FitSettings(Struct, frozen=True, kw_only=True):
    """How requests are fitted, whatever the policy. See `Budgeter` for the fields."""

    fail_open: bool
    counter: Counter | None = None
    detail_rate: float = 1.0
    max_detail_bytes: int = MAX_DETAIL_BYTES


class Fitter:
    """Applies one policy to requests. `receipts_for` gives a model's counts, which all policies share."""

    def __init__(
        self,
        policy: Policy,
        sinks: Sinks,
        settings: FitSettings,
        receipts_for: Callable[[str | None], Receipts],
    ) -> None:
        self.policy = policy
        self.shared = FitServices(
            emitter=sinks.emitter,
            digester=sinks.digester,
            ledger=sinks.ledger,
            read_prices=sinks.read_prices,
            recorder=AllocationRecorder(
                sinks.emitter, policy, settings.max_detail_bytes, settings.detail_rate
            ),
            learning=Learner(policy, calibrated=settings.counter is None),
            fail_open=settings.fail_open,
        )
        self._receipts_for = receipts_for
        self._summaries = stand_ins.Summaries()

    def allocate(self, origin: Origin, candidates: Sequence[Candidate]) -> Context:
        """Select from candidates that are already counted, and record the allocation."""
        shared = self.shared
        policy = shared.learning.policy_for(origin)
        try:
            ordered = by_position(candidates)
        except LanescopeError as error:
            self.record_failure(origin, error)
            raise
        manifest, span = shared.recorder.allocate(origin, policy, ordered)
        return Context(
            PreparedRequest(
                shared=shared, origin=origin, policy=policy, candidates=ordered, manifest=manifest, span=span
            )
        )

    def record_failure(self, origin: Origin, error: LanescopeError, supersedes: Span | None = None) -> None:
        policy = self.shared.learning.policy_for(origin)
        self.shared.recorder.fail(origin, policy, (), error, supersedes)

    def fit(self, origin: Origin, given: FitArguments, summarise: Summarise | None = None) -> Context:
        """Count the content, apply what earlier calls taught, allocate, and record the allocation."""
        shared = self.shared
        policy = shared.learning.policy_for(origin)
        try:
            receipts = self._receipts_for(origin.model or policy.model)
            offer = lay_out(receipts, policy, given, Itemizer(shared.digester))
            stand_in_tokens = stand_ins.room_for_stand_in(receipts, policy, summarised=summarise is not None)
            policy, state = shared.learning.apply(policy, origin, offer, stand_in_tokens)
        except Exception as failure:
            span = shared.recorder.fail(origin, policy, (), typed(failure))
            return self._failed(origin, policy, ContextContent(given), failure, span)
        outcome, span = shared.recorder.attempt(origin, policy, offer.candidates)
        if not isinstance(outcome, Manifest):
            return self._failed(origin, policy, ContextContent(given, offer), outcome, span, state)
        # A summary can cost a model call, which a policy in shadow must not cause.
        stand_in = self._stand_in(origin, given, offer, outcome, None if origin.shadow else summarise)
        outgoing = PreparedRequest(
            shared=shared,
            origin=origin,
            policy=policy,
            candidates=offer.candidates,
            manifest=outcome,
            span=span,
            conversation_state=state,
            needs_rendering=not origin.shadow,
            stand_in_tokens=stand_ins.tokens_of(stand_in) if stand_in and not origin.shadow else 0,
        )
        return Context(outgoing, ContextContent(given, offer, stand_in))

    def _failed(
        self,
        origin: Origin,
        policy: Policy,
        content: ContextContent,
        failure: Exception,
        span: Span,
        state: ConversationState | None = None,
    ) -> Context:
        """Raise `failure` or, under `fail_open`, return a context that sends the request as it was given."""
        if not self.shared.fails_open(origin):
            raise failure
        outgoing = PreparedRequest(
            shared=self.shared,
            origin=origin,
            policy=policy,
            candidates=content.offer.candidates if content.offer else [],
            manifest=allocate(policy, ()),
            span=span,
            conversation_state=state,
            failed=True,
        )
        return Context(outgoing, content, typed(failure))

    def _stand_in(
        self,
        origin: Origin,
        given: FitArguments,
        offer: Offer,
        manifest: Manifest,
        summarise: Summarise | None,
    ) -> Piece | None:
        """Return the marker or summary to send in place of the cut steps, if there is room for one."""
        room = manifest.history.stand_in_tokens if manifest.history else 0
        if not room:
            return None
        piece = stand_ins.stand_in(offer.receipts)
        try:
            if summarise:
                owner = (origin.tenant, origin.conversation)
                text = self._summaries.text_for(owner, offer.dropped(manifest), given.messages, summarise)
                piece = stand_ins.summary_within(offer.receipts, text, room)
        except Exception as failure:
            if not self.shared.fails_open(origin):
                raise
            _log.warning("summarise raised %s, so a marker stands in for the cut", type(failure).__name__)
        return piece if stand_ins.tokens_of(piece) <= room else None

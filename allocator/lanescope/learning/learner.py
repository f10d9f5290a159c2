"""All that a Budgeter learns from recorded calls, and the policy that each request then gets."""

import math
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from lanescope.content.offer import Offer
from lanescope.counters.calibration import (
    Calibration,
    Prediction,
    PromptSize,
    ProviderCount,
    SharedCalibrations,
)
from lanescope.learning.conversations import Conversations, CutPoint, HistoryKeys, LastCall
from lanescope.models import routes
from lanescope.models.output_lengths import OutputLengths
from lanescope.models.rules import counting_of
from lanescope.providers.render import WIRE_RELEASE
from lanescope.providers.usage import Usage
from lanescope.selection.manifest import HistoryCut
from lanescope.selection.policy import Learned, Policy, effective
from lanescope.telemetry.allocations import Origin

# An adapted reserve and a correction move in steps, so that capacity and the cached prefix rarely shift.
RESERVE_STEP = 64
CORRECTION_STEPS = 200


class ConversationState(Struct, frozen=True, kw_only=True):
    """What was known of a conversation when it was fitted."""

    keys: HistoryKeys
    last: LastCall
    room: int  # As in CutPoint.
    tenant: str | None
    unmeasured: int  # As in Load, for all that was offered.
    # An application that calls `fit` is one program, whose conversations are counted alike. Requests on the wire
    # may be anyone's, so there a conversation learns only from itself.
    shares_counts: bool

    def count_on(self, model: str | None) -> ProviderCount | None:
        count = self.last.count
        return count if count and count.load.model == model else None


class Learner:
    def __init__(self, policy: Policy, *, calibrated: bool) -> None:
        self._policy = policy
        self._calibrated = calibrated
        self._lengths = OutputLengths()
        self._conversations = Conversations()
        self._shared = SharedCalibrations()
        self._last_model: str | None = None
        self._profile = lru_cache(maxsize=1024)(policy.resolve)
        self._variant = lru_cache(maxsize=1024)(self._build_variant)

    def policy_for(self, origin: Origin, *, adapted: bool = True) -> Policy:
        profiles = self._policy.profiles
        task = origin.task if profiles and origin.task in profiles.task else None
        tenant = origin.tenant if profiles and origin.tenant in profiles.tenant else None
        output = None
        if adapted and (bounds := self._profile(task=task, tenant=tenant).adaptive_output):
            seen = self._lengths.quantile(_answers_like(origin), bounds.quantile)
            output = None if seen is None else math.ceil(1.2 * seen / RESERVE_STEP) * RESERVE_STEP
        fitted = origin.adapter_release is not None
        return self._variant(task, tenant, output, fitted, origin.model, origin.output_cap)

    def apply(
        self, policy: Policy, origin: Origin, offer: Offer, stand_in_tokens: int
    ) -> tuple[Policy, ConversationState]:
        """The policy with what is known of this conversation."""
        keys, last = self._conversations.find(origin, offer.messages, offer.prefix_tokens)
        known = ConversationState(
            keys=keys,
            last=last,
            room=self.policy_for(origin, adapted=False).input_limit - offer.prefix_tokens,
            tenant=origin.tenant,
            unmeasured=offer.unmeasured,
            shares_counts=not offer.on_wire,
        )
        learned = Learned(stand_in_tokens=stand_in_tokens)
        if keeps_cuts(policy, calibrated=self._calibrated):
            point = last.cut_point(known.room)
            learned = replace(learned, cut=point.cut, shrunk=point.shrunk)
        model = self.likely_model(origin.model, known)
        if line := self.line(model, offer.schema_tokens, known):
            learned = replace(learned, correction=_correction(policy, line))
            if known.count_on(model):
                learned = _trusting_the_count(learned, policy, offer, line, model)
        if learned == Learned() and not policy.learned:
            return policy, known
        return replace(policy, learned=learned), known

    def likely_model(self, model: str | None, known: ConversationState) -> str | None:
        """`fit` need not be told the model, and a conversation tends to stay with one."""
        if known.last.count and model in (None, self._policy.model):
            return known.last.count.load.model
        return model or self._policy.model or (self._last_model if known.shares_counts else None)

    def line(self, model: str | None, schema_tokens: int, known: ConversationState) -> Prediction | None:
        """None unless the counter is the calibrated one."""
        if not self._calibrated:
            return None
        return self._belief(model, known).line(schema_tokens, known.count_on(model))

    def learn_length(self, origin: Origin, policy: Policy, usage: Usage) -> None:
        is_anyones = origin.adapter_release == WIRE_RELEASE and origin.conversation is None
        if usage.output_tokens is not None and not is_anyones:
            answer = max(0, usage.output_tokens - min(usage.reasoning_tokens or 0, policy.reserves.reasoning))
            # A truncated answer wanted more than it got.
            self._lengths.add(_answers_like(origin), 2 * answer if usage.output_truncated else answer)

    def learn_count(
        self, known: ConversationState, load: PromptSize, history: HistoryCut | None, usage: Usage
    ) -> None:
        call = known.last
        if history:
            point = CutPoint(known.room, history.cut, history.shrunk)
            call = replace(call, cut_points=call.with_cut_point(point))
        if usage.input_tokens and not usage.accumulated:
            call = self._after_count(call, known, ProviderCount(load, usage.input_tokens))
        self._last_model = load.model
        self._conversations.keep(known.keys, call)

    def _after_count(self, call: LastCall, known: ConversationState, count: ProviderCount) -> LastCall:
        if not self._calibrated:
            return replace(call, count=count)
        model = count.load.model
        earlier = known.count_on(model)
        belief = self._belief(model, known).after(count, earlier)
        if known.shares_counts:
            self._shared.learn(known.tenant, count, earlier)
        # Cuts made before the first count rested on an estimate alone, so the next call decides them afresh.
        return LastCall(count, belief, call.cut_points if call.count else ())

    def _belief(self, model: str | None, known: ConversationState) -> Calibration:
        own = known.last.belief
        if own and own.model == model:
            return own
        return self._shared.of(known.tenant, model) if known.shares_counts else Calibration.prior(model)

    def _build_variant(
        self,
        task: str | None,
        tenant: str | None,
        output: int | None,
        fitted: bool,
        model: str | None,
        cap: int | None,
    ) -> Policy:
        policy = effective(self._profile(task=task, tenant=tenant), output=output, fitted=fitted)
        return routes.for_route(policy, None, model, cap) if fitted else policy


def keeps_cuts(policy: Policy, *, calibrated: bool) -> bool:
    """Whether a conversation's next call starts from where its last was cut. Sizes alone would not find that again."""
    return bool(policy.clear or policy.lanes["conversation"].eviction_step or calibrated)


def _answers_like(origin: Origin) -> tuple[str | None, ...]:
    """Whose answers say how long this one may be. A longer reserve cuts history, so on the wire it is not shared."""
    if origin.adapter_release == WIRE_RELEASE:
        return origin.task, origin.tenant, origin.conversation, origin.model
    return (origin.task,)


def _correction(policy: Policy, line: Prediction) -> int:
    """What to take off the capacity, so that a selection that fills it is at the limit by the provider's count."""
    limit = policy.input_limit - policy.reserves.safety
    step = max(1, policy.input_capacity // CORRECTION_STEPS)
    correction = math.ceil((limit - line.most_tokens(limit)) / step) * step
    floors = sum(lane.min_tokens for lane in policy.lanes.values())
    return min(correction, policy.input_capacity - max(1, floors))


def _trusting_the_count(
    learned: Learned, policy: Policy, offer: Offer, line: Prediction, model: str | None
) -> Learned:
    """However high our own sizes are, what fits by the provider's last count is not cut."""
    offered = sum([candidate.token_count.tokens for candidate in offer.candidates])
    counted = offered - offer.restored_tokens
    if counting_of(model).drops_thinking:
        counted -= offer.old_thinking_tokens
    predicted = max(1, line.predict(counted))
    if predicted <= policy.input_limit - policy.reserves.safety:
        learned = replace(learned, correction=min(learned.correction, policy.input_capacity - offered))
    most = policy.lanes["conversation"].max_tokens
    if predicted < offered and offered - offer.prefix_tokens > most:
        learned = replace(learned, history_allowance=min(offered, most * offered // predicted - most))
    return learned

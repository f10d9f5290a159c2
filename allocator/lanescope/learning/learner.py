"""Learns from recorded calls, and adjusts the policy for each new request."""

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
# An adapted output reserve is this multiple of the answer length that was observed.
RESERVE_MARGIN = 1.2
# A truncated answer needed more room than it got, so it counts as this multiple of its length.
TRUNCATED_ANSWER_FACTOR = 2


class ConversationState(Struct, frozen=True, kw_only=True):
    """What was known about a conversation when one of its requests was fitted."""

    keys: HistoryKeys
    last_call: LastCall
    room: int  # See `CutPoint.room`.
    tenant: str | None
    unmeasured: int  # How many offered parts have a size that only the provider knows.
    # True for `fit`, whose conversations all come from one program and so share a calibration. Proxied
    # requests may come from any program, so there each conversation learns only from its own calls.
    shares_counts: bool

    def last_count_for(self, model: str | None) -> ProviderCount | None:
        """Return the provider's count of the last call, if that call went to `model`."""
        count = self.last_call.count
        if count and count.size.model == model:
            return count
        return None


class Learner:
    """Learns answer lengths, the provider's token counts, and where each history was cut.

    Before a request, `policy_for` and `apply` return an adjusted copy of the policy. After the call,
    `learn_length` and `learn_count` take its usage. The configured policy itself never changes.
    """

    def __init__(self, policy: Policy, *, calibrated: bool) -> None:
        self._policy = policy
        self._calibrated = calibrated
        self._output_lengths = OutputLengths()
        self._conversations = Conversations()
        self._shared_calibrations = SharedCalibrations()
        self._last_model: str | None = None
        self._profile = lru_cache(maxsize=1024)(policy.resolve)
        self._variant = lru_cache(maxsize=1024)(self._build_variant)

    def policy_for(self, origin: Origin, *, adapt_output: bool = True) -> Policy:
        """Return the policy for a request's task, tenant and model.

        With `adapt_output`, an adaptive output reserve follows the lengths of earlier answers.
        """
        task = None
        tenant = None
        if profiles := self._policy.profiles:
            if origin.task in profiles.task:
                task = origin.task
            if origin.tenant in profiles.tenant:
                tenant = origin.tenant
        output_reserve = None
        if adapt_output:
            output_reserve = self._adapted_reserve(self._profile(task=task, tenant=tenant), origin)
        fitted = origin.adapter_release is not None
        return self._variant(task, tenant, output_reserve, fitted, origin.model, origin.output_cap)

    def apply(
        self, policy: Policy, origin: Origin, offer: Offer, stand_in_tokens: int
    ) -> tuple[Policy, ConversationState]:
        """Return `policy` with its `learned` section filled in, and the conversation's state that was used."""
        keys, last_call = self._conversations.find(origin, offer.messages, offer.prefix_tokens)
        input_limit = self.policy_for(origin, adapt_output=False).input_limit
        state = ConversationState(
            keys=keys,
            last_call=last_call,
            room=input_limit - offer.prefix_tokens,
            tenant=origin.tenant,
            unmeasured=offer.unmeasured,
            shares_counts=not offer.given.on_wire,
        )
        learned = Learned(stand_in_tokens=stand_in_tokens)
        if keeps_cuts(policy, calibrated=self._calibrated):
            point = last_call.cut_point(state.room)
            learned = replace(learned, cut=point.cut, shrunk=point.shrunk)
        model = self.likely_model(origin.model, state)
        if prediction := self.prediction(model, offer.schema_tokens, state):
            learned = replace(learned, correction=_capacity_correction(policy, prediction))
            if state.last_count_for(model):
                learned = _allow_what_fits(learned, policy, offer, prediction, model)
        if learned == Learned() and not policy.learned:
            return policy, state
        return replace(policy, learned=learned), state

    def likely_model(self, model: str | None, state: ConversationState) -> str | None:
        """Guess the model that a request will go to, since `fit` need not be told it."""
        last_count = state.last_call.count
        # A conversation tends to stay with one model.
        if last_count and model in (None, self._policy.model):
            return last_count.size.model
        if named_model := model or self._policy.model:
            return named_model
        return self._last_model if state.shares_counts else None

    def prediction(
        self, model: str | None, schema_tokens: int, state: ConversationState
    ) -> Prediction | None:
        """Return the mapping from our count to the provider's, or None if the counter is not the calibrated one."""
        if not self._calibrated:
            return None
        return self._calibration(model, state).prediction(schema_tokens, state.last_count_for(model))

    def learn_length(self, origin: Origin, policy: Policy, usage: Usage) -> None:
        """Record the length of an answer, for the adaptive output reserve."""
        is_anonymous = origin.adapter_release == WIRE_RELEASE and origin.conversation is None
        if usage.output_tokens is None or is_anonymous:
            return
        reserved_reasoning = min(usage.reasoning_tokens or 0, policy.reserves.reasoning)
        answer_tokens = max(0, usage.output_tokens - reserved_reasoning)
        if usage.output_truncated:
            answer_tokens *= TRUNCATED_ANSWER_FACTOR
        self._output_lengths.add(_output_length_key(origin), answer_tokens)

    def learn_count(
        self, state: ConversationState, size: PromptSize, history: HistoryCut | None, usage: Usage
    ) -> None:
        """Remember the provider's count of a call and where its history was cut, for the next call."""
        call = state.last_call
        if history:
            call = call.with_cut_point(CutPoint(room=state.room, cut=history.cut, shrunk=history.shrunk))
        if usage.input_tokens and not usage.accumulated:
            call = self._with_count(call, state, ProviderCount(size, usage.input_tokens))
        self._last_model = size.model
        self._conversations.remember(state.keys, call)

    def _adapted_reserve(self, profile: Policy, origin: Origin) -> int | None:
        """Return the output reserve that earlier answers suggest, or None to keep the configured one."""
        if not profile.adaptive_output:
            return None
        length = self._output_lengths.quantile(_output_length_key(origin), profile.adaptive_output.quantile)
        if length is None:
            return None
        return math.ceil(RESERVE_MARGIN * length / RESERVE_STEP) * RESERVE_STEP

    def _with_count(self, call: LastCall, state: ConversationState, count: ProviderCount) -> LastCall:
        """Update the calibrations from a new count, and return `call` with that count."""
        if not self._calibrated:
            return replace(call, count=count)
        model = count.size.model
        earlier_count = state.last_count_for(model)
        calibration = self._calibration(model, state).updated(count, earlier_count)
        if state.shares_counts:
            self._shared_calibrations.learn(state.tenant, count, earlier_count)
        # Cuts made before the first count rested on an estimate alone, so the next call decides them again.
        cut_points = call.cut_points if call.count else ()
        return LastCall(count=count, calibration=calibration, cut_points=cut_points)

    def _calibration(self, model: str | None, state: ConversationState) -> Calibration:
        """Return the conversation's own calibration for `model`, or else the one that it starts from."""
        own = state.last_call.calibration
        if own and own.model == model:
            return own
        if state.shares_counts:
            return self._shared_calibrations.get(state.tenant, model)
        return Calibration.prior(model)

    def _build_variant(
        self,
        task: str | None,
        tenant: str | None,
        output_reserve: int | None,
        fitted: bool,
        model: str | None,
        output_cap: int | None,
    ) -> Policy:
        profile = self._profile(task=task, tenant=tenant)
        policy = effective(profile, output=output_reserve, fitted=fitted)
        if not fitted:
            return policy
        return routes.for_route(policy, None, model, output_cap)


def keeps_cuts(policy: Policy, *, calibrated: bool) -> bool:
    """Return whether a conversation's next call starts from the last call's cut.

    In these cases the sizes of the messages alone would not lead to the same cut again.
    """
    return bool(policy.clear or policy.lanes["conversation"].eviction_step or calibrated)


def _output_length_key(origin: Origin) -> tuple[str | None, ...]:
    """Return the key of the group of calls whose answer lengths predict this one's."""
    # A larger reserve cuts more history, so one proxied conversation must not raise another's.
    if origin.adapter_release == WIRE_RELEASE:
        return origin.task, origin.tenant, origin.conversation, origin.model
    return (origin.task,)


def _capacity_correction(policy: Policy, prediction: Prediction) -> int:
    """Return the tokens to take off the capacity, so that a full selection fits by the provider's count."""
    limit = policy.input_limit - policy.reserves.safety
    excess = limit - prediction.most_tokens(limit)
    step = max(1, policy.input_capacity // CORRECTION_STEPS)
    correction = math.ceil(excess / step) * step
    # The capacity that remains must still cover every lane's minimum.
    lane_minimums = sum(lane.min_tokens for lane in policy.lanes.values())
    return min(correction, policy.input_capacity - max(1, lane_minimums))


def _allow_what_fits(
    learned: Learned, policy: Policy, offer: Offer, prediction: Prediction, model: str | None
) -> Learned:
    """Relax the limits where our own counts would cut something that fits by the provider's count."""
    offered = sum([candidate.token_count.tokens for candidate in offer.candidates])
    seen_by_model = offered - offer.restored_tokens
    if counting_of(model).drops_thinking:
        seen_by_model -= offer.old_thinking_tokens
    predicted = max(1, prediction.predict(seen_by_model))

    if predicted <= policy.input_limit - policy.reserves.safety:
        # The whole offer fits, so the capacity must be large enough to admit it.
        spare_capacity = policy.input_capacity - offered
        learned = replace(learned, correction=min(learned.correction, spare_capacity))

    lane_max = policy.lanes["conversation"].max_tokens
    if predicted < offered and offered - offer.prefix_tokens > lane_max:
        # We count more than the provider does, so the conversation lane grows in the same proportion.
        scaled_lane_max = lane_max * offered // predicted
        learned = replace(learned, history_allowance=min(offered, scaled_lane_max - lane_max))
    return learned

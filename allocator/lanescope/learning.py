"""All that a Budgeter learns from recorded calls, and the policy that each request then gets."""

import math
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from lanescope.content.offer import Offer
from lanescope.conversations import Conversations, Last, Mark
from lanescope.counters.calibration import Billed, Calibration, Line, Load
from lanescope.lengths import OutputLengths
from lanescope.models import routes
from lanescope.providers.usage import Usage
from lanescope.selection.manifest import Manifest
from lanescope.selection.policy import Learned, Policy, effective
from lanescope.telemetry.allocations import Origin

# An adapted reserve and a correction move in steps, so that capacity and the cached prefix rarely shift.
RESERVE_STEP = 64
CORRECTION_STEPS = 200


class Lesson(Struct, frozen=True):
    """What was known of a conversation when it was fitted."""

    mark: Mark
    last: Billed | None


class Learning:
    def __init__(self, policy: Policy, *, calibrated: bool) -> None:
        self._policy = policy
        self._lengths, self._conversations = OutputLengths(), Conversations()
        self._calibration = Calibration() if calibrated else None
        self._last_model: str | None = None
        self._profile = lru_cache(maxsize=1024)(policy.resolve)
        self._variant = lru_cache(maxsize=1024)(self._build_variant)

    def policy_for(self, origin: Origin) -> Policy:
        profiles = self._policy.profiles
        task = origin.task if profiles and origin.task in profiles.task else None
        tenant = origin.tenant if profiles and origin.tenant in profiles.tenant else None
        output = None
        if bounds := self._profile(task=task, tenant=tenant).adaptive_output:
            seen = self._lengths.quantile(origin.task, bounds.quantile)
            output = None if seen is None else math.ceil(1.2 * seen / RESERVE_STEP) * RESERVE_STEP
        return self._variant(
            task, tenant, output, origin.adapter_release is not None, origin.model, origin.output_cap
        )

    def apply(
        self, policy: Policy, origin: Origin, offer: Offer, model: str | None, stand_in: int
    ) -> tuple[Policy, Lesson]:
        mark, last = self._conversations.find(origin.conversation, offer.messages)
        lesson, correction = Lesson(mark, last.billed if last else None), 0
        if line := self.line(self.likely_model(model or policy.model, lesson), offer.schema_tokens, lesson):
            limit, capacity = policy.input_limit - policy.reserves.safety, policy.input_capacity
            step = max(1, capacity // CORRECTION_STEPS)
            correction = -(-(limit - line.most_tokens(limit)) // step) * step
            floors = sum(lane.min_tokens for lane in policy.lanes.values())
            correction = min(max(correction, -capacity // 2), capacity - max(1, floors))
        steady = policy.clear or policy.lanes["conversation"].eviction_step or self._calibration
        marks = (last.history.cut, last.history.shrunk) if steady and last and last.history else (0, 0)
        learned = Learned(correction, stand_in, *marks)
        return policy if learned == Learned() and not policy.learned else replace(
            policy, learned=learned
        ), lesson

    def likely_model(self, model: str | None, lesson: Lesson) -> str | None:
        """`fit` need not be told the model, and a conversation tends to stay with one."""
        return (
            lesson.last.load.model
            if lesson.last and model in (None, self._policy.model)
            else model or self._last_model
        )

    def line(self, model: str | None, schema_tokens: int, lesson: Lesson) -> Line | None:
        """None unless the counter is the calibrated one."""
        return self._calibration.line(model, schema_tokens, lesson.last) if self._calibration else None

    def learn_length(self, origin: Origin, policy: Policy, usage: Usage) -> None:
        if usage.output_tokens is not None:
            answer = max(0, usage.output_tokens - min(usage.reasoning_tokens or 0, policy.reserves.reasoning))
            # A truncated answer wanted more than it got.
            self._lengths.add(origin.task, 2 * answer if usage.output_truncated else answer)

    def learn_count(self, lesson: Lesson, load: Load, manifest: Manifest, usage: Usage) -> None:
        billed = Billed(load, usage.input_tokens) if usage.input_tokens and not usage.accumulated else None
        if billed and self._calibration:
            self._calibration.learn(billed, lesson.last)
        self._last_model = load.model
        self._conversations.keep(Last(lesson.mark, billed or lesson.last, manifest.history))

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

"""What a Context and its Calls share: the request that is about to go out, and where it is reported."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct
from opentelemetry.trace import Span

from lanescope.counters.calibration import Prediction, PromptSize
from lanescope.errors import InvalidInput
from lanescope.learning.learner import ConversationState, Learner
from lanescope.models.rules import counting_of
from lanescope.prompts.digests import Digester
from lanescope.prompts.items import Prompt
from lanescope.prompts.packing import pack
from lanescope.prompts.parts import Api
from lanescope.prompts.requests import lifetime
from lanescope.providers.usage import Usage
from lanescope.request.preflight import Measure
from lanescope.selection.candidate import Candidate
from lanescope.selection.manifest import Manifest
from lanescope.selection.policy import Policy
from lanescope.telemetry.allocations import AllocationRecorder, Origin
from lanescope.telemetry.emitter import Emitter, span_id
from lanescope.telemetry.records import CallRecord, ScoreRecord
from lanescope.telemetry.summaries import describe_call

if TYPE_CHECKING:
    from lanescope.spend import Ledger


class Sinks(Struct):
    """Where calls are reported and charged."""

    emitter: Emitter
    digester: Digester
    ledger: "Ledger | None"

    def score(self, call_id: str | None, value: float, name: str) -> None:
        if not math.isfinite(value):
            raise InvalidInput("invalid_request", f"a score must be a finite number, not {value}.")
        if call_id is not None:
            self.emitter.emit(ScoreRecord(call_id=call_id, score_name=name, score=float(value)))


class FitServices(Sinks):
    """What all of a Budgeter's requests use."""

    recorder: AllocationRecorder
    learning: Learner
    fail_open: bool


class OpenCall(Struct, eq=False):
    provider: str
    model: str
    on_render: Callable[[], None]


class OutgoingRequest(Protocol):
    """What a Call needs of the request that it sends, whether or not that was fitted."""

    span: Span
    needs_rendering: bool
    open_calls: list[OpenCall]

    @property
    def shared(self) -> Sinks: ...
    @property
    def release(self) -> str | None: ...
    @property
    def cache_seconds(self) -> int | None: ...
    def worst_case(self, model: str) -> tuple[int, int]: ...
    def describe(self, record: CallRecord) -> None: ...
    def learn(self, model: str | None, usage: Usage, *, final: bool) -> None: ...


class PreparedRequest(Struct, kw_only=True):
    shared: FitServices
    origin: Origin
    policy: Policy
    candidates: list[Candidate]
    manifest: Manifest
    span: Span
    failed: bool = False  # The request goes out as it was given, and the manifest is empty.
    known: ConversationState | None = None
    needs_rendering: bool = False
    open_calls: list[OpenCall] = []
    # Known once it is rendered.
    api: Api | None = None
    size: Measure | None = None
    prompt: Prompt | None = None
    settings_sha256: str | None = None
    output_cap: int | None = None
    answers: int = 1
    stand_in_tokens: int = 0

    @property
    def release(self) -> str:
        return self.policy.release

    @property
    def sent_tokens(self) -> int:
        if self.origin.shadow or self.failed:
            return sum([each.token_count.tokens for each in self.candidates if not each.rejected])
        return self.manifest.selected_tokens

    @property
    def cache_seconds(self) -> int | None:
        """The longest cache lifetime that the request asks for, which sets the price of a write."""
        return self.prompt.caching.longest if self.prompt else lifetime(self.policy.cache_lifetime)

    def load(self, model: str | None) -> PromptSize:
        if self.size:
            dropped = self.size.old_thinking_tokens * counting_of(model).drops_thinking
            return PromptSize(
                model, self.size.counted_tokens - dropped, self.size.schema_tokens, self.size.unmeasured
            )
        schema_tokens = self.manifest.lanes["tools"].selected_tokens
        if self.failed:
            schema_tokens = sum([each.token_count.tokens for each in self.candidates if each.lane == "tools"])
        return PromptSize(
            model=model,
            tokens=self.sent_tokens + self.stand_in_tokens,
            schema_tokens=schema_tokens,
            unmeasured=self.known.unmeasured if self.known else 0,
        )

    def line(self, model: str | None) -> Prediction | None:
        """None unless the counter is the calibrated one."""
        return (
            self.shared.learning.line(model, self.load(model).schema_tokens, self.known)
            if self.known
            else None
        )

    def corrected(self, model: str | None) -> int | None:
        """The provider's count, as the calibrated counter foresees it."""
        return line.predict(self.load(model).tokens) if (line := self.line(model)) else None

    def predicted(self, model: str | None) -> int:
        corrected = self.corrected(model)
        return (
            self.sent_tokens + self.stand_in_tokens + self.policy.reserves.protocol
            if corrected is None
            else corrected
        )

    def worst_case(self, model: str) -> tuple[int, int]:
        """The input and output tokens that a call could be billed for."""
        counted = self.size.counted_tokens if self.size and self.corrected(model) is None else 0
        return max(counted, self.predicted(model)), self.answers * (self.output_cap or self.policy.output_cap)

    def describe(self, record: CallRecord) -> None:
        record.policy_release = self.policy.release
        record.allocation_id = span_id(self.span)
        record.conversation = self.origin.conversation
        record.task = self.origin.task
        record.tenant = record.tenant or self.origin.tenant
        record.shadow = self.origin.shadow
        if not self.failed:
            describe_call(record, self.policy, self.candidates, self.manifest)
            record.selected_tokens = self.sent_tokens
            record.correction = (
                self.predicted(record.model) - self.sent_tokens - self.policy.reserves.protocol or None
            )
        if self.api:
            record.adapter_release = f"{self.origin.adapter_release}/{self.api}"
            record.output_cap = self.output_cap
        if self.prompt and self.span.get_span_context().is_valid:
            record.items = pack(self.prompt)
        record.settings_sha256 = self.settings_sha256
        if self.size:
            record.preflight_tokens = self.corrected(record.model) or self.size.counted_tokens

    def learn(self, model: str | None, usage: Usage, *, final: bool) -> None:
        if final:
            self.shared.learning.learn_length(self.origin, self.policy, usage)
        if self.known:
            history = None if self.failed else self.manifest.history
            self.shared.learning.learn_count(self.known, self.load(model), history, usage)

"""What a Context and its Calls share: the request that is about to go out, and where it is reported."""

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct
from opentelemetry.trace import Span

from lanescope.counters.calibration import Prediction, PromptSize
from lanescope.errors import InvalidInput
from lanescope.learning.learner import ConversationState, Learner
from lanescope.models.prices import Price
from lanescope.models.rules import counting_of
from lanescope.prompts.digests import Digester
from lanescope.prompts.items import Prompt
from lanescope.prompts.packing import pack
from lanescope.prompts.parts import Api
from lanescope.prompts.requests import lifetime
from lanescope.providers.render import WIRE_RELEASE
from lanescope.providers.usage import Usage
from lanescope.request.preflight import RequestSize
from lanescope.request.sizes import BillingSettings, call_size
from lanescope.selection.candidate import Candidate
from lanescope.selection.manifest import Manifest
from lanescope.selection.policy import Policy
from lanescope.spend.pricing import CallSize, ReadPrices
from lanescope.telemetry.allocations import AllocationRecorder, Origin
from lanescope.telemetry.emitter import Emitter, span_id
from lanescope.telemetry.records import SAME_ITEMS, CallRecord, ScoreRecord
from lanescope.telemetry.summaries import describe_call

if TYPE_CHECKING:
    from lanescope.spend import Ledger, RunBudget


class Sinks(Struct, kw_only=True):
    """Where calls are reported and charged."""

    emitter: Emitter
    digester: Digester
    ledger: "Ledger | None"
    read_prices: ReadPrices | None = None  # Left out, the user's own prices are those of the ledger.

    def own_prices(self) -> Mapping[str, Price]:
        if self.read_prices:
            return self.read_prices()
        return self.ledger._prices if self.ledger else {}

    def score(self, call_id: str | None, value: float, name: str) -> None:
        if not math.isfinite(value):
            raise InvalidInput("invalid_request", f"a score must be a finite number, not {value}.")
        if call_id is not None:
            self.emitter.emit(ScoreRecord(call_id=call_id, score_name=name, score=float(value)))


class FitServices(Sinks, kw_only=True):
    """What all requests under one policy use."""

    recorder: AllocationRecorder
    learning: Learner
    fail_open: bool

    def fails_open(self, origin: Origin) -> bool:
        """Return whether a request that cannot be fitted goes out as it was given. A policy in shadow never stops one."""
        return self.fail_open or origin.shadow


class OpenCall(Struct, eq=False):
    """A call whose `with` block is open. `on_render` runs whenever the request is rendered inside it."""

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
    def origin(self) -> Origin: ...
    @property
    def release(self) -> str | None: ...
    def call_size(self, provider: str, model: str) -> CallSize: ...
    def describe(self, record: CallRecord) -> None: ...
    def learn(self, model: str | None, usage: Usage, *, final: bool) -> None: ...


class PreparedRequest(Struct, kw_only=True):
    """The state of one allocated request, which its Context writes and its Calls read.

    `manifest` and `span` always belong to the latest allocation, which a preflight repair replaces.
    """

    shared: FitServices
    origin: Origin
    policy: Policy
    candidates: list[Candidate]
    manifest: Manifest
    span: Span
    failed: bool = False  # The request goes out as it was given, and the manifest is empty.
    conversation_state: ConversationState | None = None
    needs_rendering: bool = False
    open_calls: list[OpenCall] = []
    runs: "tuple[RunBudget, ...]" = ()  # Those of the scope in which it was fitted.
    # Known once it is rendered.
    api: Api | None = None
    size: RequestSize | None = None
    prompt: Prompt | None = None
    settings_sha256: str | None = None
    billing: BillingSettings = BillingSettings()
    stand_in_tokens: int = 0
    # The prompt on the other side of the policy: as it was given or, in shadow, as it would have been fitted.
    unsent_prompt: Prompt | None = None
    beside: "PreparedRequest | None" = None  # The same request under a candidate that is in shadow.

    @property
    def release(self) -> str:
        return self.policy.release

    @property
    def sent_tokens(self) -> int:
        """The tokens of the candidates that go out, which is all of them if the selection is not applied."""
        if self.origin.shadow or self.failed:
            return sum(
                [candidate.token_count.tokens for candidate in self.candidates if not candidate.rejected]
            )
        return self.manifest.selected_tokens

    @property
    def cache_seconds(self) -> int | None:
        """The longest cache lifetime that the request asks for, which sets the price of a write."""
        return self.prompt.caching.longest if self.prompt else lifetime(self.policy.cache_lifetime)

    def prompt_size(self, model: str | None) -> PromptSize:
        """Return our count of the rendered request or, before rendering, of the selection."""
        if self.size:
            tokens = self.size.counted_tokens
            if counting_of(model).drops_thinking:
                tokens -= self.size.old_thinking_tokens
            return PromptSize(
                model=model,
                tokens=tokens,
                schema_tokens=self.size.schema_tokens,
                unmeasured=self.size.unmeasured,
            )
        schema_tokens = self.manifest.lanes["tools"].selected_tokens
        if self.failed:
            tools = [candidate for candidate in self.candidates if candidate.lane == "tools"]
            schema_tokens = sum(tool.token_count.tokens for tool in tools)
        return PromptSize(
            model=model,
            tokens=self.sent_tokens + self.stand_in_tokens,
            schema_tokens=schema_tokens,
            unmeasured=self.conversation_state.unmeasured if self.conversation_state else 0,
        )

    def prediction(self, model: str | None) -> Prediction | None:
        """Return the mapping from our count to the provider's, or None if the counter is not the calibrated one."""
        if not self.conversation_state:
            return None
        schema_tokens = self.prompt_size(model).schema_tokens
        return self.shared.learning.prediction(model, schema_tokens, self.conversation_state)

    def calibrated_tokens(self, model: str | None) -> int | None:
        """Return the provider's count as the calibration predicts it, or None if there is no calibration."""
        prediction = self.prediction(model)
        if prediction is None:
            return None
        return prediction.predict(self.prompt_size(model).tokens)

    def predicted_tokens(self, model: str | None) -> int:
        """Return the best prediction of the provider's count, with or without a calibration."""
        calibrated = self.calibrated_tokens(model)
        if calibrated is not None:
            return calibrated
        return self.sent_tokens + self.stand_in_tokens + self.policy.reserves.protocol

    def call_size(self, provider: str, model: str) -> CallSize:
        input_tokens = self.predicted_tokens(model)
        if self.size and self.calibrated_tokens(model) is None:
            input_tokens = max(input_tokens, self.size.counted_tokens)
        billing = self.billing
        if self.api is None:
            # It has not been rendered, so the cap is the one that rendering would give it.
            billing = BillingSettings(output_cap=self.origin.output_cap or self.policy.output_cap)
        return call_size(
            billing,
            provider,
            model,
            input_tokens=input_tokens,
            cache_seconds=self.cache_seconds,
            intercepted=self.origin.adapter_release == WIRE_RELEASE,
        )

    def describe(self, record: CallRecord) -> None:
        """Fill in what a call's record says about this request."""
        record.policy_release = self.policy.release
        record.allocation_id = span_id(self.span)
        record.shadow = self.origin.shadow
        record.source_sha256 = self.shared.recorder.source.source_sha256
        if not self.failed:
            describe_call(record, self.policy, self.candidates, self.manifest)
            record.selected_tokens = self.sent_tokens
            uncorrected = self.sent_tokens + self.policy.reserves.protocol
            correction = self.predicted_tokens(record.model) - uncorrected
            record.correction = correction or None
        if self.api:
            record.adapter_release = f"{self.origin.adapter_release}/{self.api}"
            record.output_cap = self.billing.output_cap
        if self.prompt and self.span.get_span_context().is_valid:
            record.items = pack(self.prompt)
            self._describe_unsent(record)
        record.settings_sha256 = self.settings_sha256
        if self.size:
            record.preflight_tokens = self.calibrated_tokens(record.model) or self.size.counted_tokens

    def _describe_unsent(self, record: CallRecord) -> None:
        """Add the prompts that were not sent, from which the collector prices what each policy saves."""

        def packed(prompt: Prompt) -> str:
            return SAME_ITEMS if prompt == self.prompt else pack(prompt)

        if self.unsent_prompt and not self.origin.shadow:
            record.given_items = packed(self.unsent_prompt)
        shadowed = self if self.origin.shadow else self.beside
        if shadowed and shadowed.unsent_prompt:
            record.shadow_items = packed(shadowed.unsent_prompt)
            record.shadow_release = shadowed.policy.release
            record.shadow_sha256 = shadowed.shared.recorder.source.source_sha256

    def learn(self, model: str | None, usage: Usage, *, final: bool) -> None:
        """Pass a call's usage to the learners. `final` is false for a stream that did not finish."""
        self._learn(self, model, usage, final=final)
        if self.beside:
            self.beside._learn(self, model, usage, final=final)

    def _learn(self, sent: "PreparedRequest", model: str | None, usage: Usage, *, final: bool) -> None:
        if final:
            self.shared.learning.learn_length(self.origin, self.policy, usage)
        if self.conversation_state:
            history = None if self.failed else self.manifest.history
            self.shared.learning.learn_count(self.conversation_state, sent.prompt_size(model), history, usage)

"""One request's selection: render it, then call the provider with it."""

from typing import TYPE_CHECKING, Any

from opentelemetry.trace import Span

from lanescope import preflight
from lanescope.call import Call, current_call
from lanescope.content.messages import ANTHROPIC, CHAT, RESPONSES, Api
from lanescope.content.offer import Offer
from lanescope.content.wire import Json, to_text
from lanescope.errors import LanescopeError
from lanescope.prompts.items import Prompt
from lanescope.prompts.packing import pack
from lanescope.prompts.requests import CACHE_SETTINGS, read_request
from lanescope.providers.render import ADAPTER_RELEASE
from lanescope.selection.candidate import Candidate, TokenCount
from lanescope.selection.digests import digest
from lanescope.selection.manifest import Manifest
from lanescope.selection.policy import Policy
from lanescope.telemetry.allocations import Origin
from lanescope.telemetry.emitter import guard, span_id
from lanescope.telemetry.records import CallRecord
from lanescope.telemetry.summaries import describe_call

if TYPE_CHECKING:
    from lanescope.budgeter import Budgeter
    from lanescope.spend import RunBudget


def settings_digest(settings: Json) -> str | None:
    relevant = {key: to_text(settings[key]) for key in CACHE_SETTINGS if key in settings}
    return digest(relevant) if relevant else None


class Context:
    """What `Budgeter.fit` and `Budgeter.allocate` return."""

    policy: Policy  # As it applied to this request.
    candidates: list[Candidate]  # By position.
    manifest: Manifest
    superseded: Manifest | None  # The first manifest, after a preflight repair.
    preflight: TokenCount | None  # The count of the request that was last rendered.

    def __init__(
        self,
        budgeter: "Budgeter",
        origin: Origin,
        policy: Policy,
        candidates: list[Candidate],
        offer: Offer | None = None,
    ) -> None:
        self._budgeter, self._origin, self._offer = budgeter, origin, offer
        self.policy, self.candidates = policy, candidates
        self.superseded = self.preflight = None
        self._api: Api | None = None
        self._answers = 1
        self._prompt: Prompt | None = None
        self._settings_sha256: str | None = None
        self._span: Span
        self.manifest, self._span = budgeter._recorder.allocate(origin, policy, candidates)

    def openai_chat(self, **settings: Any) -> Json:
        """Arguments for `chat.completions.create`. `settings` are passed through, and counted."""
        return self._render(CHAT, settings)

    def openai_responses(self, **settings: Any) -> Json:
        """Arguments for `responses.create`. `settings` are passed through, and counted."""
        return self._render(RESPONSES, settings)

    def anthropic_messages(self, **settings: Any) -> Json:
        """Arguments for `messages.create`, with cache breakpoints. `settings` are passed through, and counted."""
        return self._render(ANTHROPIC, settings)

    def call(
        self,
        *,
        provider: str,
        model: str,
        run: "RunBudget | None" = None,
        tenant: str | None = None,
        settings: Json | None = None,
    ) -> Call:
        """A `with` or `async with` block for the provider call. `run` and `tenant` are charged for it.

        `settings` are the request's tool choice, thinking and cache key, if it was not rendered here.
        """
        if settings:
            self._settings_sha256 = settings_digest(settings)
        if tenant is None and self._budgeter.ledger:
            tenant = self._origin.tenant
        return Call(self, provider, model, run, tenant)

    def _render(self, api: Api, settings: Json) -> Json:
        if self._offer is None:
            message = (
                "this context was made from identities and holds no content. Use Budgeter.fit to render."
            )
            raise LanescopeError("invalid_request", message)
        compiled = preflight.compile_request(self._offer, self.policy, self.manifest, api, settings)
        first = self.manifest
        can_repair = compiled.problem() and self.superseded is None
        if can_repair and (removed := preflight.plan_repair(self._offer, first, compiled)):
            recorder = self._budgeter._recorder
            self.manifest, self._span = recorder.allocate(
                self._origin, self.policy, self.candidates, removed, self._span
            )
            self.superseded = first
            compiled = preflight.compile_request(self._offer, self.policy, self.manifest, api, settings)
        if problem := compiled.problem():
            error = LanescopeError(
                "preflight_failed",
                f"the compiled request is {problem}, and removing optional items did not mend it. "
                "Shorten the required content, or raise the limit or reserves.protocol.",
            )
            self._budgeter._recorder.fail(self._origin, self.policy, self.candidates, error, self._span)
            raise error
        self._api, self.preflight = api, compiled.receipt
        self._settings_sha256 = settings_digest(settings) or self._settings_sha256
        self._answers = max(1, settings.get("n") or 1)
        with guard:  # Read now, since the application may change the request that it is given.
            self._prompt = read_request(compiled.request, self._budgeter._digester)
        if (call := current_call.get()) and call._context is self:
            call._top_up()
        return compiled.request

    @property
    def _could_be_sent(self) -> bool:
        return self._offer is None or self._api is not None

    @property
    def _worst_case(self) -> tuple[int, int]:
        """The input and output tokens that a call could be billed for."""
        counted = self.preflight.tokens if self.preflight else 0
        predicted = self.manifest.selected_tokens + self.policy.reserves.protocol
        return max(counted, predicted), self._answers * self.policy.output_cap

    @property
    def _cache_seconds(self) -> int | None:
        """The longest cache lifetime that the request asks for, which sets the price of a write."""
        return self._prompt.caching.longest if self._prompt else None

    def _describe(self, record: CallRecord) -> None:
        describe_call(record, self.policy, self.candidates, self.manifest)
        record.allocation_id = span_id(self._span)
        record.conversation, record.task = self._origin.conversation, self._origin.task
        record.tenant = record.tenant or self._origin.tenant
        if self._prompt and self._span.get_span_context().is_valid:
            record.items = pack(self._prompt)
        record.adapter_release = f"{ADAPTER_RELEASE}/{self._api}" if self._api else None
        record.settings_sha256 = self._settings_sha256
        record.preflight_tokens = self.preflight.tokens if self.preflight else None

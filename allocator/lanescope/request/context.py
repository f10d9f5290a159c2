"""One request's selection: render it, then call the provider with it."""

import hashlib
import math
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from lanescope.content.offer import Offer
from lanescope.content.selected import FitArguments, Piece, Selected
from lanescope.content.unchanged import unchanged
from lanescope.content.wire import Json, to_text
from lanescope.errors import LanescopeError, typed
from lanescope.models.routes import for_route
from lanescope.prompts.items import Prompt
from lanescope.prompts.parts import ANTHROPIC, CHAT, RESPONSES, Api
from lanescope.prompts.requests import CACHE_SETTINGS, read_request
from lanescope.providers import settings as request_settings
from lanescope.providers.render import Rendered, Target, render
from lanescope.request import preflight
from lanescope.request.call import Call
from lanescope.request.preflight import RequestSize
from lanescope.request.prepared import PreparedRequest
from lanescope.request.sizes import BillingSettings
from lanescope.selection.candidate import Candidate, TokenCount
from lanescope.selection.digests import digest
from lanescope.selection.manifest import Manifest
from lanescope.selection.policy import Policy
from lanescope.telemetry.emitter import guard

if TYPE_CHECKING:
    from lanescope.spend import RunBudget


class ContextContent(Struct, frozen=True):
    """What `fit` adds to a selection."""

    given: FitArguments
    offer: Offer | None = None  # None if it could not be laid out.
    stand_in: Piece | None = None


class Context:
    """The selection for one request, as `Budgeter.fit` and `Budgeter.allocate` return it.

    Render it for an API, then make the provider call inside `call`. Rendering may repair the selection once,
    which replaces `manifest`.
    """

    policy: Policy  # As it applied to this request.
    candidates: list[Candidate]  # By position.
    manifest: Manifest
    superseded: Manifest | None  # The first manifest, after a preflight repair.
    error: LanescopeError | None  # Under `fail_open` or `shadow`, why the request goes out as it was given.

    def __init__(
        self,
        outgoing: PreparedRequest,
        content: ContextContent | None = None,
        error: LanescopeError | None = None,
    ) -> None:
        self._outgoing = outgoing
        self._content = content
        self.error = error
        self.policy = outgoing.policy
        self.candidates = outgoing.candidates
        self.manifest = outgoing.manifest
        self.superseded = None
        self._preflight_tokens = 0
        self._checked_model: str | None = None
        self._beside: Context | None = None

    @property
    def preflight(self) -> TokenCount | None:
        """The count of the request that was last rendered."""
        size = self._outgoing.size
        offer = self._content.offer if self._content else None
        if size is None or offer is None:
            return None
        counter = offer.receipts.counter
        return TokenCount(
            tokens=self._preflight_tokens,
            method=counter.method,
            counter_release=counter.release,
            counted_content_sha256=hashlib.sha256(size.data).hexdigest(),
        )

    def openai_chat(self, **settings: Any) -> Json:
        """Return the arguments for `chat.completions.create`. `settings` are passed through, and counted."""
        return self._render(CHAT, settings)

    def openai_responses(self, **settings: Any) -> Json:
        """Return the arguments for `responses.create`. `settings` are passed through, and counted."""
        return self._render(RESPONSES, settings)

    def anthropic_messages(self, **settings: Any) -> Json:
        """Return the arguments for `messages.create`, with cache breakpoints.

        `settings` are passed through, and counted.
        """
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
        """Return a `with` or `async with` block for the provider call. `run` and `tenant` are charged for it.

        `settings` are the request's tool choice, thinking and cache key, if it was not rendered here.
        """
        outgoing = self._outgoing
        if settings:
            outgoing.settings_sha256 = _settings_digest(settings)
        if tenant is None and outgoing.shared.ledger:
            tenant = outgoing.origin.tenant
        enforces_limits = not self._as_given and not outgoing.shared.fails_open(outgoing.origin)
        if enforces_limits and outgoing.size and model != self._checked_model:
            self._check_route(outgoing.size, str(provider), str(model))
        runs = outgoing.runs
        if run is not None and run not in runs:
            runs = (*runs, run)
        return Call(outgoing, str(provider), str(model), runs=runs, tenant=tenant)

    @property
    def _as_given(self) -> bool:
        """Whether the request goes out unchanged, because of shadow mode or an error."""
        return self._outgoing.origin.shadow or self.error is not None

    def _check_route(self, size: RequestSize, provider: str, model: str) -> None:
        """Raise if a request that was rendered before its model was known exceeds that model's limits."""
        outgoing = self._outgoing
        limits = for_route(self.policy, provider, model, None)
        tokens = outgoing.calibrated_tokens(model) or size.counted_tokens
        problem = preflight.excess(size, tokens, limits).problem()
        if limits.output_cap < min(self.policy.output_cap, outgoing.billing.output_cap or 0):
            problem = f"over the output limit of {limits.output_cap:,}"
        if problem and limits is not self.policy:
            message = f"for {model}, the request is {problem}. Pass model= to fit, or render inside the call's block."
            raise LanescopeError("preflight_failed", message)

    def _render(self, api: Api, settings: Json, provider: str | None = None) -> Json:
        outgoing = self._outgoing
        content = self._content
        if content is None:
            message = "this context came from Budgeter.allocate, so it holds no content. Use Budgeter.fit to render."
            raise LanescopeError("invalid_request", message)
        if not content.given.on_wire:
            request_settings.check(settings, as_given=self._as_given)
        model = outgoing.origin.model or self.policy.model
        if outgoing.open_calls:
            provider = outgoing.open_calls[-1].provider
            model = outgoing.open_calls[-1].model
        model = str(settings.get("model") or model or "") or None
        cap = request_settings.requested_output_cap(settings) or outgoing.origin.output_cap
        limits = for_route(self.policy, provider, model, cap)
        target = Target(
            api=api,
            provider=provider,
            model=model,
            output_cap=cap or limits.output_cap,
            cache_lifetime=self.policy.cache_lifetime,
        )
        try:
            if self._as_given:
                rendered = self._render_as_given(target, settings)
            else:
                rendered = self._render_fitted(target, settings, limits)
        except Exception as failure:
            error = typed(failure)
            if error.code == "preflight_failed" or outgoing.shared.fails_open(outgoing.origin):
                outgoing.shared.recorder.fail(
                    outgoing.origin, self.policy, self.candidates, error, outgoing.span
                )
            if not outgoing.shared.fails_open(outgoing.origin) or self._as_given:
                raise
            self.error = error
            outgoing.failed = True
            rendered = self._render_as_given(target, settings)
        self._checked_model = model
        self._remember_rendering(api, rendered, settings)
        if outgoing.span.get_span_context().is_valid:
            with guard:
                outgoing.unsent_prompt = self._unsent_prompt(target, settings)
                if beside := self._beside:
                    beside._outgoing.unsent_prompt = beside._unsent_prompt(target, settings)
        return rendered.request

    def _unsent_prompt(self, target: Target, settings: Json) -> Prompt | None:
        """Return the prompt on the other side of the policy: as it was given or, in shadow, as it would be fitted."""
        content = self._content
        assert content
        if content.offer is None or self.error:
            # It goes out as it was given, with the policy or without.
            return self._outgoing.prompt
        if self._outgoing.origin.shadow:
            selected = content.offer.resolve(self.manifest, content.stand_in)
            target = replace(target, cache_lifetime=self.policy.cache_lifetime)
        else:
            # Content that is rendered as it was given gets no breakpoints, so nothing changes it.
            selected = content.offer.resolve(None, None, read_only=True)
        return self._prompt_of(render(selected, target, settings))

    def _prompt_of(self, rendered: Rendered) -> Prompt | None:
        # The items found while counting can be reused, unless the message carries a cache marker.
        memos = {}
        for body_id, counted in rendered.counted.items():
            if not counted.marked and body_id not in rendered.marked:
                memos[body_id] = counted.items
        return read_request(rendered.request, self._outgoing.shared.digester, memos=memos)

    def _render_fitted(self, target: Target, settings: Json, limits: Policy) -> Rendered:
        """Render the selection. If it exceeds `limits`, remove optional candidates once and render it again."""
        outgoing = self._outgoing
        assert self._content
        offer = self._content.offer
        assert offer
        while True:
            selected = sent_content(self)
            rendered = render(selected, target, settings)
            size, tokens = self._measure(offer, selected, rendered, target)
            over = preflight.excess(size, tokens, limits)
            problem = over.problem()
            if not problem:
                return rendered
            if prediction := outgoing.prediction(target.model):
                # The excess is in the provider's tokens, and candidates are counted in ours.
                over = replace(over, tokens=math.ceil(over.tokens / prediction.ratio))
            already_repaired = self.superseded is not None
            removed = set() if already_repaired else preflight.plan_repair(offer, self.manifest, over)
            if not removed:
                outgoing.size = None
                raise LanescopeError(
                    "preflight_failed",
                    f"the compiled request is {problem}, and removing optional items did not fix it. "
                    "Shorten the required content, or raise the limit or reserves.protocol.",
                )
            outgoing.manifest, outgoing.span = outgoing.shared.recorder.allocate(
                outgoing.origin, self.policy, self.candidates, removed, outgoing.span
            )
            self.superseded = self.manifest
            self.manifest = outgoing.manifest

    def _render_as_given(self, target: Target, settings: Json) -> Rendered:
        assert self._content
        selected = sent_content(self)
        origin = self._outgoing.origin
        # Shadow mode adds no output cap of its own, except for Anthropic, which requires one. Under `fail_open`,
        # the application still relies on the policy for its cap.
        if origin.shadow and not origin.output_cap and target.api != ANTHROPIC:
            target = replace(target, output_cap=0)
        rendered = render(selected, target, settings)
        if self._content.offer and self.error is None:
            with guard:
                self._measure(self._content.offer, selected, rendered, target)
        return rendered

    def _measure(
        self, offer: Offer, selected: Selected, rendered: Rendered, target: Target
    ) -> tuple[RequestSize, int]:
        """Count the rendered request, and return its size and the predicted count of the provider."""
        outgoing = self._outgoing
        assert outgoing.conversation_state
        size = preflight.measure(offer.receipts, selected, rendered, target.api)
        outgoing.size = size
        model = target.model
        if not outgoing.open_calls:
            model = outgoing.shared.learning.likely_model(model, outgoing.conversation_state)
        self._preflight_tokens = outgoing.calibrated_tokens(model) or size.counted_tokens
        return size, self._preflight_tokens

    def _remember_rendering(self, api: Api, rendered: Rendered, settings: Json) -> None:
        """Store what a call's record needs to know about the rendered request, and tell the open calls."""
        outgoing = self._outgoing
        outgoing.api = api
        outgoing.needs_rendering = False
        outgoing.billing = BillingSettings.of(rendered.request)
        with guard:  # Read now, since the application may change the request that it is given.
            outgoing.settings_sha256 = _settings_digest(settings) or outgoing.settings_sha256
            outgoing.prompt = self._prompt_of(rendered)
        for call in outgoing.open_calls[:]:
            call.on_render()


def render_for(context: Context, api: Api, provider: str, settings: Json) -> Json:
    """Render a context for an adapter that knows the API and the provider before it makes the Call."""
    return context._render(api, settings, provider)


def put_beside(context: Context, shadowed: Context) -> None:
    """Have a context's calls also record the same request under a policy that is in shadow."""
    context._beside = shadowed
    context._outgoing.beside = shadowed._outgoing


def prepared_request_of(context: Context) -> PreparedRequest:
    """Return a context's request, for an adapter that makes the Call itself."""
    return context._outgoing


def sent_content(context: Context) -> Selected:
    """Return the content that a context sends, for an adapter that builds the request itself."""
    content = context._content
    assert content
    if content.offer is None or context.error:
        return unchanged(content.given)
    if context._as_given:
        content.offer.check_unchanged(None)
        return content.offer.resolve(None, None)
    content.offer.check_unchanged(context.manifest)
    return content.offer.resolve(context.manifest, content.stand_in)


def _settings_digest(settings: Json) -> str | None:
    """Return a digest of the settings that affect the prompt cache, or None if there are none."""
    relevant = {key: to_text(settings[key]) for key in CACHE_SETTINGS if key in settings}
    return digest(relevant) if relevant else None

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
from lanescope.prompts.parts import ANTHROPIC, CHAT, RESPONSES, Api
from lanescope.prompts.requests import CACHE_SETTINGS, read_request
from lanescope.providers import settings as request_settings
from lanescope.providers.render import Rendered, Target, render
from lanescope.request import preflight
from lanescope.request.call import Call
from lanescope.request.preflight import Measure
from lanescope.request.prepared import PreparedRequest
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
    """What `Budgeter.fit` and `Budgeter.allocate` return."""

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
        self._checked_for: str | None = None

    @property
    def preflight(self) -> TokenCount | None:
        """The count of the request that was last rendered."""
        size = self._outgoing.size
        offer = self._content.offer if self._content else None
        if size is None or offer is None:
            return None
        counter = offer.receipts.counter
        return TokenCount(
            self._preflight_tokens, counter.method, counter.release, hashlib.sha256(size.data).hexdigest()
        )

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
        outgoing = self._outgoing
        if settings:
            outgoing.settings_sha256 = _settings_digest(settings)
        if tenant is None and outgoing.shared.ledger:
            tenant = outgoing.origin.tenant
        if (
            outgoing.size
            and model != self._checked_for
            and not self._as_given
            and not outgoing.shared.fail_open
        ):
            self._check_route(outgoing.size, str(provider), str(model))
        return Call(outgoing, str(provider), str(model), run, tenant)

    @property
    def _as_given(self) -> bool:
        return self._outgoing.origin.shadow or self.error is not None

    def _check_route(self, size: Measure, provider: str, model: str) -> None:
        """For a request that was rendered before its model was known."""
        outgoing = self._outgoing
        limits = for_route(self.policy, provider, model, None)
        problem = preflight.excess(size, outgoing.corrected(model) or size.counted_tokens, limits).problem()
        if limits.output_cap < min(self.policy.output_cap, outgoing.output_cap or 0):
            problem = f"over the output limit of {limits.output_cap:,}"
        if problem and limits is not self.policy:
            message = f"for {model}, the request is {problem}. Pass model= to fit, or render inside the call's block."
            raise LanescopeError("preflight_failed", message)

    def _render(self, api: Api, settings: Json, provider: str | None = None) -> Json:
        outgoing = self._outgoing
        content = self._content
        if content is None:
            message = (
                "this context was made from identities and holds no content. Use Budgeter.fit to render."
            )
            raise LanescopeError("invalid_request", message)
        if not content.given.on_wire:
            request_settings.check(settings, as_given=self._as_given)
        model = outgoing.origin.model or self.policy.model
        if outgoing.open_calls:
            provider = outgoing.open_calls[-1].provider
            model = outgoing.open_calls[-1].model
        model = str(settings.get("model") or model or "") or None
        cap = request_settings.own_cap(settings) or outgoing.origin.output_cap
        limits = for_route(self.policy, provider, model, cap)
        target = Target(api, provider, model, cap or limits.output_cap, self.policy.cache_lifetime)
        try:
            rendered = (
                self._as_it_was(target, settings)
                if self._as_given
                else self._fitted(target, settings, limits)
            )
        except Exception as failure:
            error = typed(failure)
            if error.code == "preflight_failed" or outgoing.shared.fail_open:
                outgoing.shared.recorder.fail(
                    outgoing.origin, self.policy, self.candidates, error, outgoing.span
                )
            if not outgoing.shared.fail_open or self._as_given:
                raise
            self.error = error
            outgoing.failed = True
            rendered = self._as_it_was(target, settings)
        self._checked_for = model
        self._note(api, rendered, settings)
        return rendered.request

    def _fitted(self, target: Target, settings: Json, limits: Policy) -> Rendered:
        outgoing = self._outgoing
        offer = self._content and self._content.offer
        assert offer
        while True:
            selected = sent_content(self)
            rendered = render(selected, target, settings)
            size, tokens = self._measure(offer, selected, rendered, target)
            over = preflight.excess(size, tokens, limits)
            if not (problem := over.problem()):
                return rendered
            line = outgoing.line(target.model)
            in_our_tokens = replace(over, tokens=math.ceil(over.tokens / line.ratio)) if line else over
            if self.superseded or not (removed := preflight.plan_repair(offer, self.manifest, in_our_tokens)):
                outgoing.size = None
                raise LanescopeError(
                    "preflight_failed",
                    f"the compiled request is {problem}, and removing optional items did not mend it. "
                    "Shorten the required content, or raise the limit or reserves.protocol.",
                )
            outgoing.manifest, outgoing.span = outgoing.shared.recorder.allocate(
                outgoing.origin, self.policy, self.candidates, removed, outgoing.span
            )
            self.superseded = self.manifest
            self.manifest = outgoing.manifest

    def _as_it_was(self, target: Target, settings: Json) -> Rendered:
        assert self._content
        selected = sent_content(self)
        # Under `fail_open`, the application still counts on the policy for its output cap.
        capped = (
            target.api == ANTHROPIC or not self._outgoing.origin.shadow or self._outgoing.origin.output_cap
        )
        rendered = render(selected, replace(target, output_cap=target.output_cap if capped else 0), settings)
        if self._content.offer and self.error is None:
            with guard:
                self._measure(self._content.offer, selected, rendered, target)
        return rendered

    def _measure(
        self, offer: Offer, selected: Selected, rendered: Rendered, target: Target
    ) -> tuple[Measure, int]:
        outgoing = self._outgoing
        assert outgoing.known
        size = outgoing.size = preflight.measure(offer.receipts, selected, rendered, target.api)
        model = (
            target.model
            if outgoing.open_calls
            else outgoing.shared.learning.likely_model(target.model, outgoing.known)
        )
        self._preflight_tokens = outgoing.corrected(model) or size.counted_tokens
        return size, self._preflight_tokens

    def _note(self, api: Api, rendered: Rendered, settings: Json) -> None:
        outgoing = self._outgoing
        outgoing.api = api
        outgoing.needs_rendering = False
        outgoing.output_cap = request_settings.own_cap(rendered.request)
        outgoing.answers = max(1, settings.get("n") or 1)
        with guard:  # Read now, since the application may change the request that it is given.
            outgoing.settings_sha256 = _settings_digest(settings) or outgoing.settings_sha256
            unmarked = (
                each
                for each in rendered.counted.items()
                if not each[1].marked and each[0] not in rendered.marked
            )
            memos = {key: counted.items for key, counted in unmarked}
            outgoing.prompt = read_request(rendered.request, outgoing.shared.digester, memos=memos)
        for call in outgoing.open_calls[:]:
            call.on_render()


def render_for(context: Context, api: Api, provider: str, settings: Json) -> Json:
    """For an adapter that knows the API and the provider before it makes the Call."""
    return context._render(api, settings, provider)


def prepared_request_of(context: Context) -> PreparedRequest:
    """For an adapter that makes the Call itself."""
    return context._outgoing


def sent_content(context: Context) -> Selected:
    """What a context sends, for an adapter that builds the request itself."""
    content = context._content
    assert content
    if content.offer is None or context.error:
        return unchanged(content.given)
    return content.offer.resolve(None if context._as_given else context.manifest, content.stand_in)


def _settings_digest(settings: Json) -> str | None:
    relevant = {key: to_text(settings[key]) for key in CACHE_SETTINGS if key in settings}
    return digest(relevant) if relevant else None

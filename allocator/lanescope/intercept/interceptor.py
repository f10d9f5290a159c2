"""Decides what to send for an intercepted request, and makes the Exchange that records it."""

import logging
from typing import Any

import msgspec

from lanescope.content.selected import FitArguments
from lanescope.content.wire import Json
from lanescope.errors import LanescopeError, typed
from lanescope.intercept.exchange import EditedRequest, Exchange
from lanescope.intercept.requests import ObservedRequest, WireRequest
from lanescope.prompts.parts import Api
from lanescope.prompts.requests import read_request, split_attribution
from lanescope.providers.render import WIRE_RELEASE
from lanescope.providers.settings import content_keys, requested_output_cap
from lanescope.request.arms import Arms
from lanescope.request.context import Context, prepared_request_of, render_for
from lanescope.request.prepared import PreparedRequest, Sinks
from lanescope.request.sizes import BillingSettings
from lanescope.telemetry.allocations import Origin

_log = logging.getLogger("lanescope")


class Interceptor:
    """Fits intercepted requests or, with no `arms`, only observes them.

    If the fitter fails open, a request that cannot be fitted goes out as it came, and the reason is recorded.
    """

    def __init__(self, sinks: Sinks, arms: Arms | None = None) -> None:
        self._sinks = sinks
        self._arms = arms
        self._logged_codes: set[str] = set()

    def open(self, request: WireRequest) -> Exchange:
        """Return the exchange for a request, with its arm's policy applied where that is possible."""
        given = request.parse()
        origin = _origin(request, given)
        if self._arms is None:
            return self._observed(request, given, origin)
        api = request.endpoint.api
        messages = _messages_of(given, api) if api and request.endpoint.fits else []
        choice = self._arms.choose(origin, request.caller.root_conversation, messages)
        origin = choice.origin
        has_nothing_to_apply = choice.is_standby and not request.scope.has_content
        if api is None or not request.endpoint.fits or has_nothing_to_apply:
            return self._observed(request, given, origin)
        if problem := _why_it_cannot_be_fitted(given, api):
            choice.fitter.record_failure(origin, problem)
            if request.scope.has_content:
                raise LanescopeError(
                    problem.code, f"the scope's evidence and memory cannot be added: {problem}"
                )
            return self._observed(request, given, origin, problem)
        try:
            context = choice.fit(request.scope.add_to(_content_of(given, api)))
            return self._fitted(request, given, api, context)
        except Exception as failure:
            # The client's own request lacks the scope's content, so it cannot be sent in place of the fitted one.
            if not choice.fitter.shared.fails_open(origin) or request.scope.has_content:
                raise typed(failure) from failure.__cause__
            choice.fitter.record_failure(origin, typed(failure))
            return self._observed(request, given, origin, typed(failure))

    def observe(self, request: WireRequest, refused: Exchange) -> Exchange:
        """Return an exchange that ignores the policy, for a request that is sent again as it came. It keeps its arm."""
        return self._observed(request, request.parse(), refused.outgoing.origin)

    def record_refused_edit(self, refused: Exchange) -> None:
        """Record that the provider refused the fitted request, but accepted the client's original."""
        prepared = refused.outgoing
        assert isinstance(prepared, PreparedRequest)
        error = LanescopeError("edit_refused", "the provider refused the fitted request.")
        prepared.shared.recorder.fail(prepared.origin, prepared.policy, (), error, supersedes=prepared.span)
        self._log_once(error.code)

    def _observed(
        self, request: WireRequest, given: Json, origin: Origin, error: LanescopeError | None = None
    ) -> Exchange:
        observed = ObservedRequest(
            shared=self._sinks,
            origin=origin,
            endpoint=request.endpoint,
            prompt=read_request(given, self._sinks.digester) if request.endpoint.api else None,
            text_bytes=len(request.body) if given else 0,
            billing=BillingSettings.of(given),
        )
        return Exchange(
            request,
            request.model(given),
            observed,
            is_streamed=bool(given.get("stream")),
            unfitted=self._report_unfitted(origin, error),
        )

    def _fitted(self, request: WireRequest, given: Json, api: Api, context: Context) -> Exchange:
        model = request.model(given)
        fitted_keys = (*content_keys(api), "tools")
        settings = {key: value for key, value in given.items() if key not in fitted_keys}
        if request.betas:
            settings["extra_headers"] = {"anthropic-beta": request.betas}
        fitted = render_for(context, api, request.provider(model), settings)
        headers = {} if "extra_headers" in given else fitted.pop("extra_headers", {})
        # The client's attribution block is left out of fitting, and goes back at the start of the system prompt.
        attribution, _ = split_attribution(given.get("system"))
        if attribution and "system" in fitted_keys:
            fitted["system"] = attribution + fitted.get("system", [])
        body = given | fitted
        prepared = prepared_request_of(context)
        is_enforced = not context.error and not prepared.origin.shadow
        edit = None
        if (is_enforced or request.scope.has_content) and body != given:
            edit = EditedRequest(msgspec.json.encode(body), headers)
        return Exchange(
            request,
            model,
            prepared,
            is_streamed=bool(given.get("stream")),
            edit=edit,
            unfitted=self._report_unfitted(prepared.origin, context.error),
        )

    def _report_unfitted(self, origin: Origin, error: LanescopeError | None) -> str | None:
        """Log the error that kept an enforced policy from applying, and return its code. Otherwise return None."""
        if error is None or origin.shadow:
            return None
        self._log_once(error.code)
        return error.code

    def _log_once(self, code: str) -> None:
        """Warn once for each error code. The error's text is left out, since it can quote the request."""
        if code not in self._logged_codes:
            self._logged_codes.add(code)
            _log.warning("a request went out unfitted (%s). `lanescope doctor` says how many, and why", code)


def _origin(request: WireRequest, given: Json) -> Origin:
    return Origin(
        conversation=request.caller.conversation,
        task=request.caller.task,
        tenant=request.caller.tenant,
        adapter_release=WIRE_RELEASE,
        model=request.model(given) or None,
        output_cap=requested_output_cap(given),
    )


def _why_it_cannot_be_fitted(given: Json, api: Api) -> LanescopeError | None:
    if given.get("previous_response_id") or given.get("conversation"):
        return LanescopeError("history_at_provider", "the provider holds part of the history.")
    tools = given.get("tools") or []
    if not _messages_of(given, api) or not isinstance(tools, list):
        return LanescopeError("invalid_request", "the request has no messages that can be read.")
    return None


def _messages_of(given: Json, api: Api) -> list[Any]:
    """Return the request's messages, or an empty list if it has none that can be read."""
    messages_key, _ = content_keys(api)
    messages = given.get(messages_key)
    if isinstance(messages, str) and messages:
        return [{"role": "user", "content": messages}]
    return messages if isinstance(messages, list) else []


def _content_of(given: Json, api: Api) -> FitArguments:
    messages_key, system_key = content_keys(api)
    _, system = split_attribution(given.get(system_key) if system_key else None)
    return FitArguments(
        messages=_messages_of(given, api),
        plain_input=isinstance(given[messages_key], str),
        system=system or None,
        tools=given.get("tools") or (),
        on_wire=True,
    )

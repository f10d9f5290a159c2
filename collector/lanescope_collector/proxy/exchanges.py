"""One model call: read, perhaps fitted, held against a budget, and recorded. This work runs off the event loop."""

import asyncio
import logging
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct
from opentelemetry import context as otel_context
from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from prometheus_client import CollectorRegistry

from lanescope import Budgeter, LanescopeError, Policy, Usage, forks
from lanescope.call import Call, Relayed
from lanescope.content.wire import Json
from lanescope.context import outgoing_of
from lanescope.models.prices import find_listing
from lanescope.outgoing import OpenCall, Request, Sinks
from lanescope.prompts.digests import Digester
from lanescope.prompts.items import Prompt
from lanescope.prompts.packing import pack
from lanescope.prompts.parts import RESPONSES, Api
from lanescope.prompts.requests import read_request
from lanescope.providers.settings import CONTENT_KEYS, own_cap
from lanescope.spend import BudgetExhausted, Ledger
from lanescope.telemetry.emitter import Emitter
from lanescope.telemetry.records import CallRecord
from lanescope_collector.ingest.compression import decompress
from lanescope_collector.proxy.answers import Answer
from lanescope_collector.proxy.callers import Caller
from lanescope_collector.proxy.upstreams import Upstream

MAX_SERVICES = 50  # Later names are recorded as `other`.
ASSUMED_OUTPUT = 4096  # What is held for a request with no output cap.
_log = logging.getLogger("lanescope")


class Rules(Struct, frozen=True):
    policy: Policy | None = None
    enforce: bool = False
    ledger: Ledger | None = None


class Service(Struct, frozen=True):
    sinks: Sinks
    budgeter: Budgeter | None


class Services:
    """A service's name is a property of its tracer, so each has its own."""

    def __init__(self, rules: Rules, processor: SpanProcessor, registry: CollectorRegistry) -> None:
        self.rules, self._processor, self._registry = rules, processor, registry
        self._known: dict[str, Service] = {}
        self._lock = forks.Lock()

    def named(self, name: str) -> Service:
        with self._lock:
            name = name if name in self._known or len(self._known) < MAX_SERVICES else "other"
            if name not in self._known:
                limits = SpanLimits(
                    max_span_attributes=SpanLimits.UNSET,
                    max_attribute_length=SpanLimits.UNSET,
                    max_span_attribute_length=SpanLimits.UNSET,
                )
                tracing = TracerProvider(
                    ALWAYS_ON, Resource({"service.name": name}), shutdown_on_exit=False, span_limits=limits
                )
                tracing.add_span_processor(self._processor)
                rules, budgeter = self.rules, None
                if rules.policy:
                    budgeter = Budgeter(
                        rules.policy,
                        tracer_provider=tracing,
                        registry=self._registry,
                        ledger=rules.ledger,
                        shadow=not rules.enforce,
                        fail_open=True,
                    )
                self._known[name] = Service(
                    Sinks(Emitter(tracing, self._registry), Digester.from_environment(), rules.ledger),
                    budgeter,
                )
            return self._known[name]


class _Unfitted(Struct):
    shared: Sinks
    caller: Caller
    prompt: Prompt | None
    output_cap: int | None
    span: trace.Span = trace.INVALID_SPAN
    needs_rendering: bool = False
    open_calls: list[OpenCall] = []
    release: None = None

    @property
    def cache_seconds(self) -> int | None:
        return self.prompt.caching.longest if self.prompt else None

    def worst_case(self, model: str) -> tuple[int, int]:
        return sum(
            item.tokens for item in self.prompt.items
        ) if self.prompt else 0, self.output_cap or ASSUMED_OUTPUT

    def describe(self, record: CallRecord) -> None:
        record.conversation, record.task, record.tenant = (
            self.caller.conversation,
            self.caller.task,
            self.caller.tenant,
        )
        record.output_cap, record.items = self.output_cap, pack(self.prompt) if self.prompt else None

    def learn(self, model: str | None, usage: Usage, *, final: bool) -> None:
        """Only a Budgeter learns."""


class Edit(Struct, frozen=True):
    body: bytes
    headers: dict[str, str]


class Exchange:
    """Call `begin` and then `end`, in one context."""

    def __init__(
        self, services: Services, caller: Caller, upstream: Upstream, api: Api, start_ns: int
    ) -> None:
        self.relayed = Relayed(start_ns, None, caller.agent, caller.parent_conversation)
        self._services, self._caller, self._upstream, self._api = services, caller, upstream, api
        self._call: Call | None = None

    def begin(self, body: bytes, encoding: str, betas: str | None, *, fit: bool, refuse: bool) -> Edit | None:
        """Returns what to send in place of the client's request. Raises BudgetExhausted if it may `refuse`."""
        caller, service = self._caller, self._services.named(self._caller.service)
        if caller.traceparent:
            otel_context.attach(TraceContextTextMapPropagator().extract({"traceparent": caller.traceparent}))
        given: Json = {}
        with suppress(ValueError, RecursionError):  # The provider says what is wrong with it.
            given = msgspec.json.decode(
                body if encoding == "identity" else decompress(body, encoding), type=dict[str, Any]
            )
        model, request, edit = given["model"][:512] if isinstance(given.get("model"), str) else "", None, None
        if fit and service.budgeter and _is_whole(given):
            try:
                request, edit = self._fit(service.budgeter, given, model, betas)
            except Exception as error:
                _log.warning(
                    "a request went out as it was given, after %s",
                    getattr(error, "code", type(error).__name__),
                )
        request = request or _Unfitted(
            service.sinks, caller, read_request(given, service.sinks.digester), own_cap(given)
        )
        route = (request, self._provider(model), model, None)
        try:
            self._call = Call(
                *route, caller.tenant if service.sinks.ledger else None, self.relayed
            ).__enter__()
        except LanescopeError as error:
            if refuse and isinstance(error, BudgetExhausted):
                raise
            if error.code != "unknown_tenant":
                _log.warning("a call is not being charged: %s", error)
            self._call = Call(*route, None, self.relayed).__enter__()
        return edit

    def end(self, answer: Answer | None, error: BaseException | None, *, sent: bool = True) -> None:
        if (call := self._call) is None:
            return
        if not sent:
            call.not_sent()
        elif answer and answer.status >= 300:
            error = type(f"HTTP{answer.status}", (Exception,), {"status_code": answer.status})(answer.body())
        elif answer and answer.is_stream:
            list(call.stream(answer.events(), api=self._api))
            # A client may hang up as soon as it has the last event.
            error = (
                None
                if isinstance(error, asyncio.CancelledError) and call.usage.output_tokens is not None
                else error
            )
        elif answer:
            call.record(answer.body(), api=self._api)
        call.__exit__(None, error, None)

    def _fit(
        self, budgeter: Budgeter, given: Json, model: str, betas: str | None
    ) -> tuple[Request | None, Edit | None]:
        caller, responses = self._caller, self._api == RESPONSES
        context = budgeter.fit(
            given["input" if responses else "messages"],
            system=given.get("instructions" if responses else "system"),
            tools=given.get("tools"),
            conversation=caller.conversation,
            task=caller.task,
            tenant=caller.tenant,
            model=model or None,
            max_output_tokens=own_cap(given),
        )
        settings = {key: value for key, value in given.items() if key not in CONTENT_KEYS}
        if betas:
            settings["extra_headers"] = {"anthropic-beta": betas}
        fitted = getattr(context, self._api)(**settings)
        headers = fitted.pop("extra_headers", {})
        if context.error or not self._services.rules.enforce or fitted == given:
            return outgoing_of(context), None
        in_order = {key: fitted[key] for key in given if key in fitted} | fitted
        return outgoing_of(context), Edit(msgspec.json.encode(in_order), headers)

    def _provider(self, model: str) -> str:
        """A model that anyone can serve has no price on this machine."""
        listing = find_listing(self._upstream.name, model)
        return (
            "local" if self._upstream.local and (listing is None or listing.guessed) else self._upstream.name
        )


def _is_whole(given: Json) -> bool:
    """Otherwise the provider holds or cuts part of the history, which no policy of ours can account for."""
    held = given.get("previous_response_id") or given.get("conversation") or given.get("truncation") == "auto"
    return bool(given.get("messages") or given.get("input")) and not held

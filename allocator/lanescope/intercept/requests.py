"""A request as it was intercepted, and what a Call needs of one that no policy was applied to."""

import re
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace
from opentelemetry import trace

from lanescope.content.wire import Json
from lanescope.intercept.endpoints import Endpoint
from lanescope.models.prices import find_listing
from lanescope.prompts.items import Prompt
from lanescope.prompts.packing import pack
from lanescope.providers.usage import Usage
from lanescope.request.prepared import OpenCall, Sinks
from lanescope.request.scope import CallScope
from lanescope.request.sizes import BillingSettings, call_size
from lanescope.spend.pricing import CallSize
from lanescope.telemetry.allocations import Origin
from lanescope.telemetry.records import CallRecord

BYTES_PER_TOKEN = 3
_model_in_form = re.compile(rb'name="model"\r\n(?:[^\r\n]+\r\n)*\r\n([\w./:-]{1,200})\r\n').search


class Caller(Struct, frozen=True, kw_only=True):
    """Whose call it is."""

    tenant: str | None = None
    task: str | None = None
    conversation: str | None = None
    agent: str | None = None
    parent_conversation: str | None = None
    root_conversation: str | None = None  # For a subagent at any depth, the conversation that began the work.


class WireRequest(Struct, frozen=True, kw_only=True):
    """A request as the proxy or a wrapped client received it."""

    endpoint: Endpoint
    body: bytes  # Decompressed.
    caller: Caller
    start_ns: int
    scope: CallScope = field(
        default_factory=CallScope
    )  # Its runs and content are used. Its labels are in `caller`.
    betas: str = ""  # Its `anthropic-beta` header.
    is_local: bool = False  # It goes to a server on this machine.

    def parse(self) -> Json:
        """Return the body as JSON, or an empty dict if it is a form or invalid. The provider reports such errors."""
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(self.body, type=dict[str, Any])
        return {}

    def model(self, given: Json) -> str:
        """Return the model named in the parsed body `given` or in a multipart form, or "" if there is none."""
        if isinstance(model := given.get("model"), str):
            return model[:512]
        in_form = _model_in_form(self.body) if self.body.startswith(b"--") else None
        return in_form[1].decode() if in_form else ""

    def provider(self, model: str) -> str:
        """Return the provider to record. It is "local", which has no price, for an open model on this machine."""
        if self.is_local:
            listing = find_listing(self.endpoint.provider, model)
            if listing is None or listing.guessed:
                return "local"
        return self.endpoint.provider


class ObservedRequest(Struct, kw_only=True):
    """The `OutgoingRequest` for a request that no policy was applied to."""

    shared: Sinks
    origin: Origin
    endpoint: Endpoint
    prompt: Prompt | None
    text_bytes: int  # Of a request that holds no prompt.
    billing: BillingSettings
    span: trace.Span = trace.INVALID_SPAN
    needs_rendering: bool = False
    open_calls: list[OpenCall] = []
    release: None = None

    def call_size(self, provider: str, model: str) -> CallSize:
        input_tokens = self.text_bytes // BYTES_PER_TOKEN
        if self.prompt:
            input_tokens = sum(item.tokens for item in self.prompt.items)
        size = call_size(
            self.billing,
            provider,
            model,
            input_tokens=input_tokens,
            cache_seconds=self.prompt.caching.longest if self.prompt else None,
            intercepted=True,
        )
        return replace(
            size,
            max_output_tokens=size.max_output_tokens if self.endpoint.has_output else 0,
            reports_usage=self.endpoint.reports_usage,
        )

    def describe(self, record: CallRecord) -> None:
        record.output_cap = self.billing.output_cap
        record.items = pack(self.prompt) if self.prompt else None

    def learn(self, model: str | None, usage: Usage, *, final: bool) -> None:
        """Do nothing, because only a fitted request has a count to learn from."""

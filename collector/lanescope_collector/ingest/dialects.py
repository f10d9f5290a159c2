"""How other instrumentations describe a model call. To read another, add a row to DIALECTS.

Only the keys named here are ever stored, so prompts and completions stay off the disk.
"""

import ipaddress
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.providers.reports import is_overflow, tier_of
from lanescope.providers.usage import Usage
from lanescope.telemetry.records import CallRecord
from lanescope.telemetry.summaries import describe_usage
from lanescope_collector.ingest.contents import parsed
from lanescope_collector.ingest.spans import Attributes, ModelCall, Span

Keys = tuple[str, ...]  # Aliases: the first that is present is used, and they are never added up.


class Dialect(Struct, frozen=True):
    name: str
    speaks: Callable[[Span], bool]
    is_call: Callable[[Span], bool]  # False for agents and wrappers, which repeat their children's usage.
    input: Keys = ()
    output: Keys = ()
    cache_read: Keys = ()
    cache_write: Keys = ()
    reasoning: Keys = ()
    omits_zeros: bool = False
    input_excludes_cache: bool = False


def _usage(*names: str) -> Keys:
    return tuple(f"gen_ai.usage.{name}" for name in names)


_INPUT = _usage("input_tokens", "prompt_tokens")
_OUTPUT = _usage("output_tokens", "completion_tokens")
_READ = _usage(
    "cache_read.input_tokens", "cache_read_input_tokens", "details.cache_read_tokens", "cached_tokens"
)
_WRITE = _usage(
    "cache_creation.input_tokens", "cache_write.input_tokens", "cache_creation_input_tokens",
    "cache_write_input_tokens", "details.cache_write_tokens",
)  # fmt: skip
_REASONING = (
    *_usage("reasoning.output_tokens", "reasoning_tokens", "details.reasoning_tokens"),
    "llm.usage.reasoning_tokens",
)
_WRITE_1H = (
    *_usage("cache_creation.ephemeral_1h_input_tokens", "cache_write.ephemeral_1h_input_tokens"),
    *_usage("cache_write_1h_tokens", "details.cache_write_1h_tokens", "details.ephemeral_1h_input_tokens"),
)
_TOTAL = (*_usage("total_tokens"), "llm.usage.total_tokens", "llm.token_count.total", "ai.usage.totalTokens")
# LiteLLM names the function that was called, with an `a` in front if it was awaited.
_GENERATES = re.compile(
    "chat|call_llm|a?(completion|text_completion|responses|anthropic_messages|generate_content(_stream)?)"
).fullmatch


def _generates(span: Span) -> bool:
    attributes = span.attributes
    if operation := attributes.get("gen_ai.operation.name") or attributes.get("llm.request.type"):
        return bool(_GENERATES(str(operation)))
    # With no operation named, an output count tells a generation from an embedding.
    agent = "gen_ai.agent.name" in attributes or "agent_name" in attributes
    return not agent and _first(attributes, _OUTPUT) is not None and "embed" not in span.name.lower()


def _has(*keys: str) -> Callable[[Span], bool]:
    return lambda span: any(key in span.attributes for key in keys)


DIALECTS = (
    Dialect(
        "claude_code",
        lambda span: span.name.startswith("claude_code."),
        lambda span: span.name == "claude_code.llm_request",
        ("input_tokens",),
        ("output_tokens",),
        ("cache_read_tokens",),
        ("cache_creation_tokens",),
        input_excludes_cache=True,
    ),
    Dialect(
        "vercel_ai",
        lambda span: (
            "ai.operationId" in span.attributes or span.name.startswith(("ai.generate", "ai.stream"))
        ),
        lambda span: str(span.attributes.get("ai.operationId", span.name)).endswith(
            (".doGenerate", ".doStream")
        ),
        ("ai.usage.inputTokens", "ai.usage.promptTokens"),
        ("ai.usage.outputTokens", "ai.usage.completionTokens"),
        ("ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens"),
        ("ai.usage.inputTokenDetails.cacheWriteTokens",),
        ("ai.usage.reasoningTokens", "ai.usage.outputTokenDetails.reasoningTokens"),
    ),
    Dialect(
        "openinference",
        _has("openinference.span.kind"),
        lambda span: str(span.attributes["openinference.span.kind"]).upper() == "LLM",
        ("llm.token_count.prompt",),
        ("llm.token_count.completion",),
        ("llm.token_count.prompt_details.cache_read",),
        ("llm.token_count.prompt_details.cache_write",),
        ("llm.token_count.completion_details.reasoning",),
        omits_zeros=True,
    ),
    # These four use OpenTelemetry's names, old or new, which every dialect falls back on.
    Dialect(
        "pydantic_ai", _has("model_request_parameters", "logfire.json_schema"), _generates, omits_zeros=True
    ),
    Dialect(
        "litellm",
        _has("litellm.call_id", "litellm.cache_hit", "hidden_params", "metadata.user_api_key_hash"),
        # An answer from the gateway's own cache repeats the usage of the call that was paid for.
        lambda span: _generates(span) and str(span.attributes.get("litellm.cache_hit")).lower() != "true",
    ),
    Dialect("openllmetry", _has("llm.request.type", "traceloop.workflow.name"), _generates),
    Dialect("gen_ai", _has("gen_ai.operation.name", *_INPUT, *_OUTPUT), _generates),
)

_PROVIDER = ("gen_ai.provider.name", "llm.provider", "gen_ai.system", "llm.system", "ai.model.provider")
_MODEL = (
    "gen_ai.request.model", "llm.request.model_name", "llm.model_name", "ai.model.id", "gen_ai.response.model", "model",
)  # fmt: skip
_RESPONSE_MODEL = ("gen_ai.response.model", "llm.response.model_name", "ai.response.model")
_TIER = (
    "openai.response.service_tier", "gen_ai.openai.response.service_tier", "gen_ai.response.service_tier",
    "openai.request.service_tier", "gen_ai.openai.request.service_tier", "gen_ai.request.service_tier",
)  # fmt: skip
_SERVER = ("server.address", "gen_ai.openai.api_base", "url.full")
_AGENT = ("gen_ai.agent.name", "agent.name", "agent_name")
_FINISH = (
    "gen_ai.response.finish_reasons", "llm.finish_reason", "ai.response.finishReason",
    "anthropic.message.stop_reason", "gen_ai.completion.0.finish_reason", "stop_reason",
)  # fmt: skip
_CAP = ("gen_ai.request.max_tokens", "ai.settings.maxOutputTokens", "ai.settings.maxTokens")
_CONVERSATION = ("gen_ai.conversation.id", "session.id", "traceloop.association.properties.session_id")
_TENANT = (
    "metadata.user_api_key_team_id",
    "traceloop.association.properties.tenant",
    "ai.telemetry.metadata.tenant",
    "user.id",
    "enduser.id",
    "traceloop.association.properties.user_id",
    "ai.telemetry.metadata.userId",
)
_GATEWAY_ID = ("litellm.call_id",)
_RESPONSE_ID = ("gen_ai.response.id", "ai.response.id")
_TRUNCATED = re.compile("length|max_tokens|max_output_tokens|model_context_window_exceeded", re.IGNORECASE)
_CLASS_NAME = re.compile(r"[\w.]{1,80}")


def read_names(span: Span, tenant_key: str | None = None) -> CallRecord:
    """Whose work a span is. A call takes these from the spans above it, where it has none of its own."""
    attributes = span.attributes
    tenant = _text(attributes, (tenant_key,)) or _text(span.resource, (tenant_key,)) if tenant_key else None
    return CallRecord(
        conversation=_text(attributes, _CONVERSATION),
        tenant=tenant if tenant_key else _text(attributes, _TENANT),
        agent=_text(attributes, _AGENT),
    )


def read_call(span: Span, tenant_key: str | None = None) -> ModelCall | None:
    """If the span describes one call to a model."""
    dialect = next((each for each in DIALECTS if each.speaks(span)), None)
    if dialect is None or not dialect.is_call(span):
        return None
    attributes = span.attributes
    call = read_names(span, tenant_key)
    if answer := _answer(attributes):
        describe_usage(call, answer)
    else:
        _read_counts(call, attributes, dialect)
        finish = _first(attributes, _FINISH)
        call.output_truncated = None if finish is None else bool(_TRUNCATED.search(str(finish)))
    provider = _text(attributes, _PROVIDER) or ("anthropic" if dialect.name == "claude_code" else None)
    call.provider = provider and re.sub(r"\.(chat|responses|messages|completion)$", "", provider.lower())
    call.model = _text(attributes, _MODEL)
    call.response_model = call.response_model or _text(attributes, _RESPONSE_MODEL)
    call.response_id = call.response_id or _text(attributes, _RESPONSE_ID)
    call.service_tier = call.service_tier if answer else tier_of(_text(attributes, _TIER))
    call.output_cap = _count(attributes, _CAP) or _cap_in_parameters(attributes)
    call.error = _error(span, counted=call.output_tokens is not None)
    return ModelCall(
        dialect.name,
        call,
        local=_is_local(_text(attributes, _SERVER)),
        gateway_id=_text(attributes, _GATEWAY_ID),
    )


def _answer(attributes: Attributes) -> Usage | None:
    """OpenInference keeps the provider's whole answer. It says more than the counts do, and outlives their limit."""
    body = parsed(attributes.get("output.value"))
    try:
        if not isinstance(body, dict):
            return None
        if (
            "generations" in body
        ):  # LangChain's result. Its own counts are good, so it is read only when they are lost.
            return None if "llm.token_count.prompt" in attributes else _langchain_usage(body)
        usage = Usage.from_response(body)
    except (LanescopeError, AttributeError, LookupError, TypeError):
        return None
    stated = _count(attributes, ("llm.token_count.prompt",))
    return (
        usage
        if usage.input_tokens and usage.output_tokens is not None and stated in (None, usage.input_tokens)
        else None
    )


def _langchain_usage(result: dict[str, Any]) -> Usage:
    message = result["generations"][0][0]["message"]["kwargs"]
    counts = message["usage_metadata"]
    metadata = message.get("response_metadata") or {}
    cached = counts.get("input_token_details") or {}
    return Usage(
        input_tokens=counts["input_tokens"],
        output_tokens=counts["output_tokens"],
        cache_read_tokens=cached.get("cache_read") or 0,
        cache_write_tokens=cached.get("cache_creation") or 0,
        output_truncated=bool(
            _TRUNCATED.search(str(metadata.get("finish_reason", metadata.get("stop_reason"))))
        ),
    )


def _read_counts(call: CallRecord, attributes: Attributes, dialect: Dialect) -> None:
    given = _count(attributes, dialect.input + _INPUT)
    produced = _count(attributes, dialect.output + _OUTPUT)
    read = _count(attributes, dialect.cache_read + _READ)
    written = _count(attributes, dialect.cache_write + _WRITE)
    call.reasoning_tokens = _count(attributes, dialect.reasoning + _REASONING)
    cached = (read or 0) + (written or 0)
    total = _count(attributes, _TOTAL)
    if given is not None:
        unaccounted = None if total is None or produced is None else total - given - (produced or 0)
        # Older releases leave the cache out of the input. More cache than input shows that, and so does the total.
        too_much = max(read or 0, written or 0) > given or (cached > given and unaccounted != 0)
        if dialect.input_excludes_cache or too_much or unaccounted == cached:
            given += cached
        elif unaccounted and unaccounted in (read, written):
            given += unaccounted
        if total is not None and produced is not None and given + produced < total:
            produced = total - given  # What is left is reasoning, which Gemini counts apart from the answer.
        if dialect.omits_zeros:
            read = read or 0
            written = written or 0
    if not given:
        given = None
        produced = produced or None
        read = None
        written = None
    call.input_tokens = given
    call.output_tokens = produced
    call.cache_read_tokens = read
    call.cache_write_tokens = written
    call.cache_write_1h_tokens = min(_count(attributes, _WRITE_1H) or 0, written or 0) or None


def _is_local(server: str | None) -> bool:
    try:
        host = (urlsplit(server).hostname if server and "//" in server else server) or "unknown.example"
        return (
            "." not in host or host.endswith((".local", ".internal")) or ipaddress.ip_address(host).is_private
        )
    except ValueError:
        return False


def _first(attributes: Attributes, keys: Keys) -> Any:
    for key in keys:
        if (value := attributes.get(key)) is not None:
            return value
    return None


def _text(attributes: Attributes, keys: Keys) -> str | None:
    value = _first(attributes, keys)
    return str(value)[:512] or None if isinstance(value, str | int) else None


def _count(attributes: Attributes, keys: Keys) -> int | None:
    value = _first(attributes, keys)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return (
        int(number) if 0 <= number < 2**40 and number.is_integer() and not isinstance(value, bool) else None
    )


def _cap_in_parameters(attributes: Attributes) -> int | None:
    parameters = parsed(attributes.get("llm.invocation_parameters"))
    keys = ("max_completion_tokens", "max_output_tokens", "max_tokens")
    return _count(parameters, keys) if isinstance(parameters, dict) else None


def _error(span: Span, *, counted: bool) -> str | None:
    kind = str(span.attributes.get("error.type") or span.exception or "")
    if not (span.failed or "error.type" in span.attributes or (span.exception and not counted)):
        return None
    words = (
        kind,
        span.exception,
        span.attributes.get("error.message"),
        span.attributes.get("exception.message"),
    )
    if "context_overflow" in words or any(map(is_overflow, words)):
        return "context_overflow"
    return kind if _CLASS_NAME.fullmatch(kind) else "error"

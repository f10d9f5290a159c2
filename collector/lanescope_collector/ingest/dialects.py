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
from lanescope.providers.overflows import is_overflow
from lanescope.providers.reports import tier_of
from lanescope.providers.usage import Usage
from lanescope.telemetry.records import CallRecord
from lanescope.telemetry.summaries import describe_usage
from lanescope_collector.ingest.checks import MAX_TOKENS
from lanescope_collector.ingest.contents import parsed
from lanescope_collector.ingest.spans import MONOCLE_USAGE_EVENT, Attributes, ModelCall, Span

Keys = tuple[str, ...]  # Aliases: the first that is present is used, and they are never added up.


class Dialect(Struct, frozen=True, kw_only=True):
    """Describes one instrumentation's spans. Its keys for each count are tried before OpenTelemetry's own."""

    name: str
    matches: Callable[[Span], bool]
    is_call: Callable[[Span], bool]  # False for agents and wrappers, which repeat their children's usage.
    input: Keys = ()
    output: Keys = ()
    cache_read: Keys = ()
    cache_write: Keys = ()
    reasoning: Keys = ()
    omits_zeros: bool = False  # A missing cache count means zero, and not unknown.
    input_excludes_cache: bool = False
    usage_event: str | None = None  # The counts are in a span event of this name.


def _usage_keys(*names: str) -> Keys:
    return tuple(f"gen_ai.usage.{name}" for name in names)


_INPUT = _usage_keys("input_tokens", "prompt_tokens")
_OUTPUT = _usage_keys("output_tokens", "completion_tokens")
_CACHE_READ = _usage_keys(
    "cache_read.input_tokens", "cache_read_input_tokens", "details.cache_read_tokens", "cached_tokens"
)
_CACHE_WRITE = _usage_keys(
    "cache_creation.input_tokens", "cache_write.input_tokens", "cache_creation_input_tokens",
    "cache_write_input_tokens", "details.cache_write_tokens",
)  # fmt: skip
_REASONING = (
    *_usage_keys("reasoning.output_tokens", "reasoning_tokens", "details.reasoning_tokens"),
    "llm.usage.reasoning_tokens",
)
_CACHE_WRITE_1H = (
    "anthropic.usage.cache_creation.ephemeral_1h_input_tokens",
    *_usage_keys("cache_creation.ephemeral_1h_input_tokens", "cache_write.ephemeral_1h_input_tokens"),
    *_usage_keys(
        "cache_write_1h_tokens", "details.cache_write_1h_tokens", "details.ephemeral_1h_input_tokens"
    ),
)
_MEDIA = {
    "input_audio_tokens": (
        *_usage_keys("audio.input_tokens", "details.input_audio_tokens", "input_audio_tokens"),
        "llm.token_count.prompt_details.audio",
    ),
    "output_audio_tokens": (
        *_usage_keys("audio.output_tokens", "details.output_audio_tokens", "output_audio_tokens"),
        "llm.token_count.completion_details.audio",
    ),
    "cache_audio_read_tokens": _usage_keys(
        "audio.cache_read.input_tokens", "details.cache_audio_read_tokens"
    ),
    "input_image_tokens": _usage_keys("image.input_tokens", "details.image_prompt_tokens"),
    "output_image_tokens": _usage_keys("image.output_tokens", "details.image_candidates_tokens"),
}
_TOTAL = (
    *_usage_keys("total_tokens"),
    "llm.usage.total_tokens",
    "llm.token_count.total",
    "ai.usage.totalTokens",
)
# LiteLLM names the function that was called, with an `a` in front if it was awaited.
_is_generating_operation = re.compile(
    "chat|call_llm|a?(completion|text_completion|responses|anthropic_messages|generate_content(_stream)?)"
).fullmatch


def _is_generation(span: Span) -> bool:
    attributes = span.attributes
    operation = attributes.get("gen_ai.operation.name") or attributes.get("llm.request.type")
    if operation:
        return bool(_is_generating_operation(str(operation)))
    if "gen_ai.agent.name" in attributes or "agent_name" in attributes:
        return False
    # With no operation named, an output count tells a generation from an embedding.
    return _first(attributes, _OUTPUT) is not None and "embed" not in span.name.lower()


def _has_any(*keys: str) -> Callable[[Span], bool]:
    return lambda span: any(key in span.attributes for key in keys)


def _is_vercel_span(span: Span) -> bool:
    return "ai.operationId" in span.attributes or span.name.startswith(("ai.generate", "ai.stream"))


def _is_vercel_call(span: Span) -> bool:
    operation = str(span.attributes.get("ai.operationId", span.name))
    return operation.endswith((".doGenerate", ".doStream"))


def _is_monocle_inference(span: Span) -> bool:
    return span.attributes.get("span.type") in ("inference", "inference.framework")


def _is_litellm_call(span: Span) -> bool:
    # An answer from the gateway's own cache repeats the usage of the call that was paid for.
    is_cache_hit = str(span.attributes.get("litellm.cache_hit")).lower() == "true"
    return _is_generation(span) and not is_cache_hit


# A span has the first dialect that matches it.
DIALECTS = (
    Dialect(
        name="claude_code",
        matches=lambda span: span.name.startswith("claude_code."),
        is_call=lambda span: span.name == "claude_code.llm_request",
        input=("input_tokens",),
        output=("output_tokens",),
        cache_read=("cache_read_tokens",),
        cache_write=("cache_creation_tokens",),
        input_excludes_cache=True,
    ),
    Dialect(
        name="vercel_ai",
        matches=_is_vercel_span,
        is_call=_is_vercel_call,
        input=("ai.usage.inputTokens", "ai.usage.promptTokens"),
        output=("ai.usage.outputTokens", "ai.usage.completionTokens"),
        cache_read=("ai.usage.inputTokenDetails.cacheReadTokens", "ai.usage.cachedInputTokens"),
        cache_write=("ai.usage.inputTokenDetails.cacheWriteTokens",),
        reasoning=("ai.usage.reasoningTokens", "ai.usage.outputTokenDetails.reasoningTokens"),
    ),
    Dialect(
        name="openinference",
        matches=_has_any("openinference.span.kind"),
        is_call=lambda span: str(span.attributes["openinference.span.kind"]).upper() == "LLM",
        input=("llm.token_count.prompt",),
        output=("llm.token_count.completion",),
        cache_read=("llm.token_count.prompt_details.cache_read",),
        cache_write=("llm.token_count.prompt_details.cache_write",),
        reasoning=("llm.token_count.completion_details.reasoning",),
        omits_zeros=True,
    ),
    Dialect(
        name="monocle",
        matches=_is_monocle_inference,
        is_call=lambda span: True,
        input=("prompt_tokens", "input_tokens"),
        output=("completion_tokens", "output_tokens"),
        usage_event=MONOCLE_USAGE_EVENT,
    ),
    # These four use OpenTelemetry's names, old or new, which every dialect falls back on.
    Dialect(
        name="pydantic_ai",
        matches=_has_any("model_request_parameters", "logfire.json_schema"),
        is_call=_is_generation,
        omits_zeros=True,
    ),
    Dialect(
        name="litellm",
        matches=_has_any(
            "litellm.call_id", "litellm.cache_hit", "hidden_params", "metadata.user_api_key_hash"
        ),
        is_call=_is_litellm_call,
    ),
    Dialect(
        name="openllmetry",
        matches=_has_any("llm.request.type", "traceloop.workflow.name"),
        is_call=_is_generation,
    ),
    Dialect(
        name="gen_ai", matches=_has_any("gen_ai.operation.name", *_INPUT, *_OUTPUT), is_call=_is_generation
    ),
)

_PROVIDER = ("gen_ai.provider.name", "llm.provider", "gen_ai.system", "llm.system", "ai.model.provider")
_MODEL = (
    "gen_ai.request.model", "llm.request.model_name", "llm.model_name", "ai.model.id", "gen_ai.response.model", "model",
    "entity.2.name",
)  # fmt: skip
_RESPONSE_MODEL = ("gen_ai.response.model", "llm.response.model_name", "ai.response.model")
_TIER = (
    "openai.response.service_tier", "gen_ai.openai.response.service_tier", "gen_ai.response.service_tier",
    "anthropic.response.service_tier",
    "openai.request.service_tier", "gen_ai.openai.request.service_tier", "gen_ai.request.service_tier",
)  # fmt: skip
_SERVER = ("server.address", "gen_ai.openai.api_base", "url.full")
_AGENT = ("gen_ai.agent.name", "agent.name", "agent_name")
_FINISH = (
    "gen_ai.response.finish_reasons", "llm.finish_reason", "ai.response.finishReason",
    "anthropic.message.stop_reason", "gen_ai.completion.0.finish_reason", "stop_reason",
)  # fmt: skip
_OUTPUT_CAP = ("gen_ai.request.max_tokens", "ai.settings.maxOutputTokens", "ai.settings.maxTokens")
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
_API_SUFFIX = re.compile(r"\.(chat|responses|messages|completion)$")
_CLASS_NAME = re.compile(r"[\w.]{1,80}")


def read_names(span: Span, tenant_key: str | None = None) -> CallRecord:
    """Return a record of the span's conversation, tenant and agent. A call with none inherits its ancestors'."""
    attributes = span.attributes
    return CallRecord(
        conversation=_text(attributes, _CONVERSATION),
        tenant=_tenant(span, tenant_key),
        agent=_text(attributes, _AGENT),
    )


def _tenant(span: Span, tenant_key: str | None) -> str | None:
    if not tenant_key:
        return _text(span.attributes, _TENANT)
    return _text(span.attributes, (tenant_key,)) or _text(span.resource, (tenant_key,))


def read_call(span: Span, tenant_key: str | None = None) -> ModelCall | None:
    """Return the model call that the span describes, or None if it describes something else."""
    dialect = next((dialect for dialect in DIALECTS if dialect.matches(span)), None)
    if dialect is None or not dialect.is_call(span):
        return None
    attributes = span.attributes
    for event in span.events:
        if event.name == dialect.usage_event:
            attributes = event.attributes | attributes
    call = read_names(span, tenant_key)
    if usage := _usage_from_response(attributes):
        describe_usage(call, usage)
        passes = usage.passes
    else:
        _read_counts(call, attributes, dialect)
        call.service_tier = tier_of(_text(attributes, _TIER))
        passes = _compaction_passes(attributes, call.service_tier)
        finish_reason = _first(attributes, _FINISH)
        if finish_reason is None:
            call.output_truncated = None
        else:
            call.output_truncated = bool(_TRUNCATED.search(str(finish_reason)))
    if provider := _text(attributes, _PROVIDER):
        call.provider = _API_SUFFIX.sub("", provider.lower())
    else:
        call.provider = "anthropic" if dialect.name == "claude_code" else None
    call.model = _text(attributes, _MODEL)
    call.response_model = call.response_model or _text(attributes, _RESPONSE_MODEL)
    call.response_id = call.response_id or _text(attributes, _RESPONSE_ID)
    output_cap = _count(attributes, _OUTPUT_CAP) or _cap_in_parameters(attributes)
    # Some applications ask for no limit with the largest integer.
    call.output_cap = None if output_cap == MAX_TOKENS else output_cap
    call.error = _error(span, has_usage=call.output_tokens is not None)
    return ModelCall(
        dialect.name,
        call,
        local=_is_local(_text(attributes, _SERVER)),
        gateway_id=_text(attributes, _GATEWAY_ID),
        passes=passes,
    )


def _compaction_passes(attributes: Attributes, tier: str | None) -> tuple[Usage, ...]:
    """Return the usage of a compaction, which the span of Anthropic's SDK leaves out of its totals."""
    input_tokens = _count(attributes, ("anthropic.usage.compaction.input_tokens",))
    if not input_tokens:
        return ()
    output_tokens = _count(attributes, ("anthropic.usage.compaction.output_tokens",))
    return (
        Usage(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            server_pass="compaction",
            service_tier=tier,
        ),
    )


def _usage_from_response(attributes: Attributes) -> Usage | None:
    """Return the usage in the provider's whole response, which OpenInference keeps, if it is there and credible.

    It has more detail than the span's counts, and survives when a limit on attributes drops those.
    """
    body = parsed(attributes.get("output.value"))
    if not isinstance(body, dict):
        return None
    try:
        if "generations" in body:
            # This is LangChain's result. The span's own counts are good, so it is read only if they are lost.
            return None if "llm.token_count.prompt" in attributes else _langchain_usage(body)
        usage = Usage.from_response(body)
    except (LanescopeError, AttributeError, LookupError, TypeError):
        return None
    if not usage.input_tokens or usage.output_tokens is None:
        return None
    stated_input = _count(attributes, ("llm.token_count.prompt",))
    if stated_input is not None and stated_input != usage.input_tokens:
        return None
    return usage


def _langchain_usage(result: dict[str, Any]) -> Usage:
    message = result["generations"][0][0]["message"]["kwargs"]
    counts = message["usage_metadata"]
    metadata = message.get("response_metadata") or {}
    finish_reason = metadata.get("finish_reason", metadata.get("stop_reason"))
    cached = counts.get("input_token_details") or {}
    return Usage(
        input_tokens=counts["input_tokens"],
        output_tokens=counts["output_tokens"],
        cache_read_tokens=cached.get("cache_read") or 0,
        cache_write_tokens=cached.get("cache_creation") or 0,
        output_truncated=bool(_TRUNCATED.search(str(finish_reason))),
    )


def _read_counts(call: CallRecord, attributes: Attributes, dialect: Dialect) -> None:
    """Fill in the call's token counts, so that the input includes the cache and the output includes reasoning."""
    input_tokens = _count(attributes, dialect.input + _INPUT)
    output_tokens = _count(attributes, dialect.output + _OUTPUT)
    cache_read = _count(attributes, dialect.cache_read + _CACHE_READ)
    cache_write = _count(attributes, dialect.cache_write + _CACHE_WRITE)
    call.reasoning_tokens = _count(attributes, dialect.reasoning + _REASONING)
    cached = (cache_read or 0) + (cache_write or 0)
    total = _count(attributes, _TOTAL)
    if input_tokens is not None:
        unaccounted = None
        if total is not None and output_tokens is not None:
            unaccounted = total - input_tokens - output_tokens
        # Older releases leave the cache out of the input. More cache than input shows that, and so does the total.
        one_exceeds_input = max(cache_read or 0, cache_write or 0) > input_tokens
        sum_exceeds_input = cached > input_tokens and unaccounted != 0
        if dialect.input_excludes_cache or one_exceeds_input or sum_exceeds_input or unaccounted == cached:
            input_tokens += cached
        elif unaccounted and unaccounted in (cache_read, cache_write):
            input_tokens += unaccounted
        if total is not None and output_tokens is not None:
            # Any remainder of the total is reasoning, which Gemini counts apart from the answer.
            output_tokens = max(output_tokens, total - input_tokens)
        if dialect.omits_zeros:
            cache_read = cache_read or 0
            cache_write = cache_write or 0
    if not input_tokens:
        # No real call has zero input, so zeros here mean that the usage is unknown.
        input_tokens = None
        output_tokens = output_tokens or None
        cache_read = None
        cache_write = None
    call.input_tokens = input_tokens
    call.output_tokens = output_tokens
    call.cache_read_tokens = cache_read
    call.cache_write_tokens = cache_write
    for name, keys in _MEDIA.items():
        setattr(call, name, _count(attributes, keys) or None)
    cache_write_1h = _count(attributes, _CACHE_WRITE_1H)
    if cache_write_1h and cache_write:
        call.cache_write_1h_tokens = min(cache_write_1h, cache_write)
    else:
        call.cache_write_1h_tokens = None


def _is_local(server: str | None) -> bool:
    """Return whether a host name or URL is on the caller's own machine or network."""
    try:
        host = server
        if server and "//" in server:
            host = urlsplit(server).hostname
        if not host:
            return False
        is_ipv6 = host.count(":") > 1
        if ("." not in host and not is_ipv6) or host.endswith((".local", ".internal")):
            return True
        return ipaddress.ip_address(host).is_private
    except ValueError:
        return False


def _first(attributes: Attributes, keys: Keys) -> Any:
    for key in keys:
        if (value := attributes.get(key)) is not None:
            return value
    return None


def _text(attributes: Attributes, keys: Keys) -> str | None:
    value = _first(attributes, keys)
    if not isinstance(value, str | int):
        return None
    return str(value)[:512] or None


def _count(attributes: Attributes, keys: Keys) -> int | None:
    value = _first(attributes, keys)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    if isinstance(value, bool) or not number.is_integer():
        return None
    # A count that is too large is kept as the limit, at which its span is rejected.
    return int(min(number, MAX_TOKENS)) if number >= 0 else None


def _cap_in_parameters(attributes: Attributes) -> int | None:
    parameters = parsed(attributes.get("llm.invocation_parameters"))
    keys = ("max_completion_tokens", "max_output_tokens", "max_tokens")
    return _count(parameters, keys) if isinstance(parameters, dict) else None


def _error(span: Span, *, has_usage: bool) -> str | None:
    """Return the error code of a call that failed, or None if it succeeded."""
    kind = str(span.attributes.get("error.type") or span.exception or "")
    is_marked_failed = span.failed or "error.type" in span.attributes
    # A call that has usage recovered from any exception that it recorded.
    ended_in_exception = span.exception and not has_usage
    if not is_marked_failed and not ended_in_exception:
        return None
    descriptions = (
        kind,
        span.exception,
        span.attributes.get("error.message"),
        span.attributes.get("exception.message"),
    )
    if "context_overflow" in descriptions or any(map(is_overflow, descriptions)):
        return "context_overflow"
    return kind if _CLASS_NAME.fullmatch(kind) else "error"

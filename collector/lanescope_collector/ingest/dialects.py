"""How other instrumentations describe a model call. To read another, add a row to DIALECTS.

Only the keys named here are ever stored, so prompts and completions stay off the disk.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from lanescope.providers.reports import is_overflow
from lanescope.telemetry.records import CallRecord
from lanescope_collector.ingest.spans import Attributes, Span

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
_GENERATES = (
    "chat",
    "text_completion",
    "generate_content",
    "completion",
    "acompletion",
    "responses",
    "call_llm",
)


def _generates(span: Span) -> bool:
    attributes = span.attributes
    if operation := attributes.get("gen_ai.operation.name") or attributes.get("llm.request.type"):
        return operation in _GENERATES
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
    Dialect("litellm", _has("litellm.call_id", "hidden_params", "metadata.user_api_key_hash"), _generates),
    Dialect("openllmetry", _has("llm.request.type", "traceloop.workflow.name"), _generates),
    Dialect("gen_ai", _has("gen_ai.operation.name", *_INPUT, *_OUTPUT), _generates),
)

_PROVIDER = ("gen_ai.provider.name", "llm.provider", "gen_ai.system", "llm.system", "ai.model.provider")
_MODEL = ("gen_ai.request.model", "llm.model_name", "ai.model.id", "gen_ai.response.model", "model")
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
)
_RESPONSE_ID = ("gen_ai.response.id", "ai.response.id")
_TRUNCATED = re.compile("length|max_tokens|max_output_tokens|model_context_window_exceeded", re.IGNORECASE)
_CLASS_NAME = re.compile(r"[\w.]{1,80}")


def read_call(span: Span) -> tuple[str, CallRecord, str | None] | None:
    """The dialect, the call and its response id, if the span describes one call to a model."""
    dialect = next((each for each in DIALECTS if each.speaks(span)), None)
    if dialect is None or not dialect.is_call(span):
        return None
    attributes = span.attributes
    given, produced = _count(attributes, dialect.input + _INPUT), _count(attributes, dialect.output + _OUTPUT)
    read, written = (
        _count(attributes, dialect.cache_read + _READ),
        _count(attributes, dialect.cache_write + _WRITE),
    )
    if given is not None:
        # More cache than input shows an older release that left the cache out of the input.
        if dialect.input_excludes_cache or max(read or 0, written or 0) > given:
            given += (read or 0) + (written or 0)
        if dialect.omits_zeros:
            read, written = read or 0, written or 0
    if not given:
        given, produced, read, written = None, produced or None, None, None
    finish = _first(attributes, _FINISH)
    provider = _text(attributes, _PROVIDER) or ("anthropic" if dialect.name == "claude_code" else None)
    call = CallRecord(
        provider=provider and re.sub(r"\.(chat|responses|messages|completion)$", "", provider.lower()),
        model=_text(attributes, _MODEL),
        conversation=_text(attributes, _CONVERSATION),
        tenant=_text(attributes, _TENANT),
        output_cap=_count(attributes, _CAP) or _cap_in_parameters(attributes),
        input_tokens=given,
        output_tokens=produced,
        cache_read_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=_count(attributes, dialect.reasoning + _REASONING),
        output_truncated=None if finish is None else bool(_TRUNCATED.search(str(finish))),
        error=_error(attributes) if span.failed else None,
    )
    return dialect.name, call, _text(attributes, _RESPONSE_ID)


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
    try:
        parameters = json.loads(attributes["llm.invocation_parameters"])
        return _count(parameters, ("max_completion_tokens", "max_output_tokens", "max_tokens"))
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        return None


def _error(attributes: Attributes) -> str:
    kind = str(attributes.get("error.type", ""))
    if is_overflow(kind) or is_overflow(attributes.get("error.message", "")):
        return "context_overflow"
    return kind if _CLASS_NAME.fullmatch(kind) else "error"

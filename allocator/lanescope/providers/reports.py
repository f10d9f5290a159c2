"""Reads the usage from each API's response, and recognises the errors that say a request was too long."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from lanescope.content.wire import Json
from lanescope.errors import InvalidInput

_OVERFLOW = re.compile(
    "context_length_exceeded|exceed_context_size|prompt is too long|input is too long|exceed context limit"
    "|maximum context length|exceeds the (context window|available context size|maximum number of tokens)"
    "|input tokens exceed|prompt (exceeds|contains too many)|reduce the length of the (messages|prompt)"
    "|ContextWindowExceeded|ContextOverflow",
    re.IGNORECASE,
)
_STANDARD_TIERS = (None, "", "default", "auto", "standard", "on_demand", "ON_DEMAND")
_TRUNCATED_STOP_REASONS = ("max_tokens", "model_context_window_exceeded")
_GEMINI_TRUNCATED = ("MAX_TOKENS", 2)  # The enum's name, or its number.
# With output of these types, the provider added input of its own during the call.
_OPENAI_SERVER_TOOLS = {"web_search_call", "file_search_call", "code_interpreter_call", "mcp_call"}
_ANTHROPIC_SERVER_BLOCKS = {"server_tool_use", "mcp_tool_use", "compaction"}


def is_overflow(error: object) -> bool:
    """Return whether a provider's error says that the request did not fit the window."""
    return bool(_OVERFLOW.search(str(error)[:10_000]))


def as_dict(body: Any) -> Json:
    """Return a response or an event as a dict, whether it is a mapping or an SDK object."""
    if hasattr(body, "model_dump"):
        given = getattr(getattr(body, "usage", None), "model_fields_set", ())
        body = body.model_dump(by_alias=True, exclude_none=True, warnings=False)
        if "prompt_tokens_details" in given:
            # An explicit null means that cache reads are unknown, so it must survive `exclude_none`.
            body["usage"].setdefault("prompt_tokens_details", None)
    if not isinstance(body, Mapping):
        message = (
            f"a {type(body).__name__} is not a response. Pass a dict or an SDK object, or use call.stream."
        )
        raise InvalidInput("invalid_usage", message)
    return dict(body)


def at(value: Any, *path: str) -> Any:
    """Return the value at this path of keys in nested mappings, or None if there is none."""
    for key in path:
        # None and dict are tested first, because the test for Mapping is slow.
        if value is None or not isinstance(value, (dict, Mapping)):
            return None
        value = value.get(key)
    return value


def _counts(
    *,
    input_tokens: int | None,
    output_tokens: int | None,
    cache_read: Any,
    cache_write: Any,
    reasoning: Any,
    has_reasoning: bool,
) -> Json:
    """Return a Usage's token counts, telling a count of zero from one that is unknown."""
    if not input_tokens and not output_tokens:
        # No real call uses nothing, so zeros stand for "not reported".
        return {}
    if input_tokens:
        cache_read = cache_read or 0
        cache_write = cache_write or 0
    else:
        cache_read = None
        cache_write = None
    if reasoning is None and not has_reasoning:
        reasoning = 0
    return {
        "input_tokens": input_tokens or None,
        "output_tokens": output_tokens,
        "cache_read_tokens": cache_read,
        "cache_write_tokens": cache_write,
        "reasoning_tokens": reasoning,
    }


def _total(base: int | None, *extras: int | None) -> int | None:
    """Return the sum, or None if the base count is unknown. An unknown extra counts as 0."""
    if base is None:
        return None
    return sum(count or 0 for count in (base, *extras))


def tier_of(*names: Any) -> str | None:
    """Return those of these tier names that change the price, joined with `+`, or None if none does."""
    return "+".join(str(name) for name in names if name not in _STANDARD_TIERS) or None


def _openai_chat(body: Json) -> Json:
    usage = body.get("usage")
    choices = body.get("choices") or ()
    # Servers that imitate this API report cache reads in different places.
    reads = [
        at(usage, "prompt_tokens_details", "cached_tokens"),
        at(usage, "prompt_cache_hit_tokens"),
        at(usage, "num_cached_tokens"),
    ]
    counts = _counts(
        input_tokens=at(usage, "prompt_tokens"),
        output_tokens=at(usage, "completion_tokens"),
        cache_read=next((tokens for tokens in reads if tokens), 0),
        cache_write=at(usage, "prompt_tokens_details", "cache_write_tokens"),
        reasoning=at(usage, "completion_tokens_details", "reasoning_tokens"),
        has_reasoning=any(shows_reasoning(at(choice, "message")) for choice in choices),
    )
    reports_no_reads = all(tokens is None for tokens in reads)
    if counts and "prompt_tokens_details" in (usage or ()) and reports_no_reads:
        # The server has a cache, and does not say what it served.
        counts["cache_read_tokens"] = None
        counts["cache_write_tokens"] = None
    return counts | {
        "output_truncated": any(at(choice, "finish_reason") == "length" for choice in choices),
        "service_tier": tier_of(body.get("service_tier")),
    }


def shows_reasoning(message: Any) -> bool:
    """Return whether a Chat message, or a delta of one, holds reasoning."""
    content = at(message, "content")
    in_parts = isinstance(content, list) and any(at(part, "type") == "thinking" for part in content)
    return bool(in_parts or at(message, "reasoning_content") or at(message, "reasoning"))


def _openai_responses(body: Json) -> Json:
    usage = body.get("usage")
    output_types = [at(item, "type") for item in body.get("output") or ()]
    counts = _counts(
        input_tokens=at(usage, "input_tokens"),
        output_tokens=at(usage, "output_tokens"),
        cache_read=at(usage, "input_tokens_details", "cached_tokens"),
        cache_write=at(usage, "input_tokens_details", "cache_write_tokens"),
        reasoning=at(usage, "output_tokens_details", "reasoning_tokens"),
        has_reasoning="reasoning" in output_types,
    )
    has_stored_history = bool(body.get("previous_response_id") or body.get("conversation"))
    ran_server_tool = bool(set(output_types) & _OPENAI_SERVER_TOOLS)
    return counts | {
        "output_truncated": at(body, "incomplete_details", "reason") == "max_output_tokens",
        "accumulated": has_stored_history or ran_server_tool,
        "cache_miss_reason": at(body, "prompt_cache_diagnostics", "reason"),
        "service_tier": tier_of(body.get("service_tier")),
        "web_searches": output_types.count("web_search_call") or None,
    }


def _anthropic(body: Json) -> Json:
    usage = body.get("usage")
    block_types = {at(block, "type") for block in body.get("content") or ()}
    priced_region = "us" if at(usage, "inference_geo") == "us" else None
    tier = tier_of(at(usage, "service_tier"), at(usage, "speed"), priced_region)
    iterations = at(usage, "iterations") or ()
    passes = _anthropic_passes(iterations, tier)
    counts = _anthropic_counts(usage, has_reasoning=bool(block_types & {"thinking", "redacted_thinking"}))
    transformations = [at(change, "type") for change in body.get("input_transformations") or ()]
    return counts | {
        "output_truncated": body.get("stop_reason") in _TRUNCATED_STOP_REASONS,
        "accumulated": bool(block_types & _ANTHROPIC_SERVER_BLOCKS) or len(iterations) > 1,
        "cache_miss_reason": at(body, "diagnostics", "cache_miss_reason", "type"),
        "service_tier": tier,
        "web_searches": at(usage, "server_tool_use", "web_search_requests") or None,
        "passes": passes,
        "dropped_thinking_blocks": transformations.count("thinking_dropped") or None,
    }


def _anthropic_passes(iterations: Any, tier: str | None) -> list[Json]:
    """Return the usage of each iteration that is billed on top of the totals, which cover only the messages."""
    passes = []
    for iteration in iterations:
        kind = at(iteration, "type")
        if kind in (None, "message", "fallback_message"):
            continue
        fields = _anthropic_counts(iteration, has_reasoning=False)
        fields["server_pass"] = str(kind).removesuffix("_message")
        fields["model"] = at(iteration, "model")
        fields["service_tier"] = tier
        passes.append(fields)
    return passes


def _anthropic_counts(usage: Any, *, has_reasoning: bool) -> Json:
    cache_read = at(usage, "cache_read_input_tokens")
    cache_write = at(usage, "cache_creation_input_tokens")
    counts = _counts(
        input_tokens=_total(at(usage, "input_tokens"), cache_read, cache_write),
        output_tokens=at(usage, "output_tokens"),
        cache_read=cache_read,
        cache_write=cache_write,
        reasoning=at(usage, "output_tokens_details", "thinking_tokens"),
        has_reasoning=has_reasoning,
    )
    counts["cache_write_1h_tokens"] = at(usage, "cache_creation", "ephemeral_1h_input_tokens") or None
    return counts


def _gemini(body: Json) -> Json:
    usage = _gemini_field(body, "usageMetadata")
    candidates = body.get("candidates") or ()
    tool_input = _gemini_field(usage, "toolUsePromptTokenCount")
    answer_tokens = _gemini_field(usage, "candidatesTokenCount")
    thought_tokens = _gemini_field(usage, "thoughtsTokenCount")
    counts = _counts(
        input_tokens=_total(_gemini_field(usage, "promptTokenCount"), tool_input),
        output_tokens=(answer_tokens or 0) + (thought_tokens or 0),
        cache_read=_gemini_field(usage, "cachedContentTokenCount"),
        cache_write=0,
        reasoning=thought_tokens,
        has_reasoning=any(_has_thought(candidate) for candidate in candidates),
    )
    finish_reasons = [_gemini_field(candidate, "finishReason") for candidate in candidates]
    return counts | {
        "output_truncated": any(reason in _GEMINI_TRUNCATED for reason in finish_reasons),
        "accumulated": bool(tool_input),
        "model": _gemini_field(body, "modelVersion"),
        "response_id": _gemini_field(body, "responseId"),
    }


def _gemini_field(record: Any, camel_case: str) -> Any:
    """Return a field by its name in the REST API, or in snake case, as the SDK's own dicts spell it."""
    if value := at(record, camel_case):
        return value
    snake_case = re.sub("([A-Z])", r"_\1", camel_case).lower()
    return at(record, snake_case)


def _has_thought(candidate: Any) -> bool:
    parts = at(candidate, "content", "parts") or ()
    return any(at(part, "thought") for part in parts)


def _bedrock(body: Json) -> Json:
    usage = body.get("usage")
    cache_read = at(usage, "cacheReadInputTokens")
    cache_write = at(usage, "cacheWriteInputTokens")
    blocks = at(body, "output", "message", "content") or ()
    counts = _counts(
        input_tokens=_total(at(usage, "inputTokens"), cache_read, cache_write),
        output_tokens=at(usage, "outputTokens"),
        cache_read=cache_read,
        cache_write=cache_write,
        reasoning=None,
        has_reasoning=any("reasoningContent" in block for block in blocks),
    )
    writes = at(usage, "cacheDetails") or ()
    written_1h = sum(at(write, "inputTokens") for write in writes if at(write, "ttl") == "1h")
    return counts | {
        "output_truncated": body.get("stopReason") in _TRUNCATED_STOP_REASONS,
        "cache_write_1h_tokens": written_1h or None,
        "service_tier": tier_of(at(body, "serviceTier", "type")),
    }


READERS: dict[str, Callable[[Json], Json]] = {
    "openai_chat": _openai_chat,
    "openai_responses": _openai_responses,
    "anthropic_messages": _anthropic,
    "gemini": _gemini,
    "bedrock_converse": _bedrock,
}


def check_api(api: str | None) -> None:
    if api is not None and api not in READERS:
        raise InvalidInput("invalid_usage", f"unknown api {api!r}. Use one of {', '.join(READERS)}.")


def read(body: Json, api: str | None) -> Json:
    """Return the fields of a Usage from a response. If `api` is None, it is recognised from the body."""
    check_api(api)
    for key in ("input_tokens", "inputTokens", "totalTokens"):
        if key in body:  # The answer of a count endpoint.
            return {"input_tokens": body[key]}
    try:
        reader = READERS[api or _recognise(body)]
        return {"model": body.get("model"), "response_id": body.get("id")} | reader(body)
    except TypeError as error:
        raise InvalidInput("invalid_usage", f"the response's usage is malformed: {error}.") from None


def _recognise(body: Json) -> str:
    usage = body.get("usage") or {}
    if "usageMetadata" in body or "usage_metadata" in body or "candidates" in body:
        return "gemini"
    if "stopReason" in body or "inputTokens" in usage:
        return "bedrock_converse"
    if "output" in body or "input_tokens_details" in usage:
        return "openai_responses"
    if "stop_reason" in body or "input_tokens" in usage:
        return "anthropic_messages"
    return "openai_chat"

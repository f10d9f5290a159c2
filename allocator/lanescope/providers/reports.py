"""Where each API's response keeps its counts, and how each says that a request was too long."""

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
_USUAL_TIERS = (None, "", "default", "auto", "standard", "on_demand", "ON_DEMAND")


def is_overflow(error: object) -> bool:
    return bool(_OVERFLOW.search(str(error)[:10_000]))


def as_dict(body: Any) -> Json:
    if hasattr(body, "model_dump"):
        given = getattr(getattr(body, "usage", None), "model_fields_set", ())
        body = body.model_dump(by_alias=True, exclude_none=True, warnings=False)
        if "prompt_tokens_details" in given:  # A null there says more than its absence does.
            body["usage"].setdefault("prompt_tokens_details", None)
    if not isinstance(body, Mapping):
        message = (
            f"a {type(body).__name__} is not a response. Pass a dict or an SDK object, or use call.stream."
        )
        raise InvalidInput("invalid_usage", message)
    return dict(body)


def at(value: Any, *path: str) -> Any:
    for key in path:
        if value is None or not isinstance(value, (dict, Mapping)):  # To ask about Mapping is slow.
            return None
        value = value.get(key)
    return value


def _counts(
    given: int | None, produced: int | None, read: Any, written: Any, reasoning: Any, reasoned: bool
) -> Json:
    if not given and not produced:  # No real call uses nothing: zeros stand for "not reported".
        return {}
    return {
        "input_tokens": given or None,
        "output_tokens": produced,
        "cache_read_tokens": (read or 0) if given else None,
        "cache_write_tokens": (written or 0) if given else None,
        "reasoning_tokens": reasoning if reasoning is not None else None if reasoned else 0,
    }


def _sum(*counts: int | None) -> int | None:
    return None if counts[0] is None else sum(count or 0 for count in counts)


def tier_of(*names: Any) -> str | None:
    """Those that change the price, joined with `+`."""
    return "+".join(str(name) for name in names if name not in _USUAL_TIERS) or None


def _openai_chat(body: Json) -> Json:
    usage = body.get("usage")
    choices = body.get("choices") or ()
    reads = [
        at(usage, "prompt_tokens_details", "cached_tokens"),
        at(usage, "prompt_cache_hit_tokens"),
        at(usage, "num_cached_tokens"),
    ]
    counts = _counts(
        at(usage, "prompt_tokens"),
        at(usage, "completion_tokens"),
        next(filter(None, reads), 0),
        at(usage, "prompt_tokens_details", "cache_write_tokens"),
        at(usage, "completion_tokens_details", "reasoning_tokens"),
        any(shows_reasoning(at(choice, "message")) for choice in choices),
    )
    if counts and "prompt_tokens_details" in (usage or ()) and reads == [None] * 3:
        # The server has a cache, and does not say what it served.
        counts["cache_read_tokens"] = counts["cache_write_tokens"] = None
    return counts | {
        "output_truncated": any(at(choice, "finish_reason") == "length" for choice in choices),
        "service_tier": tier_of(body.get("service_tier")),
    }


def shows_reasoning(message: Any) -> bool:
    content = at(message, "content")
    in_parts = isinstance(content, list) and any(at(part, "type") == "thinking" for part in content)
    return bool(in_parts or at(message, "reasoning_content") or at(message, "reasoning"))


def _openai_responses(body: Json) -> Json:
    usage = body.get("usage")
    listed = [at(item, "type") for item in body.get("output") or ()]
    kinds = set(listed)
    return _counts(
        at(usage, "input_tokens"),
        at(usage, "output_tokens"),
        at(usage, "input_tokens_details", "cached_tokens"),
        at(usage, "input_tokens_details", "cache_write_tokens"),
        at(usage, "output_tokens_details", "reasoning_tokens"),
        "reasoning" in kinds,
    ) | {
        "output_truncated": at(body, "incomplete_details", "reason") == "max_output_tokens",
        "accumulated": bool(body.get("previous_response_id") or body.get("conversation"))
        or bool(kinds & {"web_search_call", "file_search_call", "code_interpreter_call", "mcp_call"}),
        "cache_miss_reason": at(body, "prompt_cache_diagnostics", "reason"),
        "service_tier": tier_of(body.get("service_tier")),
        "web_searches": listed.count("web_search_call") or None,
    }


def _anthropic(body: Json) -> Json:
    usage = body.get("usage")
    kinds = {at(block, "type") for block in body.get("content") or ()}
    region = at(usage, "inference_geo")
    tier = tier_of(at(usage, "service_tier"), at(usage, "speed"), region if region == "us" else None)
    iterations = at(usage, "iterations") or ()
    # The totals cover the iterations of type `message`. Any other is billed on top of them.
    passes = [
        _anthropic_counts(each, False)
        | {
            "server_pass": str(kind).removesuffix("_message"),
            "model": at(each, "model"),
            "service_tier": tier,
        }
        for each in iterations
        if (kind := at(each, "type")) not in (None, "message", "fallback_message")
    ]
    return _anthropic_counts(usage, bool(kinds & {"thinking", "redacted_thinking"})) | {
        "output_truncated": body.get("stop_reason") in ("max_tokens", "model_context_window_exceeded"),
        "accumulated": bool(kinds & {"server_tool_use", "mcp_tool_use", "compaction"}) or len(iterations) > 1,
        "cache_miss_reason": at(body, "diagnostics", "cache_miss_reason", "type"),
        "service_tier": tier,
        "web_searches": at(usage, "server_tool_use", "web_search_requests") or None,
        "passes": passes,
        "dropped_thinking_blocks": sum(
            at(each, "type") == "thinking_dropped" for each in body.get("input_transformations") or ()
        )
        or None,
    }


def _anthropic_counts(usage: Any, reasoned: bool) -> Json:
    read = at(usage, "cache_read_input_tokens")
    written = at(usage, "cache_creation_input_tokens")
    return _counts(
        _sum(at(usage, "input_tokens"), read, written),
        at(usage, "output_tokens"),
        read,
        written,
        at(usage, "output_tokens_details", "thinking_tokens"),
        reasoned,
    ) | {"cache_write_1h_tokens": at(usage, "cache_creation", "ephemeral_1h_input_tokens") or None}


def _gemini(body: Json) -> Json:
    def get(record: Any, camel: str) -> Any:
        # The SDK's own dicts spell the keys in snake case.
        return at(record, camel) or at(record, re.sub("([A-Z])", r"_\1", camel).lower())

    usage = get(body, "usageMetadata")
    candidates = body.get("candidates") or ()
    thoughts = get(usage, "thoughtsTokenCount")
    return _counts(
        _sum(get(usage, "promptTokenCount"), get(usage, "toolUsePromptTokenCount")),
        (get(usage, "candidatesTokenCount") or 0) + (thoughts or 0),
        get(usage, "cachedContentTokenCount"),
        0,
        thoughts,
        any(at(part, "thought") for each in candidates for part in at(each, "content", "parts") or ()),
    ) | {
        "output_truncated": any(get(each, "finishReason") in ("MAX_TOKENS", 2) for each in candidates),
        "accumulated": bool(get(usage, "toolUsePromptTokenCount")),
        "model": get(body, "modelVersion"),
        "response_id": get(body, "responseId"),
    }


def _bedrock(body: Json) -> Json:
    usage = body.get("usage")
    read = at(usage, "cacheReadInputTokens")
    written = at(usage, "cacheWriteInputTokens")
    reasoned = any("reasoningContent" in block for block in at(body, "output", "message", "content") or ())
    counts = _counts(
        _sum(at(usage, "inputTokens"), read, written),
        at(usage, "outputTokens"),
        read,
        written,
        None,
        reasoned,
    )
    long = [at(each, "inputTokens") for each in at(usage, "cacheDetails") or () if at(each, "ttl") == "1h"]
    return counts | {
        "output_truncated": body.get("stopReason") in ("max_tokens", "model_context_window_exceeded"),
        "cache_write_1h_tokens": sum(long) or None,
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
    """The fields of a Usage."""
    check_api(api)
    for key in ("input_tokens", "inputTokens", "totalTokens"):
        if key in body:  # The answer of a count endpoint.
            return {"input_tokens": body[key]}
    try:
        return {"model": body.get("model"), "response_id": body.get("id")} | READERS[api or _recognise(body)](
            body
        )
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
    return "anthropic_messages" if "stop_reason" in body or "input_tokens" in usage else "openai_chat"

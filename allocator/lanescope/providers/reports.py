"""Reads the usage from each API's response."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from lanescope.content.wire import Json
from lanescope.errors import InvalidInput

_STANDARD_TIERS = (None, "", "default", "auto", "standard", "on_demand", "ON_DEMAND", "unspecified")
_DEFAULT_IMAGE_MODEL = "gpt-image-1"
_TRUNCATED_STOP_REASONS = ("max_tokens", "model_context_window_exceeded")
_GEMINI_TRUNCATED = ("MAX_TOKENS", 2)  # The enum's name, or its number.
_GEMINI_MODALITIES = {"image": ("IMAGE", 2), "audio": ("AUDIO", 4)}
# With output of these types, the provider added input of its own during the call.
_OPENAI_SERVER_TOOLS = {"web_search_call", "file_search_call", "code_interpreter_call", "mcp_call"}
_ANTHROPIC_SERVER_BLOCKS = {"server_tool_use", "mcp_tool_use", "compaction"}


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
    input_tokens = at(usage, "prompt_tokens")
    output_tokens = at(usage, "completion_tokens")
    total = at(usage, "total_tokens")
    if input_tokens and output_tokens is not None and total:
        # Some servers leave reasoning out of the completion, and only the total has it.
        reasoning = at(usage, "completion_tokens_details", "reasoning_tokens")
        uncounted = total - input_tokens - output_tokens
        is_unreported_cache = not reasoning and uncounted in reads
        if uncounted > 0 and not is_unreported_cache:
            output_tokens += uncounted
    counts = _counts(
        input_tokens=input_tokens,
        output_tokens=output_tokens,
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
    counts |= _media_counts(at(usage, "prompt_tokens_details"), at(usage, "completion_tokens_details"))
    return counts | {
        "output_truncated": any(at(choice, "finish_reason") == "length" for choice in choices),
        "service_tier": tier_of(body.get("service_tier")),
    }


def _media_counts(input_details: Any, output_details: Any) -> Json:
    """Return the audio and image tokens in the details of an OpenAI usage."""
    counts = {}
    for medium in ("audio", "image"):
        key = f"{medium}_tokens"
        counts[f"input_{key}"] = at(input_details, key) or None
        counts[f"cache_{medium}_read_tokens"] = at(input_details, "cached_tokens_details", key) or None
        counts[f"output_{key}"] = at(output_details, key) or None
    return counts


def shows_reasoning(message: Any) -> bool:
    """Return whether a Chat message, or a delta of one, holds reasoning."""
    content = at(message, "content")
    in_parts = isinstance(content, list) and any(at(part, "type") == "thinking" for part in content)
    return bool(in_parts or at(message, "reasoning_content") or at(message, "reasoning"))


def _openai_responses(body: Json) -> Json:
    usage = body.get("usage")
    output_types = [at(item, "type") for item in body.get("output") or ()]
    # The audio APIs spell these two without the plural.
    input_details = at(usage, "input_tokens_details") or at(usage, "input_token_details")
    output_details = at(usage, "output_tokens_details") or at(usage, "output_token_details")
    counts = _counts(
        input_tokens=at(usage, "input_tokens"),
        output_tokens=at(usage, "output_tokens"),
        cache_read=at(input_details, "cached_tokens"),
        cache_write=at(input_details, "cache_write_tokens"),
        reasoning=at(output_details, "reasoning_tokens"),
        has_reasoning="reasoning" in output_types,
    )
    counts |= _media_counts(input_details, output_details)
    counts["cache_write_12h_tokens"] = (
        at(input_details, "cache_write_tokens_details", "ttl_12h_tokens") or None
    )
    is_image = "data" in body or "b64_json" in body
    if is_image and not output_details:
        counts["output_image_tokens"] = at(usage, "output_tokens")
    # The bill counts only searches. Opening a page is a `web_search_call` too.
    searches = at(body, "tool_usage", "web_search", "num_requests")
    if searches is None:
        searches = output_types.count("web_search_call")
    has_stored_history = bool(body.get("previous_response_id") or body.get("conversation"))
    ran_server_tool = bool(set(output_types) & _OPENAI_SERVER_TOOLS)
    return counts | {
        "output_truncated": at(body, "incomplete_details", "reason") == "max_output_tokens",
        "accumulated": has_stored_history or ran_server_tool,
        "cache_miss_reason": at(body, "prompt_cache_diagnostics", "reason"),
        "service_tier": tier_of(body.get("service_tier")),
        "web_searches": searches or None,
        "passes": _image_passes(body),
    }


def _image_passes(body: Json) -> list[Json]:
    """Return the usage of the image generation tool, which runs on a model of its own."""
    usage = at(body, "tool_usage", "image_gen")
    if not at(usage, "total_tokens"):
        return []
    tools = [tool for tool in body.get("tools") or () if at(tool, "type") == "image_generation"]
    model = at(tools[0], "model") if tools else None
    fields = _openai_responses({"usage": usage, "data": []})
    fields["cache_read_tokens"] = usage.get("cached_tokens") or 0
    fields["cache_image_read_tokens"] = at(usage, "cached_tokens_details", "cached_image_tokens") or None
    return [fields | {"server_pass": "image_generation", "model": model or _DEFAULT_IMAGE_MODEL}]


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
    """Return the usage of each iteration that is billed on top of the totals, which cover only the answering attempt."""
    fell_back = any(at(iteration, "type") == "fallback_message" for iteration in iterations)
    passes = []
    for iteration in iterations:
        kind = at(iteration, "type")
        if kind in (None, "message", "fallback_message"):
            answering = iterations[-1]
            is_same_attempt = kind == at(answering, "type") and at(iteration, "model") == at(
                answering, "model"
            )
            # An attempt that was declined before it wrote anything is free.
            if not fell_back or is_same_attempt or not at(iteration, "output_tokens"):
                continue
            kind = "declined"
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
    for medium in ("audio", "image"):
        counts[f"input_{medium}_tokens"] = _gemini_tokens(usage, "promptTokensDetails", medium)
        counts[f"cache_{medium}_read_tokens"] = _gemini_tokens(usage, "cacheTokensDetails", medium)
        counts[f"output_{medium}_tokens"] = _gemini_tokens(usage, "candidatesTokensDetails", medium)
    finish_reasons = [_gemini_field(candidate, "finishReason") for candidate in candidates]
    return counts | {
        "output_truncated": any(reason in _GEMINI_TRUNCATED for reason in finish_reasons),
        "accumulated": bool(tool_input),
        "service_tier": tier_of(_gemini_field(usage, "serviceTier")),
        "model": _gemini_field(body, "modelVersion"),
        "response_id": _gemini_field(body, "responseId"),
    }


def _gemini_tokens(usage: Any, details: str, medium: str) -> int | None:
    for entry in _gemini_field(usage, details) or ():
        if at(entry, "modality") in _GEMINI_MODALITIES[medium]:
            tokens: int | None = _gemini_field(entry, "tokenCount")
            return tokens
    return None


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
    written_1h = sum(at(write, "inputTokens") or 0 for write in writes if at(write, "ttl") == "1h")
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
    if "output" in body or "input_tokens_details" in usage or "input_token_details" in usage:
        return "openai_responses"
    if "stop_reason" in body or "input_tokens" in usage:
        return "anthropic_messages"
    return "openai_chat"

"""Reads a whole request into a prompt, in the order that providers cache it: tools, system, messages."""

import re
from collections.abc import Mapping
from typing import Any

from lanescope.prompts.blocks import first
from lanescope.prompts.digests import Digester, as_text, utf8
from lanescope.prompts.itemizer import Itemizer
from lanescope.prompts.items import MAX_ITEMS, Breakpoint, Caching, Item, Prompt

# A change to one of these voids a provider's cache, though the prompt is the same.
CACHE_SETTINGS = (
    "tool_choice", "parallel_tool_calls", "thinking", "reasoning", "reasoning_effort",
    "prompt_cache_key", "response_format", "text", "output_config",
)  # fmt: skip
MAX_BREAKPOINTS = 16
_ATTRIBUTION = "x-anthropic-billing-header:"
_LIFETIME = re.compile(r"([1-9]\d{0,3})([mh])").fullmatch


def read_request(
    request: dict[str, Any], digester: Digester, *, exact: bool = True, memos: Mapping[int, list[Item]] = {}
) -> Prompt | None:
    """None if it holds no messages, or more than MAX_ITEMS. Only an `exact` copy shows that it has no breakpoints.

    `memos` keep the items of unmarked messages and tools from one request to the next, by each one's `id()`.
    """
    messages = _listed(first(request, "messages", "input", "contents"))
    if not messages or len(messages) > MAX_ITEMS:
        return None
    reader = Itemizer(digester)
    found: list[tuple[Item, Any]] = []
    for tool in _listed(request.get("tools")):
        memo = memos.get(id(tool), [])
        memo[:] = memo or reader.tools([tool])
        found += [(item, tool) for item in memo]
    _, system = split_attribution(first(request, "system", "instructions"))
    if system:
        found += reader.marked({"role": "system", "content": system})
    head = len(found)
    for message in messages:
        memo = memos.get(id(message), [])
        if (known := memo[:]) and reader.holds_for(known):
            found += [(item, None) for item in known]
            continue
        blocks = reader.marked({"role": "user", "content": message} if isinstance(message, str) else message)
        if not any(item.kind == "compaction" for item, _ in blocks):
            memo[:] = [item for item, _ in blocks]
        elif _field(message, "role"):
            del found[head:]  # Anthropic ignores what comes before a compaction block.
        found += blocks
    if not 0 < len(found) <= MAX_ITEMS:
        return None
    breakpoints = _breakpoints([block for _, block in found], request)
    budget = _field(request.get("thinking"), "budget_tokens")
    caching = Caching(
        breakpoints=breakpoints if breakpoints or exact else None,
        seconds=lifetime(
            _field(request.get("prompt_cache_options"), "ttl") or request.get("prompt_cache_retention")
        ),
        settings=_settings(request, digester),
        thinking_budget=budget if type(budget) is int and 0 < budget < 2**31 else None,
        key=digester.key,
        partial=bool(first(request, "previous_response_id", "conversation", "cachedContent")),
    )
    return Prompt([item for item, _ in found], caching)


def split_attribution(system: Any) -> tuple[list[Any], Any]:
    """Claude Code's first system block, and the rest.

    That block has a new value on every request. Anthropic takes it out before it counts or caches the prompt.
    """
    if isinstance(system, list) and system:
        text = _field(system[0], "text")
        if isinstance(text, str) and text.startswith(_ATTRIBUTION) and "\n" not in text.strip():
            return system[:1], system[1:]
    return [], system


def lifetime(text: Any) -> int | None:
    """Seconds, from a provider's `5m` or `1h`."""
    match = _LIFETIME(text) if isinstance(text, str) else None
    return int(match[1]) * (60 if match[2] == "m" else 3600) if match else None


def _breakpoints(blocks: list[Any], request: dict[str, Any]) -> tuple[Breakpoint, ...]:
    marks = {}
    for count, block in [*enumerate(blocks, start=1), (len(blocks), request)]:
        if block is None:
            continue
        vercel = _field(_field(_field(block, "providerOptions"), "anthropic"), "cacheControl")
        if marker := _field(block, "cache_control") or _field(block, "prompt_cache_breakpoint") or vercel:
            marks[count] = Breakpoint(count, lifetime(_field(marker, "ttl")))
    return tuple(marks.values())[-MAX_BREAKPOINTS:]


def _settings(request: dict[str, Any], digester: Digester) -> int | None:
    relevant = {key: request[key] for key in CACHE_SETTINGS if request.get(key) is not None}
    if isinstance(thinking := relevant.get("thinking"), dict):
        relevant["thinking"] = {key: value for key, value in thinking.items() if key != "block_binding"}
    try:
        return digester("settings", utf8(as_text(relevant))) >> 32 if relevant else None
    except (ValueError, TypeError, RecursionError):
        return None


def _field(block: Any, key: str) -> Any:
    return block.get(key) if isinstance(block, dict) else None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []

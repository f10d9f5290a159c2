"""Reads a whole request into a prompt, in the order that providers cache it: tools, system, messages."""

import re
from collections.abc import Mapping
from typing import Any

from lanescope.prompts.blocks import first
from lanescope.prompts.digests import Digester, as_text, utf8
from lanescope.prompts.itemizer import Itemizer
from lanescope.prompts.items import MAX_ITEMS, Breakpoint, Caching, Item, Prompt

# A change to one of these invalidates a provider's cache, though the prompt is the same.
CACHE_SETTINGS = (
    "tool_choice", "parallel_tool_calls", "thinking", "reasoning", "reasoning_effort",
    "prompt_cache_key", "response_format", "text", "output_config",
)  # fmt: skip
MAX_BREAKPOINTS = 16
_ATTRIBUTION = "x-anthropic-billing-header:"
_SECONDS_PER_UNIT = {"m": 60, "h": 3600}
_match_lifetime = re.compile(r"([1-9]\d{0,3})([mh])").fullmatch


def read_request(
    request: dict[str, Any],
    digester: Digester,
    *,
    exact: bool = True,
    item_caches: Mapping[int, list[Item]] | None = None,
) -> Prompt | None:
    """Return the request's prompt, or None if it holds no messages or more than MAX_ITEMS items.

    Pass `exact=False` for a copy of a request whose cache markers may have been stripped. If it has none, its
    breakpoints are then unknown.

    `item_caches` saves reading the same message or tool on every request. It has a list for each object that holds no
    cache marker, under the object's `id()`. The caller keeps the lists between requests, and this fills the empty ones.
    """
    messages = _listed(first(request, "messages", "input", "contents"))
    if not messages or len(messages) > MAX_ITEMS:
        return None
    item_caches = item_caches or {}
    itemizer = Itemizer(digester)
    # Each item is paired with the block that it came from, which may hold a cache marker.
    found: list[tuple[Item, Any]] = []
    for tool in _listed(request.get("tools")):
        item_cache = item_caches.get(id(tool), [])
        if not item_cache:
            item_cache[:] = itemizer.tools([tool])
        found += [(item, tool) for item in item_cache]
    _, system = split_attribution(first(request, "system", "instructions"))
    if system:
        found += itemizer.items_with_blocks({"role": "system", "content": system})

    history_start = len(found)
    for message in messages:
        item_cache = item_caches.get(id(message), [])
        # Another thread may refill the shared list, so this works on a copy.
        cached_items = list(item_cache)
        if cached_items and itemizer.can_reuse(cached_items):
            found += [(item, None) for item in cached_items]
            continue
        body = {"role": "user", "content": message} if isinstance(message, str) else message
        pairs = itemizer.items_with_blocks(body)
        has_compaction = any(item.kind == "compaction" for item, _ in pairs)
        # Anthropic's compaction is a block in a message with a role. OpenAI's is an item with none.
        is_anthropic_compaction = has_compaction and _field(message, "role")
        if not has_compaction:
            item_cache[:] = [item for item, _ in pairs]
        elif is_anthropic_compaction:
            # Anthropic ignores the messages before a compaction block.
            del found[history_start:]
        found += pairs
    if not 0 < len(found) <= MAX_ITEMS:
        return None

    items = [item for item, _ in found]
    blocks = [block for _, block in found]
    return Prompt(items, _caching(request, blocks, digester, exact=exact))


def _caching(request: dict[str, Any], blocks: list[Any], digester: Digester, *, exact: bool) -> Caching:
    """Return what the request asks of the cache. `blocks` holds the source block of each item."""
    breakpoints = _breakpoints(blocks, request)
    ttl = _field(request.get("prompt_cache_options"), "ttl") or request.get("prompt_cache_retention")
    budget = _field(request.get("thinking"), "budget_tokens")
    is_valid_budget = type(budget) is int and 0 < budget < 2**31
    server_side_history = first(request, "previous_response_id", "conversation", "cachedContent")
    return Caching(
        breakpoints=breakpoints if breakpoints or exact else None,
        seconds=lifetime(ttl),
        settings=_settings_digest(request, digester),
        thinking_budget=budget if is_valid_budget else None,
        key=digester.key,
        partial=bool(server_side_history),
    )


def split_attribution(system: Any) -> tuple[list[Any], Any]:
    """Split a system prompt into Claude Code's attribution block, if it starts with one, and the rest.

    That block has a new value on every request. Anthropic takes it out before it counts or caches the prompt.
    """
    if isinstance(system, list) and system:
        text = _field(system[0], "text")
        if isinstance(text, str) and text.startswith(_ATTRIBUTION) and "\n" not in text.strip():
            return system[:1], system[1:]
    return [], system


def lifetime(text: Any) -> int | None:
    """Return the seconds in a provider's lifetime, such as `5m` or `1h`, or None if it is not one."""
    if not isinstance(text, str):
        return None
    match = _match_lifetime(text)
    if match is None:
        return None
    amount, unit = match.groups()
    return int(amount) * _SECONDS_PER_UNIT[unit]


def _breakpoints(blocks: list[Any], request: dict[str, Any]) -> tuple[Breakpoint, ...]:
    """Return the last MAX_BREAKPOINTS breakpoints that the blocks and the request ask for."""
    numbered = list(enumerate(blocks, start=1))
    # A marker on the request itself applies to its last item.
    numbered.append((len(blocks), request))
    by_position = {}
    for position, block in numbered:
        if block is None:
            continue
        vercel_options = _field(_field(block, "providerOptions"), "anthropic")
        marker = (
            _field(block, "cache_control")
            or _field(block, "prompt_cache_breakpoint")
            or _field(vercel_options, "cacheControl")
        )
        if marker:
            by_position[position] = Breakpoint(items=position, seconds=lifetime(_field(marker, "ttl")))
    return tuple(by_position.values())[-MAX_BREAKPOINTS:]


def _settings_digest(request: dict[str, Any], digester: Digester) -> int | None:
    """Return a 32-bit digest of the settings that bear on the cache, or None if the request has none."""
    relevant = {key: request[key] for key in CACHE_SETTINGS if request.get(key) is not None}
    if not relevant:
        return None
    thinking = relevant.get("thinking")
    if isinstance(thinking, dict):
        # lanescope adds `block_binding` after an edit. It changes neither the prompt nor the cache.
        relevant["thinking"] = {key: value for key, value in thinking.items() if key != "block_binding"}
    try:
        return digester("settings", utf8(as_text(relevant))) >> 32
    except (ValueError, TypeError, RecursionError):
        return None


def _field(block: Any, key: str) -> Any:
    return block.get(key) if isinstance(block, dict) else None


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []

"""Reads a whole request into a prompt, in the order that providers cache it: tools, system, messages."""

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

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
# An item, and the block that it was read from, which may hold a cache marker.
_SourcedItem = tuple[Item, Any]


class _FoundItems(Struct):
    """A prompt's items so far. Those from a memo have no block, since a message with a marker has no memo."""

    items: list[Item] = []
    blocks: dict[int, Any] = {}  # By the item's position, from 1.

    def add(self, sourced_items: list[_SourcedItem]) -> None:
        for item, block in sourced_items:
            self.items.append(item)
            self.blocks[len(self.items)] = block

    def keep_first(self, count: int) -> None:
        del self.items[count:]
        self.blocks = {position: block for position, block in self.blocks.items() if position <= count}


def read_request(
    request: dict[str, Any],
    digester: Digester,
    *,
    markers_intact: bool = True,
    memos: Mapping[int, list[Item]] | None = None,
) -> Prompt | None:
    """Return the request's prompt, or None if it holds no messages or more than MAX_ITEMS items.

    Pass `markers_intact=False` for a copy of a request whose cache markers may have been stripped. If it has none,
    its breakpoints are then unknown.

    `memos` saves reading the same message or tool on every request. It maps the `id()` of such an object to a list
    that the caller keeps between requests. The list is empty at first, and this function puts the object's items in it.
    """
    messages = _listed(first(request, "messages", "input", "contents"))
    if not messages or len(messages) > MAX_ITEMS:
        return None
    memos = memos or {}
    itemizer = Itemizer(digester)
    found = _FoundItems()
    for tool in _listed(request.get("tools")):
        found.add(_read_tool(tool, itemizer, memos.get(id(tool))))
    _, system = split_attribution(first(request, "system", "instructions"))
    if system:
        found.add(itemizer.items_with_blocks({"role": "system", "content": system}))

    history_start = len(found.items)
    for message in messages:
        memo = memos.get(id(message))
        # Another thread may refill the memo, so this works on a copy.
        remembered = memo and memo.copy()
        # A tool result takes its tool's name from an earlier call, which may be a different one in this request.
        if remembered and itemizer.can_reuse(remembered):
            found.items += remembered
            continue
        body = {"role": "user", "content": message} if isinstance(message, str) else message
        sourced_items = itemizer.items_with_blocks(body)
        # Anthropic's compaction is a block in a message with a role, and it ignores the messages before it.
        # OpenAI's is an item with no role, and it reads them.
        if _field(message, "role") and _has_compaction(sourced_items):
            found.keep_first(history_start)
        elif memo is not None:
            memo[:] = [item for item, _ in sourced_items]
        found.add(sourced_items)

    if not 0 < len(found.items) <= MAX_ITEMS:
        return None
    return Prompt(found.items, _caching(request, found, digester, markers_intact=markers_intact))


def _read_tool(tool: Any, itemizer: Itemizer, memo: list[Item] | None) -> list[_SourcedItem]:
    if memo:
        return [(item, tool) for item in memo]
    items = itemizer.tools([tool])
    if memo is not None:
        memo[:] = items
    return [(item, tool) for item in items]


def _has_compaction(sourced_items: list[_SourcedItem]) -> bool:
    return any(item.kind == "compaction" for item, _ in sourced_items)


def _caching(
    request: dict[str, Any], found: _FoundItems, digester: Digester, *, markers_intact: bool
) -> Caching:
    """Return what the request asks of the cache."""
    breakpoints = _breakpoints(found, request)
    ttl = _field(request.get("prompt_cache_options"), "ttl") or request.get("prompt_cache_retention")
    budget = _field(request.get("thinking"), "budget_tokens")
    is_valid_budget = type(budget) is int and 0 < budget < 2**31
    server_side_history = first(request, "previous_response_id", "conversation", "cachedContent")
    return Caching(
        breakpoints=breakpoints if breakpoints or markers_intact else None,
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


def _breakpoints(found: _FoundItems, request: dict[str, Any]) -> tuple[Breakpoint, ...]:
    """Return the last MAX_BREAKPOINTS breakpoints that the blocks and the request ask for."""
    numbered = list(found.blocks.items())
    # A marker on the request itself applies to its last item.
    numbered.append((len(found.items), request))
    by_position = {}
    for position, block in numbered:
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

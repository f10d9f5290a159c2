"""Places cache breakpoints, so that each call reads all that the one before it wrote."""

from collections.abc import Sequence
from itertools import groupby
from typing import TypeVar

from msgspec import Struct

from lanescope.content.wire import Json
from lanescope.providers.anthropic_messages import as_blocks

T = TypeVar("T")
MAX_BREAKPOINTS_PER_REQUEST = 4  # The most breakpoints that a request may hold.
LOOK_BACK = 20  # How many positions before a breakpoint Anthropic searches for a cached prefix.
# Only blocks of these types can carry a marker.
_ANTHROPIC_MARKABLE = ("text", "image", "document", "tool_use", "tool_result", "search_result", "compaction")
_OPENAI_MARKABLE = ("text", "image_url", "file", "input_text", "input_image", "input_file")
_RESPONSES_RESULTS = ("function_call_output", "custom_tool_call_output")


class ReusePoints(Struct, frozen=True):
    """Indexes of the messages that later calls will repeat up to."""

    latest: int | None  # The very next call repeats all up to this one.
    settled: list[int]  # Clearing rewrites what follows these.
    earlier: list[int]  # The ends of the history and of the demonstrations, the latest first.


def reuse_points(
    *,
    last: int | None,
    before_notes: list[int],
    reads_past_notes: bool,
    settled: list[int],
    earlier: Sequence[int] = (),
) -> ReusePoints:
    """Return the points up to which later calls will repeat this prompt.

    Notes differ with each question, so what follows them is read again only within a tool loop.
    """
    latest = before_notes[0] if before_notes else None
    if reads_past_notes and last is not None:
        latest = last
    return ReusePoints(latest=latest, settled=before_notes + settled, earlier=list(earlier))


def places(ends: ReusePoints, prefix: int, beyond_look_back: int = 0) -> list[int]:
    """Return where `mark_anthropic` would mark a prompt that has no markers of its own, for a replay.

    Places count from 1, and 0 means that there is no such place.
    """
    ranked = _ranked(
        needed=[ends.latest or 0, beyond_look_back],
        own=[],
        settled=ends.settled,
        spare=[prefix, *ends.earlier],
    )
    distinct = dict.fromkeys(place for place in ranked if place)
    return list(distinct)[:MAX_BREAKPOINTS_PER_REQUEST]


def _ranked(*, needed: list[T], own: list[T], settled: list[T], spare: list[T]) -> list[T]:
    """Return the possible breakpoints, the most valuable first.

    The first of the application's `own` marks its stable prefix. Of the rest, a later one covers more.
    """
    first_own = own[:1]
    other_own = own[1:]
    return [*needed, *first_own, *settled, *reversed(other_own), *spare]


def mark_anthropic(request: Json, ends: ReusePoints, ttl: str | None, marked: bool) -> set[int]:
    """Put `cache_control` markers in the request, and return the `id()` of each message that was changed.

    `marked` says that some message may hold a marker already. The application's own markers stay, as long as they
    leave room for those that the cache needs to keep up with the conversation.
    """
    messages = request["messages"]
    touched = set[int]()
    # A marker on the request itself has the provider mark the last block, which uses up one breakpoint.
    automatic = request.get("cache_control")
    if automatic:
        automatic = _with_lifetime(automatic, ttl)
        request["cache_control"] = automatic

    own = _own_markers(request, messages if marked else [])
    latest = None if automatic else ends.latest
    needed = _last_markable_blocks(messages, [latest, _beyond_look_back(messages)], touched)
    settled = _last_markable_blocks(messages, ends.settled, touched)
    spare = []
    if not own and not automatic:
        if end_of_prefix := _end_of_prefix(request):
            spare.append(end_of_prefix)
        spare += _last_markable_blocks(messages, ends.earlier, touched)

    ranked = _ranked(needed=needed, own=own, settled=settled, spare=spare)
    distinct_ids = list(dict.fromkeys(id(block) for block in ranked))
    limit = MAX_BREAKPOINTS_PER_REQUEST - 1 if automatic else MAX_BREAKPOINTS_PER_REQUEST
    chosen_ids = distinct_ids[:limit]

    # Longer lifetimes must come first, so a new marker takes the lifetime of the one after it.
    if automatic:
        marker = automatic
    elif own:
        marker = own[-1]["cache_control"]
    else:
        marker = {"type": "ephemeral"}
    affected = [message for message in messages if marked or id(message) in touched]
    for block in reversed(_blocks(request, affected)):
        existing = block.get("cache_control")
        if existing and marker.get("ttl") != "1h":
            marker = existing
        if id(block) in chosen_ids:
            block["cache_control"] = _with_lifetime(marker, ttl)
        elif existing:
            del block["cache_control"]
    return touched


def _own_markers(request: Json, messages: list[Json]) -> list[Json]:
    """Return the blocks that the application marked. A deferred tool cannot be marked, so it loses its marker."""
    marked_blocks = [block for block in _blocks(request, messages) if block.get("cache_control")]
    own = []
    for block in marked_blocks:
        if block.get("defer_loading"):
            del block["cache_control"]
        else:
            own.append(block)
    return own


def _last_markable_blocks(
    messages: list[Json], indexes: Sequence[int | None], touched: set[int]
) -> list[Json]:
    """Return the block that would carry the marker for each of these messages.

    Its message's content is turned into a list of blocks, and the message's `id()` is added to `touched`.
    """
    found = []
    for index in indexes:
        if index is None:
            continue
        # A message of only thinking cannot carry a marker, so the two before it are tried as well.
        nearby = messages[max(0, index - 2) : index + 1]
        for message in reversed(nearby):
            blocks = as_blocks(message["content"])
            block = _last_markable(blocks)
            if block:
                message["content"] = blocks
                touched.add(id(message))
                found.append(block)
                break
    return found


def mark_openai(messages: list[Json], indexes: list[int], responses: bool) -> set[int]:
    """Put a breakpoint at or before each index, and return the `id()` of each message that was changed.

    These models cache at the prompt's end by themselves, which leaves three breakpoints.
    """
    text_type = "input_text" if responses else "text"
    touched = set[int]()
    for index in indexes:
        for message in reversed(messages[: index + 1]):
            is_result = message.get("type") in _RESPONSES_RESULTS
            key = "output" if is_result else "content"
            content = message.get(key)
            if not content:
                continue
            # In the Responses API, the model's own output cannot carry a breakpoint.
            if responses and not is_result and message.get("role") in (None, "assistant"):
                continue
            if isinstance(content, str):
                content = [{"type": text_type, "text": content}]
            if content[-1].get("type") in _OPENAI_MARKABLE and len(touched) < MAX_BREAKPOINTS_PER_REQUEST - 1:
                marked_block = {**content[-1], "prompt_cache_breakpoint": {"mode": "explicit"}}
                message[key] = [*content[:-1], marked_block]
                touched.add(id(message))
                break
    return touched


def _with_lifetime(marker: Json, ttl: str | None) -> Json:
    """Return a copy of the marker, in which the policy's lifetime replaces the application's."""
    # Five minutes is the default, so it is written only to replace another lifetime.
    if ttl == "1h" or (ttl == "5m" and "ttl" in marker):
        return marker | {"ttl": ttl}
    return dict(marker)


def _blocks(request: Json, messages: list[Json]) -> list[Json]:
    """Return the tools, the system blocks and these messages' blocks, in the order that they are cached."""
    contents = [request.get("tools"), request.get("system")]
    contents += [message["content"] for message in messages]
    found = []
    for content in contents:
        if not isinstance(content, list):
            continue
        for block in content:
            if block.get("type") == "tool_result" and isinstance(block.get("content"), list):
                found += block["content"]
            found.append(block)
    return found


def _end_of_prefix(request: Json) -> Json | None:
    """Return the block that ends the stable prefix: the last of the system prompt, or else the last loaded tool."""
    if request.get("system"):
        request["system"] = as_blocks(request["system"])
        return _last_markable(request["system"])
    tools: list[Json] = request.get("tools", [])
    for tool in reversed(tools):
        if not tool.get("defer_loading"):
            return tool
    return None


def _last_markable(blocks: list[Json]) -> Json | None:
    for block in reversed(blocks):
        if "cache_control" in block:
            return block
        if block.get("type") in _ANTHROPIC_MARKABLE and block.get("text") != "":
            return block
    return None


def _beyond_look_back(messages: list[Json]) -> int | None:
    """Return the index of the previous call's last message, if the latest step is too long to look back past."""
    last_answer = 0
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "assistant":
            last_answer = index
            break

    block_types = []
    for message in messages[last_answer:]:
        block_types += [block["type"] for block in as_blocks(message["content"])]
    positions = 0
    for block_type, run in groupby(block_types):
        # A run of tool calls, or of tool results, counts as one position.
        positions += 1 if block_type in ("tool_use", "tool_result") else len(list(run))

    if last_answer > 0 and positions >= LOOK_BACK:
        return last_answer - 1
    return None

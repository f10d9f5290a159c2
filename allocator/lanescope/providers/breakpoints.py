"""Places cache breakpoints, so that each call reads all that the one before it wrote."""

from collections.abc import Sequence
from itertools import groupby
from typing import TypeVar

from msgspec import Struct

from lanescope.content.wire import Json
from lanescope.providers.anthropic_messages import as_blocks

T = TypeVar("T")
MOST = 4
LOOK_BACK = 20
_ANTHROPIC_TAKES = ("text", "image", "document", "tool_use", "tool_result", "search_result", "compaction")
_OPENAI_TAKES = ("text", "image_url", "file", "input_text", "input_image", "input_file")


class ReusePoints(Struct, frozen=True):
    """Indexes of the messages that later calls will repeat up to."""

    latest: int | None  # What the very next call will.
    settled: list[int]  # Clearing rewrites what follows these.
    earlier: list[int]  # The history and the demonstrations, the latest first.


def ends_of(
    *,
    last: int | None,
    before_notes: list[int],
    reads_past_notes: bool,
    settled: list[int],
    earlier: Sequence[int] = (),
) -> ReusePoints:
    """Notes differ with each question, so what follows them is only read again within a tool loop."""
    latest = before_notes[0] if before_notes else None
    if reads_past_notes and last is not None:
        latest = last
    return ReusePoints(latest, before_notes + settled, list(earlier))


def places(ends: ReusePoints, prefix: int, beyond_look_back: int = 0) -> list[int]:
    """Where `mark_anthropic` marks a prompt that has no markers of its own. Places count from 1, and 0 is none."""
    ranked = _ranked([ends.latest or 0, beyond_look_back], [], ends.settled, [prefix, *ends.earlier])
    return list(dict.fromkeys(filter(None, ranked)))[:MOST]


def _ranked(needed: list[T], own: list[T], settled: list[T], spare: list[T]) -> list[T]:
    """Of the application's `own`, the first marks its stable prefix, and later ones cover more than earlier ones."""
    return [*needed, *own[:1], *settled, *own[:0:-1], *spare]


def mark_anthropic(request: Json, ends: ReusePoints, ttl: str | None, marked: bool) -> set[int]:
    """Returns the `id()` of each message that it touched. `marked` says that some message may hold a marker already.

    The application's own markers stay, as far as they leave room for those without which the cache would fall behind.
    """
    messages = request["messages"]
    touched = set[int]()
    if automatic := request.get("cache_control"):
        automatic = request["cache_control"] = _lasting(automatic, ttl)

    def last_blocks(*indexes: int | None) -> list[Json]:
        found = []
        for index in indexes:
            # A message of only thinking takes no marker, so the one before it does.
            for message in messages[max(0, index - 2) : index + 1][::-1] if index is not None else ():
                if block := _markable(blocks := as_blocks(message["content"])):
                    message["content"] = blocks
                    touched.add(id(message))
                    found.append(block)
                    break
        return found

    own = [block for block in _blocks(request, messages if marked else []) if block.get("cache_control")]
    own = [block for block in own if not block.get("defer_loading") or not block.pop("cache_control")]
    needed = last_blocks(None if automatic else ends.latest, _beyond_look_back(messages))
    settled = last_blocks(*ends.settled)
    spare = []
    if not own and not automatic:
        spare = [*filter(None, [_end_of_prefix(request)]), *last_blocks(*ends.earlier)]
    ranked = _ranked(needed, own, settled, spare)
    chosen = list({id(block): block for block in ranked})[: MOST - bool(automatic)]
    # Longer lifetimes must come first, so a new marker takes the lifetime of the one after it.
    marker = automatic or (own[-1]["cache_control"] if own else {"type": "ephemeral"})
    for block in reversed(_blocks(request, [m for m in messages if marked or id(m) in touched])):
        marker = marker if marker.get("ttl") == "1h" else block.get("cache_control") or marker
        if id(block) in chosen:
            block["cache_control"] = _lasting(marker, ttl)
        elif block.get("cache_control"):
            del block["cache_control"]
    return touched


def mark_openai(messages: list[Json], indexes: list[int], responses: bool) -> set[int]:
    """These models cache at the prompt's end by themselves, which leaves three breakpoints."""
    touched = set[int]()
    for index in indexes:
        for message in reversed(messages[: index + 1]):
            key = (
                "output"
                if message.get("type") in ("function_call_output", "custom_tool_call_output")
                else "content"
            )
            content = message.get(key)
            # In the Responses API, only input takes a breakpoint.
            if not content or (responses and key == "content" and message.get("role") in (None, "assistant")):
                continue
            if isinstance(content, str):
                content = [{"type": "input_text" if responses else "text", "text": content}]
            if content[-1].get("type") in _OPENAI_TAKES and len(touched) < MOST - 1:
                message[key] = [
                    *content[:-1],
                    {**content[-1], "prompt_cache_breakpoint": {"mode": "explicit"}},
                ]
                touched.add(id(message))
                break
    return touched


def _lasting(marker: Json, ttl: str | None) -> Json:
    """The policy's lifetime comes before the application's."""
    return marker | {"ttl": ttl} if ttl == "1h" or (ttl == "5m" and "ttl" in marker) else dict(marker)


def _blocks(request: Json, messages: list[Json]) -> list[Json]:
    contents = [request.get("tools"), request.get("system"), *(message["content"] for message in messages)]
    found = []
    for block in (block for content in contents if isinstance(content, list) for block in content):
        nested = block.get("content") if block.get("type") == "tool_result" else None
        found += [*(nested if isinstance(nested, list) else ()), block]
    return found


def _end_of_prefix(request: Json) -> Json | None:
    if request.get("system"):
        request["system"] = as_blocks(request["system"])
        return _markable(request["system"])
    return next((tool for tool in reversed(request.get("tools", ())) if not tool.get("defer_loading")), None)


def _markable(blocks: list[Json]) -> Json | None:
    for block in reversed(blocks):
        if "cache_control" in block or (block.get("type") in _ANTHROPIC_TAKES and block.get("text") != ""):
            return block
    return None


def _beyond_look_back(messages: list[Json]) -> int | None:
    """The message that the previous call ended with, if the last step added too many blocks to see past."""
    answer = next(
        (index for index in reversed(range(len(messages))) if messages[index]["role"] == "assistant"), 0
    )
    kinds = [block["type"] for message in messages[answer:] for block in as_blocks(message["content"])]
    places = sum(1 if kind in ("tool_use", "tool_result") else len(list(run)) for kind, run in groupby(kinds))
    return answer - 1 if answer and places >= LOOK_BACK else None

"""Places Anthropic's cache breakpoints, so that each call reads all that the one before it wrote."""

from itertools import groupby

from lanescope.content.wire import Json
from lanescope.providers.anthropic_messages import as_blocks

MOST = 4
LOOK_BACK = 20
_NO_MARKER = ("thinking", "redacted_thinking")


def mark_cache(request: Json, ends: list[Json]) -> None:
    """`ends` are the messages that later calls will repeat up to, in order.

    The application's own markers stay, as far as they leave room for those without which the cache would fall behind.
    """
    messages = request["messages"]
    own = [block for block in _blocks(request) if "cache_control" in block]
    automatic = request.get("cache_control")
    wanted = [*([] if automatic else ends[-1:]), *_beyond_look_back(messages)]
    needed = [block for message in wanted if (block := _last_block(message))]
    others = [_last_block(message) for message in ends[-2:-1]] + [_end_of_prefix(request)]
    others += [_last_block(message) for message in ends[:-2]]
    # Of the application's, the first marks its stable prefix, and later ones cover more than earlier ones.
    ranked = [*needed, *own[:1], *own[:0:-1], *([] if own or automatic else filter(None, others))]
    chosen = list({id(block): block for block in ranked})[: MOST - bool(automatic)]
    # Longer lifetimes must come first, so a new marker takes the lifetime of the one after it.
    marker = automatic or (own[-1]["cache_control"] if own else {"type": "ephemeral"})
    for block in reversed(_blocks(request)):
        marker = block.get("cache_control") or marker
        if id(block) in chosen:
            block["cache_control"] = dict(marker)
        else:
            block.pop("cache_control", None)


def _blocks(request: Json) -> list[Json]:
    contents = [
        request.get("tools"),
        request.get("system"),
        *(message["content"] for message in request["messages"]),
    ]
    return [block for content in contents if isinstance(content, list) for block in content]


def _end_of_prefix(request: Json) -> Json | None:
    if request.get("system"):
        request["system"] = as_blocks(request["system"])
        return _markable(request["system"])
    return _markable([tool for tool in request.get("tools", ()) if not tool.get("defer_loading")])


def _last_block(message: Json) -> Json | None:
    if not message["content"]:
        return None
    message["content"] = as_blocks(message["content"])
    return _markable(message["content"])


def _markable(blocks: list[Json]) -> Json | None:
    return next(
        (b for b in reversed(blocks) if b.get("type") not in _NO_MARKER and b.get("text") != ""), None
    )


def _beyond_look_back(messages: list[Json]) -> list[Json]:
    """The message that the previous call ended with, if the last step added too many blocks to see past."""
    answer = next(
        (index for index in reversed(range(len(messages))) if messages[index]["role"] == "assistant"), 0
    )
    kinds = [block["type"] for message in messages[answer:] for block in as_blocks(message["content"])]
    places = sum(1 if kind in ("tool_use", "tool_result") else len(list(run)) for kind, run in groupby(kinds))
    return [messages[answer - 1]] if answer and places >= LOOK_BACK else []

"""Counts content once. What is kept, by digest, is its receipt and its shape, never the content."""

import hashlib
import re
from collections import OrderedDict
from collections.abc import Hashable
from typing import Literal

import msgspec
from msgspec import Struct

from lanescope.content.shorten import Edit, Summary
from lanescope.content.wire import to_bytes
from lanescope.counters.base import Counter
from lanescope.errors import InvalidInput
from lanescope.host import forks
from lanescope.prompts.blocks import unmarked
from lanescope.prompts.itemizer import Itemizer
from lanescope.prompts.items import Item
from lanescope.prompts.messages import INSTRUCTION_ITEMS, read_message, read_tool
from lanescope.prompts.parts import Api, Message, Part
from lanescope.selection.candidate import TokenCount
from lanescope.vocabulary import Modality

Kind = Literal["message", "tool", "text"]
CACHE_ENTRIES = 50_000
UNMEASURED = (
    "/unmeasured-media"  # Ends the counter's release, on a receipt that holds the most that media could take.
)
_LONGEST_NOTE = 500  # Characters.
# It must be the whole result, on one line, since a short file can hold the same words.
_says_unchanged = re.compile(
    r".{0,200}(unchanged|(not|n't|nothing has) (been )?(changed|modified)|no changes?) since .{0,30}(read|view).*",
    re.IGNORECASE,
).fullmatch


class CountedContent(Struct, frozen=True, eq=False):
    receipt: TokenCount
    role: str = ""
    apis: frozenset[Api] = frozenset()  # Those that take it as it is.
    name: str = ""  # A tool's.
    deferred: bool = False
    calls: tuple[tuple[str, str], ...] = ()  # Ids and tool names.
    arguments: tuple[int, ...] = ()  # A hash for each of those calls.
    results: tuple[str, ...] = ()
    unchanged_notes: tuple[str, ...] = ()  # The results that only say that something has not changed.
    sizes: dict[str, int] = {}  # About the tokens of each of those, by id.
    longest: int = 0  # The characters in its results' longest text.
    pairs: tuple[str, ...] = ()  # The ids in parts that only the provider understands.
    speaks: bool = False  # It has text or media of its own, besides tool results.
    marked: bool = False  # It may hold a cache marker of the application's.
    signed_tokens: int = 0  # About those of its signed thinking.
    compacts: bool = False
    restarts: bool = False
    modality: Modality = "text"
    media_tokens: int = 0
    identity: int = 0  # A hash of what it says, which a cache marker does not change.
    measured: bool = True  # No part of it has a size that only the provider knows.
    declares_tools: bool = False
    # Filled in as they are needed.
    edited: "dict[Hashable, CountedContent]" = {}
    items: list[Item] = []


class Receipts:
    def __init__(self, counter: Counter) -> None:
        self.counter = counter
        self._cache: OrderedDict[Hashable, CountedContent] = OrderedDict()
        self._lock = forks.Lock()

    def count(
        self,
        kind: Kind,
        data: bytes,
        name: str,
        media_tokens: int | None = None,
        itemizer: Itemizer | None = None,
    ) -> CountedContent:
        """`data` is JSON. `media_tokens` is the caller's own count of all the media in it.

        With an `itemizer`, a new message gives its items too, so that it need not be read again.
        """
        key = (hash(data), len(data), kind, media_tokens)  # Keyed, of 64 bits, and far quicker than SHA-256.
        try:  # Each of the two steps is atomic, and the lock would take longer than both.
            self._cache.move_to_end(key)
            return self._cache[key]
        except KeyError:
            pass
        counted = self._count(kind, data, name, media_tokens, itemizer)
        with self._lock:
            self._cache[key] = counted
            if len(self._cache) > CACHE_ENTRIES:
                self._cache.popitem(last=False)
        return counted

    def edited(self, data: bytes, whole: CountedContent, edit: Edit) -> CountedContent:
        key = (
            hashlib.sha256(edit.text.encode(errors="replace")).digest() if isinstance(edit, Summary) else edit
        )
        if (found := whole.edited.get(key)) is None:
            if len(whole.edited) > 64:
                whole.edited.clear()
            changed = to_bytes(edit(msgspec.json.decode(data)), "a summary")
            found = whole.edited[key] = self.count(
                "message", changed, "a message", whole.media_tokens or None
            )
        return found

    def _count(
        self, kind: Kind, data: bytes, name: str, media_tokens: int | None, itemizer: Itemizer | None
    ) -> CountedContent:
        counter = self.counter
        body = msgspec.json.decode(data)
        sha256 = hashlib.sha256(data).hexdigest()

        def receipt(tokens: int, measured: bool = True) -> TokenCount:
            if measured:
                return TokenCount(tokens, counter.method, counter.release, sha256)
            return TokenCount(tokens, "conservative_estimate", counter.release + UNMEASURED, sha256)

        if kind == "text":
            return CountedContent(receipt(counter.count_text(body)))
        if kind == "tool":
            tool = read_tool(body, name)
            tokens = 0 if tool.deferred else counter.count_tool(tool, body)
            apis = frozenset(filter(None, [tool.api]))
            is_built_in = tool.api is None and body.get("type") not in ("custom", "namespace")
            return CountedContent(
                receipt(tokens), apis=apis, name=tool.name, deferred=tool.deferred, measured=not is_built_in
            )

        message = read_message(body, name)
        media = [part for part in message.flat() if part.kind == "media"]
        measured = True
        if media_tokens is None or not media:
            sized = [counter.size_media(part, name) for part in media]
            media_tokens = sum(size for size, _ in sized)
            measured = all(own for _, own in sized)
        elif type(media_tokens) is not int or media_tokens < 1:
            raise InvalidInput(
                "uncounted_media", f"the media_tokens for {name} must be a whole number above 0."
            )
        tokens = counter.count_message(message)
        results = [part for part in message.parts if part.kind == "result"]
        return CountedContent(
            receipt(tokens + media_tokens, measured),
            message.role,
            message.apis,
            calls=tuple((part.call_id, part.name) for part in message.parts if part.kind == "call"),
            arguments=tuple(_arguments_hash(part.text) for part in message.parts if part.kind == "call"),
            results=tuple(part.call_id for part in results),
            unchanged_notes=tuple(part.call_id for part in results if _is_unchanged_note(part)),
            sizes=_sizes(message, tokens, media_tokens // max(1, len(media))),
            longest=max((len(inner.text) for part in results for inner in part.parts), default=0),
            pairs=tuple(part.call_id for part in message.parts if part.kind == "server" and part.call_id),
            speaks=any(part.kind in ("text", "media") for part in message.parts),
            marked=b'"cache_control":' in data or b'"prompt_cache_breakpoint":' in data,
            signed_tokens=_thinking_share(message, tokens),
            compacts=message.compacts,
            restarts=message.restarts,
            modality=media[0].modality if media else "text",
            media_tokens=media_tokens,
            identity=hash((message.role, *map(_identity, message.flat()))),
            measured=measured and not any(map(_is_hidden, message.flat())),
            declares_tools=message.declares_tools,
            items=itemizer.items(message) if itemizer and not message.compacts else [],
        )


def _identity(part: Part) -> int:
    content = to_bytes(unmarked(part.source), "a part") if part.kind == "media" else part.text
    return hash((part.kind, part.call_id, content))


def _arguments_hash(text: str) -> int:
    """The same whatever the order of the keys."""
    try:
        return hash(msgspec.json.encode(msgspec.json.decode(text), order="sorted"))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return hash(text)


def _is_hidden(part: Part) -> bool:
    """The provider puts something else in its place."""
    return bool(part.encrypted) or (part.kind == "server" and part.name not in INSTRUCTION_ITEMS)


def _is_unchanged_note(result: Part) -> bool:
    if len(result.parts) != 1 or len(result.parts[0].text) > _LONGEST_NOTE:
        return False
    return bool(_says_unchanged(result.parts[0].text.strip()))


def _thinking_share(message: Message, tokens: int) -> int:
    thinking = sum(
        max(len(part.text), len(part.signature) // 2) + 1 for part in message.parts if part.signature
    )
    rest = sum(len(part.text) + 100 * (part.kind == "call") for part in message.flat() if not part.signature)
    return thinking and max(1, tokens * thinking // (thinking + rest))


def _sizes(message: Message, text_tokens: int, tokens_a_medium: int) -> dict[str, int]:
    """Shared out by length, since counting each part again could cost a request to the provider."""
    a_character = text_tokens / max(1, sum(len(part.text) for part in message.flat()))

    def size(part: Part) -> float:
        own = tokens_a_medium if part.kind == "media" else a_character * len(part.text)
        return own + sum(map(size, part.parts))

    return {part.call_id: round(size(part)) for part in message.parts if part.kind in ("call", "result")}

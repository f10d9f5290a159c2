"""Counts each piece of content once. The cache holds its token count and its structure, never its text."""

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
# This is appended to the counter's release when a receipt holds an upper bound for media, and not its size.
UNMEASURED = "/unmeasured-media"
_MAX_EDITS_PER_MESSAGE = 64
_CALL_FRAMING_CHARACTERS = 100
_MAX_NOTE_CHARACTERS = 500
# An "unchanged" note must be the whole result, on one line, since a short file can hold the same words.
_says_unchanged = re.compile(
    r".{0,200}(unchanged|(not|n't|nothing has) (been )?(changed|modified)|no changes?) since .{0,30}(read|view).*",
    re.IGNORECASE,
).fullmatch


class CountedContent(Struct, frozen=True, eq=False):
    """The token count of one message, tool or text, and the facts about it that fitting needs."""

    receipt: TokenCount
    role: str = ""
    apis: frozenset[Api] = frozenset()  # The APIs that accept it without translation.
    name: str = ""  # The name of a tool.
    deferred: bool = False  # It is a tool that enters the prompt only when a search finds it.
    calls: tuple[tuple[str, str], ...] = ()  # The id and tool name of each call that it makes.
    argument_hashes: tuple[int, ...] = ()  # One for each of `calls`.
    results: tuple[str, ...] = ()  # The ids of the calls that it answers.
    unchanged_notes: tuple[str, ...] = ()  # Those of `results` that only say that nothing has changed.
    tokens_by_call_id: dict[str, int] = {}  # An estimate for each call and result.
    longest_result: int = 0  # The characters in the longest text of its results.
    server_call_ids: tuple[str, ...] = ()  # The ids in parts that only the provider understands.
    speaks: bool = False  # It has text or media of its own, besides tool results.
    marked: bool = False  # It may hold a cache marker that the application set.
    signed_tokens: int = 0  # An estimate of the tokens in its signed thinking.
    compacts: bool = False  # It holds a compaction.
    restarts: bool = False  # The provider ignores the history before it.
    modality: Modality = "text"
    media_tokens: int = 0
    identity: int = 0  # A hash of what it says, which a cache marker does not change.
    measured: bool = True  # No part of it has a size that only the provider knows.
    declares_tools: bool = False
    # These two are caches, which are filled in when they are first needed.
    edited: "dict[Hashable, CountedContent]" = {}
    items: list[Item] = []


class Receipts:
    """A counter with a cache of its most recently used counts. It is safe across threads."""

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
        """Return the count of the JSON in `data`. Error messages call it `name`.

        `media_tokens` is the caller's own count of all its media. With an `itemizer`, a new message is also split
        into items, so that it need not be parsed again.
        """
        # Python's hash of bytes is keyed and has 64 bits, and it is far quicker than SHA-256.
        key = (hash(data), len(data), kind, media_tokens)
        # Each of the two steps is atomic, and taking the lock would cost more than both.
        try:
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
        """Return the count of the message in `data` after `edit`. `whole` is its count before."""
        key: Hashable = edit
        if isinstance(edit, Summary):
            # The key is a digest, so that the cache never holds the summary's text.
            key = hashlib.sha256(edit.text.encode(errors="replace")).digest()
        counted = whole.edited.get(key)
        if counted is None:
            if len(whole.edited) > _MAX_EDITS_PER_MESSAGE:
                whole.edited.clear()
            changed = to_bytes(edit(msgspec.json.decode(data)), "a summary")
            counted = self.count("message", changed, "a message", media_tokens=whole.media_tokens or None)
            whole.edited[key] = counted
        return counted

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
            apis = frozenset([tool.api] if tool.api else [])
            is_built_in = tool.api is None and body.get("type") not in ("custom", "namespace")
            return CountedContent(
                receipt(tokens), apis=apis, name=tool.name, deferred=tool.deferred, measured=not is_built_in
            )

        message = read_message(body, name)
        media = [part for part in message.flat() if part.kind == "media"]
        measured = True
        if media_tokens is None or not media:
            media_sizes = [counter.size_media(part, name) for part in media]
            media_tokens = sum(size for size, _ in media_sizes)
            measured = all(is_measured for _, is_measured in media_sizes)
        elif type(media_tokens) is not int or media_tokens < 1:
            raise InvalidInput(
                "uncounted_media", f"the media_tokens for {name} must be a whole number above 0."
            )
        tokens = counter.count_message(message)
        results = [part for part in message.parts if part.kind == "result"]
        calls = [part for part in message.parts if part.kind == "call"]
        tokens_per_media_part = media_tokens // max(1, len(media))
        return CountedContent(
            receipt=receipt(tokens + media_tokens, measured),
            role=message.role,
            apis=message.apis,
            calls=tuple((call.call_id, call.name) for call in calls),
            argument_hashes=tuple(_arguments_hash(call.text) for call in calls),
            results=tuple(part.call_id for part in results),
            unchanged_notes=tuple(part.call_id for part in results if _is_unchanged_note(part)),
            tokens_by_call_id=_tokens_by_call_id(message, tokens, tokens_per_media_part),
            longest_result=max((len(inner.text) for part in results for inner in part.parts), default=0),
            server_call_ids=tuple(
                part.call_id for part in message.parts if part.kind == "server" and part.call_id
            ),
            speaks=any(part.kind in ("text", "media") for part in message.parts),
            marked=b'"cache_control":' in data or b'"prompt_cache_breakpoint":' in data,
            signed_tokens=_thinking_share(message, tokens),
            compacts=message.compacts,
            restarts=message.restarts,
            modality=media[0].modality if media else "text",
            media_tokens=media_tokens,
            identity=message_identity(message),
            measured=measured and not any(map(_is_hidden, message.flat())),
            declares_tools=message.declares_tools,
            items=itemizer.items(message) if itemizer and not message.compacts else [],
        )


def message_identity(message: Message) -> int:
    """Return a hash of what a message says, which a cache marker does not change."""
    return hash((message.role, *map(_identity, message.flat())))


def _identity(part: Part) -> int:
    content = to_bytes(unmarked(part.source), "a part") if part.kind == "media" else part.text
    return hash((part.kind, part.call_id, content))


def _arguments_hash(text: str) -> int:
    """Return a hash of a call's arguments that does not depend on the order of their keys."""
    try:
        return hash(msgspec.json.encode(msgspec.json.decode(text), order="sorted"))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return hash(text)


def _is_hidden(part: Part) -> bool:
    """Return whether the provider replaces this part with content that we cannot see."""
    return bool(part.encrypted) or (part.kind == "server" and part.name not in INSTRUCTION_ITEMS)


def _is_unchanged_note(result: Part) -> bool:
    if len(result.parts) != 1 or len(result.parts[0].text) > _MAX_NOTE_CHARACTERS:
        return False
    return bool(_says_unchanged(result.parts[0].text.strip()))


def _thinking_share(message: Message, tokens: int) -> int:
    """Estimate how many of a message's `tokens` are signed thinking, from the lengths of its parts."""
    thinking_length = 0
    for part in message.parts:
        if part.signature:
            # The signature holds the hidden reasoning, so it shows the length when the text is only a summary.
            thinking_length += max(len(part.text), len(part.signature) // 2) + 1
    if not thinking_length:
        return 0
    other_length = 0
    for part in message.flat():
        if not part.signature:
            other_length += len(part.text)
            if part.kind == "call":
                other_length += _CALL_FRAMING_CHARACTERS
    return max(1, tokens * thinking_length // (thinking_length + other_length))


def _tokens_by_call_id(message: Message, text_tokens: int, tokens_per_media_part: int) -> dict[str, int]:
    """Estimate the tokens of each call and result from its share of the message's length.

    Counting each part separately could cost a request to the provider.
    """
    tokens_per_character = text_tokens / max(1, sum(len(part.text) for part in message.flat()))

    def size(part: Part) -> float:
        own = tokens_per_media_part if part.kind == "media" else tokens_per_character * len(part.text)
        return own + sum(map(size, part.parts))

    return {part.call_id: round(size(part)) for part in message.parts if part.kind in ("call", "result")}

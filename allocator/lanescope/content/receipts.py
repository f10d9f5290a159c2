"""Counts content once. What is kept, by digest, is its receipt and its shape, never the content."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Literal

import msgspec
from msgspec import Struct

from lanescope.content import shorten
from lanescope.content.messages import Message, read_message, read_tool
from lanescope.content.wire import Json, to_bytes
from lanescope.counters.base import Counter
from lanescope.errors import InvalidInput
from lanescope.selection.candidate import Form, TokenCount
from lanescope.selection.digests import digest
from lanescope.vocabulary import Modality

Kind = Literal["message", "tool", "text"]
CACHE_ENTRIES = 50_000


class Counted(Struct, frozen=True, eq=False):
    receipt: TokenCount
    role: str = ""
    name: str = ""  # A tool's.
    calls: tuple[tuple[str, str], ...] = ()  # Ids and tool names.
    results: tuple[str, ...] = ()
    speaks: bool = False  # It has text or media of its own, besides tool results.
    modality: Modality = "text"
    media_tokens: int = 0
    fallbacks: tuple[Form, ...] = ()
    cuts: tuple[int, ...] = ()  # The head-and-tail size of each fallback.


class Receipts:
    def __init__(self, counter: Counter) -> None:
        self.counter = counter
        self._cache: OrderedDict[Hashable, Counted] = OrderedDict()
        self._lock = threading.Lock()

    def count(self, kind: Kind, value: Any, name: str, media_tokens: int | None = None) -> Counted:
        data = to_bytes(value, name)
        sha256 = hashlib.sha256(data).hexdigest()
        key = (sha256, kind, media_tokens)
        with self._lock:
            if found := self._cache.get(key):
                self._cache.move_to_end(key)
                return found
        counted = self._count(kind, msgspec.json.decode(data), sha256, name, media_tokens)
        with self._lock:
            self._cache[key] = counted
            if len(self._cache) > CACHE_ENTRIES:
                self._cache.popitem(last=False)
        return counted

    def summary(self, value: Any, whole: Counted, text: str, name: str) -> Form:
        if whole.calls:
            raise InvalidInput(
                "invalid_message", f"{name} calls a tool and cannot be summarised. Summarise its result."
            )
        body = shorten.summarised(msgspec.json.decode(to_bytes(value, name)), text)
        receipt = self.count("message", body, name).receipt
        provenance = digest(["summary", whole.receipt.counted_content_sha256])
        return Form(receipt.counted_content_sha256, provenance, receipt)

    def _count(self, kind: Kind, body: Any, sha256: str, name: str, media_tokens: int | None) -> Counted:
        counter = self.counter
        if kind == "text":
            return Counted(self._receipt(counter.count_text(body), sha256))
        if kind == "tool":
            tool = read_tool(body, name)
            return Counted(self._receipt(counter.count_tool(tool, body), sha256), name=tool.name)

        message = read_message(body, name)
        media = [part for part in message.flat() if part.kind == "media"]
        if media_tokens is None or not media:
            media_tokens = sum(counter.count_media(part, name) for part in media)
        elif type(media_tokens) is not int or media_tokens < 1:
            raise InvalidInput(
                "uncounted_media", f"the media_tokens for {name} must be a whole number above 0."
            )
        extra = media_tokens

        def size(form: Message) -> int:
            return counter.count_message(form) + extra

        results = tuple(part.call_id for part in message.parts if part.kind == "result")
        cuts = self._cuts(body, sha256, name, size) if results else {}
        return Counted(
            self._receipt(size(message), sha256),
            message.role,
            calls=tuple((part.call_id, part.name) for part in message.parts if part.kind == "call"),
            results=results,
            speaks=any(part.kind in ("text", "media") for part in message.parts),
            modality=media[0].modality if media else "text",
            media_tokens=extra,
            fallbacks=tuple(cuts.values()),
            cuts=tuple(cuts),
        )

    def _cuts(self, body: Json, sha256: str, name: str, size: Callable[[Message], int]) -> dict[int, Form]:
        forms = {}
        for characters in shorten.HEAD_TAIL_CHARACTERS:
            if (cut := shorten.head_and_tail(body, characters)) != body:
                content = digest(cut)
                receipt = self._receipt(size(read_message(cut, name)), content)
                forms[characters] = Form(content, digest(["head_and_tail", characters, sha256]), receipt)
        return forms

    def _receipt(self, tokens: int, sha256: str) -> TokenCount:
        return TokenCount(tokens, self.counter.method, self.counter.release, sha256)

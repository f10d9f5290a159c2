"""The `lanescope.items` attribute: a prompt as columns in MessagePack, compressed, in Base64."""

import base64
import struct
import zlib
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from lanescope.prompts.itemizer import safe_name
from lanescope.prompts.items import KINDS, MAX_ITEMS, Caching, Item, Prompt
from lanescope.prompts.requests import MAX_BREAKPOINTS

MAX_BYTES = 300 * MAX_ITEMS
_Size = Annotated[int, Meta(ge=0, lt=2**31)]
_Target = Annotated[int, Meta(ge=-(2**31), lt=2**31)]
_INDEX = {kind: index for index, kind in enumerate(KINDS)}


class _Packed(Struct, array_like=True):
    version: Literal[1]
    kinds: Annotated[bytes, Meta(min_length=1, max_length=MAX_ITEMS)]
    digests: bytes
    tokens: list[_Size]
    labels: list[_Size]  # Indexes into the next list, which a call and its result share.
    tools: list[tuple[str | None, str | None, _Target | None]]
    caching: Caching


_decode = msgspec.msgpack.Decoder(_Packed).decode


def pack(prompt: Prompt) -> str:
    items = prompt.items
    tools: dict[tuple[str | None, str | None, int | None], int] = {}
    labels = [tools.setdefault((item.tool, item.tool_call_id, item.target), len(tools)) for item in items]
    packed = _Packed(
        1,
        bytes([_INDEX[item.kind] for item in items]),
        struct.pack(f">{len(items)}q", *[item.digest for item in items]),
        [item.tokens for item in items],
        labels,
        list(tools),
        prompt.caching,
    )
    return base64.b64encode(zlib.compress(msgspec.msgpack.encode(packed), 1)).decode()


def unpack(text: str) -> Prompt | None:
    """None if an attribute limit cut it, or it is not ours."""
    try:
        packed = _decode(zlib.decompressobj().decompress(base64.b64decode(text), MAX_BYTES))
        digests = struct.unpack(f">{len(packed.kinds)}q", packed.digests)
        tools = [(safe_name(tool), safe_name(call_id), target) for tool, call_id, target in packed.tools]
        columns = zip(packed.kinds, digests, packed.tokens, packed.labels, strict=True)
        items = [
            Item(KINDS[kind] if kind < len(KINDS) else "other", digest, tokens, *tools[label])
            for kind, digest, tokens, label in columns
        ]
    except (ValueError, IndexError, zlib.error, struct.error):
        return None
    marks = packed.caching.breakpoints or ()
    if len(marks) > MAX_BREAKPOINTS or not all(0 < mark.items <= len(items) for mark in marks):
        return None
    return Prompt(items, packed.caching)

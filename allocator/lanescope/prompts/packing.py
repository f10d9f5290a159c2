"""Packs a prompt into the `lanescope.items` attribute: columns in MessagePack, compressed, in Base64."""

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
_KIND_INDEX = {kind: index for index, kind in enumerate(KINDS)}


class _Packed(Struct, array_like=True):
    """A prompt as columns, with one entry for each item in all but `tools`."""

    version: Literal[1]
    kinds: Annotated[bytes, Meta(min_length=1, max_length=MAX_ITEMS)]
    digests: bytes
    tokens: list[_Size]
    labels: list[_Size]  # Indexes into `tools`. A call and its result share an entry.
    tools: list[tuple[str | None, str | None, _Target | None]]  # The tool, the call's id and the target.
    caching: Caching


_decode = msgspec.msgpack.Decoder(_Packed).decode


def pack(prompt: Prompt) -> str:
    """Return the value of the attribute."""
    items = prompt.items
    # Each distinct entry is numbered when it is first met. This runs on every item of every call, so it stays tight.
    tools: dict[tuple[str | None, str | None, int | None], int] = {}
    labels = [tools.setdefault((item.tool, item.tool_call_id, item.target), len(tools)) for item in items]
    digests = [item.digest for item in items]
    packed = _Packed(
        version=1,
        kinds=bytes([_KIND_INDEX[item.kind] for item in items]),
        digests=struct.pack(f">{len(items)}q", *digests),
        tokens=[item.tokens for item in items],
        labels=labels,
        tools=list(tools),
        caching=prompt.caching,
    )
    compressed = zlib.compress(msgspec.msgpack.encode(packed), level=1)
    return base64.b64encode(compressed).decode()


def unpack(text: str) -> Prompt | None:
    """Return the prompt in an attribute, or None if a length limit truncated it or it is not in this format."""
    try:
        compressed = base64.b64decode(text)
        packed = _decode(zlib.decompressobj().decompress(compressed, MAX_BYTES))
        digests = struct.unpack(f">{len(packed.kinds)}q", packed.digests)
        tools = [(safe_name(tool), safe_name(call_id), target) for tool, call_id, target in packed.tools]
        columns = zip(packed.kinds, digests, packed.tokens, packed.labels, strict=True)
        # A newer sender may know kinds that this release does not.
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

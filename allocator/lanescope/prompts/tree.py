"""Prompts as a tree of prefixes. A node stands for an item and all that came before it, so a call is one node."""

import hashlib
import struct
from collections.abc import Iterable, Iterator

from lanescope.prompts.items import Item

_pair = struct.Struct(">qq").pack


class Node:
    __slots__ = ("depth", "id", "item", "parent")

    def __init__(self, parent: "Node | None", item: Item, known_id: int | None = None) -> None:
        self.parent = parent
        self.item = item
        self.depth: int = parent.depth + 1 if parent else 1
        if known_id is None:
            joined = _pair(parent.id if parent else 0, item.digest)
            known_id = int.from_bytes(hashlib.blake2b(joined, digest_size=8).digest(), signed=True)
        self.id: int = known_id


def extend(node: Node | None, items: Iterable[Item]) -> Node | None:
    for item in items:
        node = Node(node, item)
    return node


def upwards(node: Node | None) -> Iterator[Node]:
    """The node, then its ancestors."""
    while node:
        yield node
        node = node.parent


def items_of(node: Node | None) -> list[Item]:
    return [each.item for each in upwards(node)][::-1]


def common_prefix(first: Node | None, second: Node | None) -> Node | None:
    while first and second and first.id != second.id:
        if first.depth >= second.depth:
            first = first.parent
        else:
            second = second.parent
    return first if second else None

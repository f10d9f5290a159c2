"""Stores prompts as a tree of prefixes, so that a call's whole prompt is named by its last node, the tip."""

import hashlib
import struct
from collections.abc import Iterable, Iterator

from lanescope.prompts.items import Item

_pack_pair = struct.Struct(">qq").pack


class Node:
    """An item and all that came before it. Nodes with equal ids stand for equal prefixes."""

    __slots__ = ("depth", "id", "item", "parent")

    def __init__(self, parent: "Node | None", item: Item, known_id: int | None = None) -> None:
        self.parent = parent
        self.item = item
        self.depth: int = parent.depth + 1 if parent else 1
        if known_id is None:
            joined = _pack_pair(parent.id if parent else 0, item.digest)
            known_id = int.from_bytes(hashlib.blake2b(joined, digest_size=8).digest(), signed=True)
        self.id: int = known_id


def extend(node: Node | None, items: Iterable[Item]) -> Node | None:
    """Append the items to the prompt that ends at `node`, and return the new tip."""
    for item in items:
        node = Node(node, item)
    return node


def upwards(node: Node | None) -> Iterator[Node]:
    """Yield the node, and then its ancestors."""
    while node:
        yield node
        node = node.parent


def items_of(node: Node | None) -> list[Item]:
    """Return the items of the prompt that ends at `node`, from first to last."""
    return [ancestor.item for ancestor in upwards(node)][::-1]


def common_prefix(first: Node | None, second: Node | None) -> Node | None:
    """Return the last node that two prompts share, or None if they share none."""
    while first and second and first.id != second.id:
        if first.depth >= second.depth:
            first = first.parent
        else:
            second = second.parent
    return first if second else None

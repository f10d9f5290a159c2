"""Finds the earlier prompt that last used each prefix. Adding a prompt takes time only for its new items."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from lanescope.prompts.tree import Node

T = TypeVar("T")


class _Run(Generic[T]):
    """A chain of nodes with no branch, from just after depth `fork` to depth `end`.

    Invariant: `uses` holds (depth reached, user) pairs, each later and less deep than the one before it.
    """

    __slots__ = ("end", "fork", "parent", "uses")

    def __init__(self, parent: "_Run[T] | None", fork: int) -> None:
        self.parent = parent
        self.fork = fork
        self.end = fork
        self.uses: list[tuple[int, T]] = []


class Prefixes(Generic[T]):
    """Remembers the last user of every prefix. A user is whatever the caller stores for a prompt, such as its call.

    Invariant: `_runs` maps the id of every node that was added to the run that holds it.
    """

    def __init__(self) -> None:
        self._runs: dict[int, _Run[T]] = {}

    def add(self, tip: Node, user: T) -> None:
        """Record `user` as the last user of every prefix of this prompt."""
        new_ids, run, depth = self._find(tip)
        if new_ids:
            if run is None or run.end != depth:
                run = _Run(run, depth)
            self._runs.update(dict.fromkeys(new_ids, run))
            run.end = tip.depth
            depth = tip.depth
        while run:
            # This use replaces every earlier one that reached no deeper.
            while run.uses and run.uses[-1][0] <= depth:
                run.uses.pop()
            run.uses.append((depth, user))
            depth = run.fork
            run = run.parent

    def users(self, tip: Node) -> Iterator[tuple[int, T]]:
        """Yield (number of items, last user) for this prompt's known prefixes, the longest first."""
        _, run, depth = self._find(tip)
        while run:
            # The latest use that reached this deep covers the prefix. Later uses cover only shorter ones.
            covering = max(index for index, (reach, _) in enumerate(run.uses) if reach >= depth)
            yield depth, run.uses[covering][1]
            yield from run.uses[covering + 1 :]
            depth = run.fork
            run = run.parent

    def _find(self, tip: Node) -> tuple[list[int], _Run[T] | None, int]:
        """Return the ids of the prompt's new nodes, and the run and depth of its last known node."""
        new_ids = []
        node: Node | None = tip
        while node and node.id not in self._runs:
            new_ids.append(node.id)
            node = node.parent
        if node is None:
            return new_ids, None, 0
        return new_ids, self._runs[node.id], node.depth

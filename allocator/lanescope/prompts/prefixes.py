"""Which earlier prompt last used each prefix. An appended prompt costs only its new items."""

from collections.abc import Iterator
from typing import Generic, TypeVar

from lanescope.prompts.tree import Node

T = TypeVar("T")


class _Run(Generic[T]):
    """Nodes that follow each other with no branch taken."""

    __slots__ = ("end", "fork", "parent", "uses")

    def __init__(self, parent: "_Run[T] | None", fork: int) -> None:
        self.parent = parent
        self.fork = fork
        self.end = fork
        self.uses: list[tuple[int, T]] = []  # Each is later than the one before, and does not reach as deep.


class Prefixes(Generic[T]):
    def __init__(self) -> None:
        self._runs: dict[int, _Run[T]] = {}

    def add(self, tip: Node, user: T) -> None:
        new, run, depth = self._find(tip)
        if new:
            if run is None or run.end != depth:
                run = _Run(run, depth)
            self._runs.update(dict.fromkeys(new, run))
            depth = run.end = tip.depth
        while run:
            while run.uses and run.uses[-1][0] <= depth:
                run.uses.pop()
            run.uses.append((depth, user))
            depth = run.fork
            run = run.parent

    def users(self, tip: Node) -> Iterator[tuple[int, T]]:
        """For ever shorter prefixes of this prompt: the number of items, and the last prompt to begin with them."""
        _, run, depth = self._find(tip)
        while run:
            covering = max(index for index, (reach, _) in enumerate(run.uses) if reach >= depth)
            yield depth, run.uses[covering][1]
            yield from run.uses[covering + 1 :]
            depth = run.fork
            run = run.parent

    def _find(self, tip: Node) -> tuple[list[int], _Run[T] | None, int]:
        """The nodes that are new, and the run and depth of the last one that is not."""
        new = []
        node: Node | None = tip
        while node and node.id not in self._runs:
            new.append(node.id)
            node = node.parent
        return (new, self._runs[node.id], node.depth) if node else (new, None, 0)

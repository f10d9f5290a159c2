"""Reusable items: the longest run of them that begins a prompt and also began an earlier one."""

from lanescope.prompts.prefixes import Prefixes
from lanescope.prompts.tree import Node
from lanescope_collector.calls.record import StoredCall


class ReusablePrefixes:
    def __init__(self) -> None:
        self._routes: dict[object, Prefixes[None]] = {}

    def items(self, call: StoredCall | None, tip: Node) -> int:
        """Note one prompt, and return how many of its items are reusable."""
        route = (call.provider, call.model) if call else None
        prefixes = self._routes.get(route) or self._routes.setdefault(route, Prefixes())
        items, _ = next(prefixes.users(tip), (0, None))
        prefixes.add(tip, None)
        return items

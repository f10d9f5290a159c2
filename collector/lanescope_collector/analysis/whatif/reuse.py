"""Finds how much of a prompt is reusable: the longest start that it shares with an earlier prompt."""

from lanescope.prompts.prefixes import Prefixes
from lanescope.prompts.tree import Node
from lanescope_collector.calls.record import StoredCall


class ReusablePrefixes:
    """Remembers every prompt that it has been given, separately for each provider and model."""

    def __init__(self) -> None:
        self._routes: dict[object, Prefixes[None]] = {}

    def add(self, call: StoredCall | None, tip: Node) -> int:
        """Note one prompt, and return how many of its items are reusable."""
        route = (call.provider, call.model) if call else None
        if route not in self._routes:
            self._routes[route] = Prefixes()
        prefixes = self._routes[route]
        items, _ = next(prefixes.users(tip), (0, None))
        prefixes.add(tip, None)
        return items

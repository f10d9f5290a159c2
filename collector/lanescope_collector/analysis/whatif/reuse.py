"""Reusable tokens: the longest run of items that begins a prompt and also began an earlier one."""

from lanescope.prompts.prefixes import Prefixes
from lanescope_collector.analysis.whatif.bills import Draft
from lanescope_collector.analysis.whatif.calls import Call


class Reuse:
    def __init__(self) -> None:
        self._routes: dict[object, Prefixes[None]] = {}

    def tokens(self, call: Call | None, draft: Draft) -> int:
        items = self.items(call, draft)
        return min(draft.tokens, draft.tokens_before(items)) if items else 0

    def items(self, call: Call | None, draft: Draft) -> int:
        """Note one prompt, and return how many of its items are reusable."""
        route = (call.provider, call.model) if call else None
        prefixes = self._routes.get(route) or self._routes.setdefault(route, Prefixes())
        items, _ = next(prefixes.users(draft.tip), (0, None))
        prefixes.add(draft.tip, None)
        return items

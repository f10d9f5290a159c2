"""Anthropic's own context editing, for an agent that will not adopt `fit`.

Its documentation does not say where later requests are cleared. They are taken to be cleared at the same points.
"""

from typing import Any

from msgspec import Struct

from lanescope.selection.policy import Clear, Policy
from lanescope_collector.analysis.whatif.editor import Editor


class Editing(Struct, frozen=True):
    trigger: int
    keep: int
    at_least: int
    clear: Clear

    def settings(self) -> dict[str, Any]:
        """The request's `context_management`."""
        edit = {
            "type": "clear_tool_uses_20250919",
            "trigger": {"type": "input_tokens", "value": self.trigger},
            "keep": {"type": "tool_uses", "value": self.keep},
            "clear_at_least": {"type": "input_tokens", "value": self.at_least},
            "clear_tool_inputs": self.clear.tool_inputs,
        }
        return {
            "edits": [
                edit | ({"exclude_tools": list(self.clear.except_tools)} if self.clear.except_tools else {})
            ]
        }

    def as_policy(self, policy: Policy) -> Policy:
        """The provider clears results of any size."""
        return policy.override({"clear": {"min_tokens": 0, "when": "full"}})


class ProviderEditor(Editor):
    def __init__(self, editing: Editing) -> None:
        super().__init__(frozenset())
        self._editing = editing

    def _advance(self, history: int, room: int) -> None:
        walk = self._walk
        editing = self._editing
        if self._unseen + self._at(self._front).tokens + history <= editing.trigger:
            return
        limit = len(self._steps)
        uses = 0
        while limit > walk.shrunk and uses < editing.keep:
            limit -= 1
            uses += sum([item.kind == "tool_result" for item in self._steps[limit].whole])
        if (
            sum([step.size.whole - step.size.small for step in self._steps[walk.shrunk : limit]])
            >= editing.at_least
        ):
            walk.shrunk = limit

    def _squeeze(self, policy: Policy) -> bool:
        return True

    def _frontiers(self) -> list[int]:
        return []

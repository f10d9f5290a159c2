"""A model of Anthropic's own context editing, for an agent that will not adopt `fit`.

Its documentation does not say where later requests are cleared. They are taken to be cleared at the same points.
"""

from typing import Any

from msgspec import Struct

from lanescope.selection.policy import Clear, Policy
from lanescope_collector.analysis.whatif.editor import Editor


class ContextEditing(Struct, frozen=True, kw_only=True):
    """The settings of Anthropic's context editing."""

    trigger_tokens: int
    keep_tool_uses: int
    clear_at_least_tokens: int
    clear: Clear

    def context_management(self) -> dict[str, Any]:
        """Return the value of a request's `context_management` field."""
        edit: dict[str, Any] = {
            "type": "clear_tool_uses_20250919",
            "trigger": {"type": "input_tokens", "value": self.trigger_tokens},
            "keep": {"type": "tool_uses", "value": self.keep_tool_uses},
            "clear_at_least": {"type": "input_tokens", "value": self.clear_at_least_tokens},
            "clear_tool_inputs": self.clear.tool_inputs,
        }
        if self.clear.except_tools:
            edit["exclude_tools"] = list(self.clear.except_tools)
        return {"edits": [edit]}

    def as_policy(self, policy: Policy) -> Policy:
        """Return `policy`, changed so that results of any size can be cleared, as the provider clears them."""
        return policy.override({"clear": {"min_tokens": 0, "when": "full"}})


class ProviderEditor(Editor):
    """An editor that clears as the provider would. It never cuts, and puts no breakpoint where clearing stopped."""

    def __init__(self, editing: ContextEditing) -> None:
        super().__init__(must_keep=frozenset())
        self._editing = editing

    def _clear_and_cut(self, history_tokens: int) -> None:
        walk = self.plan.walk
        steps = self.plan.steps
        editing = self._editing
        if self._tokens_before_history() + history_tokens <= editing.trigger_tokens:
            return
        first_kept = len(steps)
        kept_tool_uses = 0
        while first_kept > walk.shrunk and kept_tool_uses < editing.keep_tool_uses:
            first_kept -= 1
            kept_tool_uses += sum([item.kind == "tool_result" for item in steps[first_kept].whole])
        clearable = sum([step.size.whole - step.size.small for step in steps[walk.shrunk : first_kept]])
        if clearable >= editing.clear_at_least_tokens:
            walk.shrunk = first_kept

    def _shrink_to_fit(self) -> bool:
        return True

    def _clearing_boundaries(self) -> list[int]:
        return []

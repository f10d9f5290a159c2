"""Outcomes for a call that sent all that it had: one from a log, an instrumentor, or a proxy that did not enforce."""

from collections.abc import Callable, Hashable
from functools import cache
from itertools import islice

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.models.routes import for_route
from lanescope.prompts.tree import upwards
from lanescope.prompts.window import Window
from lanescope.selection.policy import Policy, effective
from lanescope_collector.analysis.whatif.bills import Draft
from lanescope_collector.analysis.whatif.editor import Change, Editor
from lanescope_collector.analysis.whatif.outcome import Outcome
from lanescope_collector.calls.record import StoredCall

MakeEditor = Callable[[StoredCall], Editor]


class RecordedItems(Struct):
    """Follows each conversation as it was sent. An outcome can be used only until the next call."""

    windows: dict[int | None, Window] = {}

    def send(self, call: StoredCall) -> tuple[Change, Outcome]:
        tip = call.tip
        assert tip
        assert call.input_tokens is not None
        window = self.windows.get(call.thread) or self.windows.setdefault(call.thread, Window())
        window.send(
            tip, call.input_tokens, call.start_ns, partial=call.caching.partial, exact=not call.accumulated
        )
        change = Change(
            kept=window.kept,
            nodes=list(islice(upwards(tip), tip.depth - window.kept))[::-1],
            sizes=window.sizes_from(window.kept),
            unseen=0 if call.accumulated else window.unseen,
        )
        draft = Draft(tip, call.input_tokens, window.tokens_before, marks=None, unchanged=call.input_tokens)
        counts: dict[Hashable, int] = {
            "candidates": tip.depth,
            "history_tokens": call.input_tokens - window.unseen,
        }
        return change, Outcome(draft=draft, identity=tip.id, selected=window.tokens_before, counts=counts)


class EditedItems:
    """Applies a policy to each conversation. An outcome can be used only until the next call."""

    def __init__(self, policy: Policy, make_editor: MakeEditor) -> None:
        self._policy = policy
        self._make_editor = make_editor
        self._editors: dict[int | None, Editor] = {}
        self._variant = cache(self._build_variant)
        self._distinct: dict[str, Policy] = {}

    def send(self, call: StoredCall, change: Change) -> Outcome:
        task, tenant = (call.task, call.tenant) if self._policy.profiles else (None, None)
        if (policy := self._variant(task, tenant, call.provider, call.answered)) is None:
            return Outcome(error="model_not_served")
        if (editor := self._editors.get(call.thread)) is None:
            editor = self._editors[call.thread] = self._make_editor(call)
        if (draft := editor.send(change, policy)) is None:
            return Outcome(policy=policy, error="required_overflow")
        if call.is_refused_at(policy.output_cap):
            return Outcome(policy=policy, error="output_below_thinking_budget")
        if draft.is_recorded and not policy.clear and call.caching.breakpoints is None:
            draft.marks = None
        return Outcome(
            policy=policy,
            draft=draft,
            identity=draft.tip.id,
            selected=draft.tokens_before,
            counts=_counts(call, editor),
            revisits=editor.revisits,
            cache_lifetime=policy.cache_lifetime,
            moved=None if draft.is_recorded else editor.moved,
        )

    def _build_variant(
        self, task: str | None, tenant: str | None, provider: str | None, model: str | None
    ) -> Policy | None:
        """The policy as `fit` would apply it. An editor starts again on another object, so equal ones are shared."""
        resolved = self._policy.resolve(task=task, tenant=tenant)
        most = resolved.adaptive_output.max_tokens if resolved.adaptive_output else None
        try:
            policy = for_route(effective(resolved, output=most, fitted=True), provider, model, None)
        except LanescopeError:
            return None
        return self._distinct.setdefault(policy.sha256, policy)


def _counts(call: StoredCall, editor: Editor) -> dict[Hashable, int]:
    assert call.tip
    last = editor.last
    counts: dict[Hashable, int] = {
        "candidates": call.tip.depth,
        "cleared": editor.cleared,
        "must_keep_lost": bool(last.guarded_losses),
        "history_tokens": editor.recorded_history_tokens,
    }
    if last.drops:
        counts["drops"] = last.drops
        counts["dropped_history_tokens"] = last.dropped_history_tokens
        counts["conversation", "history_gap"] = last.drops - len(editor.prefix_drops)
        for reason in editor.prefix_drops.values():
            counts["tools", reason] = counts.get(("tools", reason), 0) + 1
    for name in editor.matched:
        counts["matched", name] = 1
    return counts

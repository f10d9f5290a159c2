"""Outcomes for a call that sent all that it had: one from a log, an instrumentor, or a proxy that did not enforce."""

from collections.abc import Callable, Hashable
from functools import cache
from itertools import islice

from lanescope.errors import LanescopeError
from lanescope.models.routes import for_route
from lanescope.prompts.tree import upwards
from lanescope.prompts.window import Window
from lanescope.selection.policy import Policy, effective
from lanescope_collector.analysis.whatif.editor import Editor
from lanescope_collector.analysis.whatif.outcome import Outcome
from lanescope_collector.analysis.whatif.recorded_prompt import Change
from lanescope_collector.calls.bills import Draft
from lanescope_collector.calls.record import StoredCall

MakeEditor = Callable[[StoredCall], Editor]


class RecordedItems:
    """Follows each conversation as it was sent. Each window holds its conversation's latest call."""

    def __init__(self) -> None:
        self._windows: dict[int | None, Window] = {}

    def send(self, call: StoredCall) -> tuple[Change, Outcome]:
        """Return how the call's prompt differs from the one before it, and the call's outcome as recorded."""
        tip = call.tip
        assert tip
        assert call.input_tokens is not None
        if call.thread not in self._windows:
            self._windows[call.thread] = Window()
        window = self._windows[call.thread]
        sizes = window.send(
            tip, call.input_tokens, call.start_ns, partial=call.caching.partial, exact=not call.accumulated
        )
        changed_nodes = list(islice(upwards(tip), tip.depth - sizes.kept))
        changed_nodes.reverse()
        change = Change(
            kept=sizes.kept,
            nodes=changed_nodes,
            sizes=sizes.sizes_from(sizes.kept),
            unseen=0 if call.accumulated else sizes.unseen,
        )
        draft = Draft(
            tip=tip,
            tokens=call.input_tokens,
            tokens_before=sizes.tokens_before,
            marks=None,
            unchanged=call.input_tokens,
        )
        counts: dict[Hashable, int] = {
            "candidates": tip.depth,
            "history_tokens": call.input_tokens - sizes.unseen,
        }
        return change, Outcome(
            draft=draft, identity=tip.id, selected_tokens=sizes.tokens_before, counts=counts
        )


class EditedItems:
    """Applies a policy to each conversation.

    Invariant: each editor holds its conversation's latest call. An outcome reads from that editor, so it can be used
    only until the next call.
    """

    def __init__(self, policy: Policy, make_editor: MakeEditor) -> None:
        self._policy = policy
        self._make_editor = make_editor
        self._editors: dict[int | None, Editor] = {}
        self._variant = cache(self._build_variant)
        self._variants_by_digest: dict[str, Policy] = {}

    def send(self, call: StoredCall, change: Change) -> Outcome:
        """Return the call's outcome under the policy."""
        task = call.task if self._policy.profiles else None
        tenant = call.tenant if self._policy.profiles else None
        policy = self._variant(task, tenant, call.provider, call.answered)
        if policy is None:
            return Outcome(error="model_not_served")
        if call.thread not in self._editors:
            self._editors[call.thread] = self._make_editor(call)
        editor = self._editors[call.thread]
        draft = editor.send(change, policy)
        if draft is None:
            return Outcome(policy=policy, error="required_overflow")
        if call.is_refused_at(policy.output_cap):
            return Outcome(policy=policy, error="output_below_thinking_budget")
        if draft.is_recorded and not policy.clear and call.caching.breakpoints is None:
            draft.marks = None
        return Outcome(
            policy=policy,
            draft=draft,
            identity=draft.tip.id,
            selected_tokens=draft.tokens_before,
            counts=_counts(call, editor),
            revisits=editor.revisits,
            cache_lifetime=policy.cache_lifetime,
            edited_offset=None if draft.is_recorded else editor.edited_offset,
        )

    def _build_variant(
        self, task: str | None, tenant: str | None, provider: str | None, model: str | None
    ) -> Policy | None:
        """Return the policy as `fit` would apply it, or None if it does not serve the model."""
        resolved = self._policy.resolve(task=task, tenant=tenant)
        max_output = resolved.adaptive_output.max_tokens if resolved.adaptive_output else None
        try:
            policy = effective(resolved, output=max_output, fitted=True)
            policy = for_route(policy, provider, model, None)
        except LanescopeError:
            return None
        # An editor starts again when it is given another policy object, so equal policies share one object.
        return self._variants_by_digest.setdefault(policy.sha256, policy)


def _counts(call: StoredCall, editor: Editor) -> dict[Hashable, int]:
    """Return what the editor's latest call adds to a tally."""
    assert call.tip
    last = editor.last
    counts: dict[Hashable, int] = {
        "candidates": call.tip.depth,
        "cleared": editor.cleared,
        "must_keep_lost": bool(last.must_keep_losses),
        "history_tokens": editor.recorded_history_tokens,
    }
    if last.drops:
        prefix_drops = editor.plan.prefix_drops
        counts["drops"] = last.drops
        counts["dropped_history_tokens"] = last.dropped_history_tokens
        counts["conversation", "history_gap"] = last.drops - len(prefix_drops)
        for reason in prefix_drops.values():
            counts["tools", reason] = counts.get(("tools", reason), 0) + 1
    for name in editor.edited.matched:
        counts["matched", name] = 1
    return counts

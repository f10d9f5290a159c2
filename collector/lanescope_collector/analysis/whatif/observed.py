"""Replays calls that are known by their items: from logs, spans or the proxy."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope.models.routes import for_route
from lanescope.prompts.tree import Node, upwards
from lanescope.prompts.window import Window
from lanescope.selection.policy import Policy, effective
from lanescope_collector.analysis.whatif.bills import Bill, Caches, Draft, Recording, Seen
from lanescope_collector.analysis.whatif.calls import Call
from lanescope_collector.analysis.whatif.editor import Change, Editor
from lanescope_collector.analysis.whatif.reuse import Reuse
from lanescope_collector.analysis.whatif.tally import Tally, Terms, Windows

Fate = tuple[int, bool]  # The id of the prompt that was sent, and whether the request failed.


class _Recorded(Struct):
    call: Call
    tip: Node
    change: Change
    seen: Seen
    bill: Bill
    reusable: int


class Conversations:
    """Whole conversations. What does not depend on a policy is worked out once."""

    def __init__(self, calls: list[Call], nodes: dict[int, Node], terms: Terms) -> None:
        self._terms, self._windows = terms, Windows(terms.models)
        self._calls = list(_follow(calls, nodes, Recording(terms.models)))

    def compare(self, policy: Policy, baseline: Policy | None) -> tuple[Tally, Tally]:
        before, old = self._run(baseline) if baseline else self._as_recorded()
        after, new = self._run(policy)
        for was, now in zip(old, new, strict=True):
            after.totals["changed"] += was != now
            after.totals["new_failures"] += now[1] and not was[1]
        return before, after

    def run(self, policy: Policy | None, editor: Callable[[], Editor] | None = None) -> Tally:
        return (self._run(policy, editor) if policy else self._as_recorded())[0]

    def _as_recorded(self) -> tuple[Tally, list[Fate]]:
        tally, counted = Tally(), [each for each in self._calls if each.call.counted]
        for each in counted:
            self._count(tally, each, each.bill, each.reusable)
            tally.totals["truncated_answers"] += bool(each.call.output_truncated)
        return tally, [(each.tip.id, False) for each in counted]

    def _run(self, policy: Policy, make: Callable[[], Editor] | None = None) -> tuple[Tally, list[Fate]]:
        tally, fates, caches, reuse = Tally(), list[Fate](), Caches(), Reuse()
        totals, editors, variant = tally.totals, dict[int | None, Editor](), _variants(policy)
        for each in self._calls:
            call, seen = each.call, each.seen
            if (editor := editors.get(call.thread)) is None:
                editor = editors[call.thread] = (
                    make() if make else Editor(self._terms.must_keep, call.answered)
                )
            rules = variant(call)
            draft = editor.send(each.change, rules) if rules else None
            if rules is None or draft is None or call.is_refused_at(rules.output_cap):
                if (
                    call.counted
                ):  # Billed as it was, or a policy under which nothing works would look the cheapest.
                    self._count(tally, each, each.bill, each.reusable)
                    totals["failures"] += 1
                    fates.append((each.tip.id, True))
                continue
            if draft.is_recorded and not rules.clear and call.caching.breakpoints is None:
                draft.marks = None
            if seen.most and not draft.is_recorded:
                seen = replace(seen, most=editor.moved(seen.most))
            bill, reusable = caches.bill(call, draft, seen, rules), reuse.tokens(call, draft)
            if call.counted:
                self._count(tally, each, bill, reusable)
                self._count_edits(tally, call, editor, rules, bill)
                totals["over_window"] += self._windows.is_over(policy, call)
                fates.append((draft.tip.id, False))
        totals.update({("matched", name) for editor in editors.values() for name in editor.matched})
        return tally, fates

    def _count(self, tally: Tally, each: _Recorded, bill: Bill, reusable: int) -> None:
        totals = tally.totals
        totals["requests"] += 1
        totals["candidates"] += each.tip.depth
        totals["selected_tokens"] += bill.tokens
        totals["reusable_tokens"] += reusable
        totals["simulated"] += each.call.simulated
        tally.charge(each.call, bill, self._terms.bucket_ns)

    def _count_edits(self, tally: Tally, call: Call, editor: Editor, rules: Policy, bill: Bill) -> None:
        totals, last = tally.totals, editor.last
        totals["truncated_answers"] += call.is_cut_at(rules.output_cap)
        totals["cleared"] += editor.cleared
        totals["must_keep_lost"] += bool(last.guarded_losses)
        if editor.revisits:
            tally.revisit(bill, editor.revisits)
        if last.drops:
            totals["drops"] += last.drops
            totals.update(("tools", reason) for reason in editor.prefix_drops.values())
            totals["conversation", "history_gap"] += last.drops - len(editor.prefix_drops)


def _follow(calls: list[Call], nodes: dict[int, Node], recording: Recording) -> Iterator[_Recorded]:
    windows, reuse = dict[int | None, Window](), Reuse()
    for call in calls:
        if (tip := nodes.get(call.prompt_node or 0)) is None:
            continue
        window = windows.get(call.thread) or windows.setdefault(call.thread, Window())
        window.send(
            tip, call.input_tokens, call.start_ns, partial=call.caching.partial, exact=not call.accumulated
        )
        added = list(islice(upwards(tip), tip.depth - window.kept))[::-1]
        change = Change(
            window.kept, added, window.sizes_from(window.kept), 0 if call.accumulated else window.unseen
        )
        draft = Draft(tip, call.input_tokens, window.tokens_before, None, call.input_tokens, True)
        yield _Recorded(call, tip, change, *recording.see(call, draft), reuse.tokens(call, draft))


def _variants(policy: Policy) -> Callable[[Call], Policy | None]:
    """The policy as `fit` would apply it to a call, or None if it cannot serve that model."""
    distinct: dict[str, Policy] = {}

    @cache
    def variant(
        task: str | None, tenant: str | None, provider: str | None, model: str | None
    ) -> Policy | None:
        resolved = policy.resolve(task=task, tenant=tenant)
        most = resolved.adaptive_output.max_tokens if resolved.adaptive_output else None
        try:
            rules = for_route(effective(resolved, output=most, fitted=True), provider, model, None)
        except LanescopeError:
            return None
        return distinct.setdefault(rules.sha256, rules)

    if policy.profiles is None:
        return lambda call: variant(None, None, call.provider, call.answered)
    return lambda call: variant(call.task, call.tenant, call.provider, call.answered)

"""Replays recorded allocations, whose candidates include what was offered and not sent."""

import heapq
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import accumulate
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope.prompts.items import Item
from lanescope.prompts.tree import Node
from lanescope.selection.allocation import allocate
from lanescope.selection.candidate import Candidate
from lanescope.selection.exact import solve_exact
from lanescope.selection.policy import Policy
from lanescope_collector.analysis.recorded import Recorded
from lanescope_collector.analysis.whatif.bills import Bill, Caches, Draft, Recording, Seen
from lanescope_collector.analysis.whatif.calls import Call
from lanescope_collector.analysis.whatif.outcomes import Outcome, Rerun, as_recorded
from lanescope_collector.analysis.whatif.reuse import Reuse
from lanescope_collector.analysis.whatif.tally import Tally, Terms, Windows

MOST_CHANGED = 10
REGRET_STATES = 20_000
# What the provider counted beyond this multiple of our own count is taken to be a fixed addition, of up to this size.
USUAL_SCALE, MOST_ADDED = 1.35, 1000
Changed = tuple[int, str, dict[str, Any]]
Targets = dict[tuple[str | None, str], int]  # By conversation and tool-call id.
_STABLE, _VARIABLE = Item("system", 0, 0), Item("user", 0, 0)


class _Selection(Struct):
    """The candidates that an outcome sends."""

    nodes: list[Node]
    ends: list[int]
    marks: list[int]
    utility: int


class _Request(Struct):
    recorded: Recorded
    call: Call | None
    outcome: Outcome
    selection: _Selection
    seen: Seen | None = None
    bill: Bill | None = None


class Allocations:
    """Requests in time order. What does not depend on a policy is worked out once."""

    def __init__(
        self, requests: Iterable[Recorded], calls: list[Call], targets: Targets, terms: Terms
    ) -> None:
        """A list of `requests` can be replayed many times. Any other iterable is read once, and not held."""
        self.terms, self.targets = terms, targets
        self._nodes: dict[Hashable, Node] = {}
        prepared = self._prepare(requests, {call.allocation_id: call for call in calls})
        self._requests = list(prepared) if isinstance(requests, list) else prepared

    @property
    def requests(self) -> list[Recorded]:
        return [each.recorded for each in self._requests]

    def _prepare(self, requests: Iterable[Recorded], calls: dict[str | None, Call]) -> Iterator[_Request]:
        recording = Recording(self.terms.models)
        for request in requests:
            call, outcome = calls.get(request.facts["allocation_id"]), as_recorded(request)
            each = _Request(request, call, outcome, self.selection(request, outcome, call))
            if call and (marks := call.caching.breakpoints):  # They count items, and these are candidates.
                call.caching = replace(
                    call.caching, breakpoints=None, seconds=marks[-1].seconds or call.caching.seconds
                )
            if call and each.selection.nodes:
                each.seen, each.bill = recording.see(call, _draft(each, outcome, each.selection))
            yield each

    def run(self, policy: Policy | None) -> Tally:
        side = _Side(self, policy)
        for request in self._requests:
            side.add(request)
        return side.tally

    def survey(self, policy: Policy) -> tuple[Tally, list[Outcome]]:
        """Without bills, which a search over lanes has no time for."""
        side = _Side(self, policy, billed=False)
        return side.tally, [side.add(each)[0] for each in self._requests]

    def compare(
        self, policy: Policy, baseline: Policy | None, stride: int
    ) -> tuple[Tally, Tally, list[Changed]]:
        """One request in `stride` is also solved exactly."""
        before, after = _Side(self, baseline), _Side(self, policy)
        totals, changes = after.tally.totals, []
        for each in self._requests:
            (old, had), (new, has) = before.add(each), after.add(each)
            request, facts = each.recorded, each.recorded.facts
            if not _same(old, new):
                totals["changed"] += 1
                totals["new_failures"] += bool(new.error and not old.error)
                moved = sum(abs(a - b) for a, b in zip(_sent(request, old), _sent(request, new), strict=True))
                changes.append((moved, facts["allocation_id"], request, old, new, has - had))
                if len(changes) > 10 * MOST_CHANGED:
                    changes = heapq.nlargest(MOST_CHANGED, changes, key=lambda change: change[:2])
            if new.policy is request.policy:
                totals["same_policy"] += 1
                removed = request.extras.removed
                again = (
                    None
                    if new.error
                    else allocate(new.policy, request.candidates, removed=removed).manifest_sha256
                )
                totals["reproduced"] += (again, new.error) == (facts["manifest_sha256"], facts["error"])
            if int(facts["allocation_id"], 16) % stride == 0 and not new.error:
                _add_regret(after.tally, new.policy, request)
        top = heapq.nlargest(MOST_CHANGED, changes, key=lambda change: change[:2])
        return before.tally, after.tally, [(change[0], change[1], _describe(*change[2:])) for change in top]

    def selection(self, request: Recorded, outcome: Outcome, call: Call | None) -> _Selection:
        thread = call and call.thread
        nodes, sizes, known = [], [], self._nodes
        tip: Node | None = None
        stable = notes = frontier = utility = 0
        for place, (each, reason, tokens) in enumerate(
            zip(request.candidates, outcome.reasons, outcome.tokens, strict=False)
        ):
            if reason is not None:
                continue
            # A message's digest changes when the application moves its cache marker, so its place stands in for it.
            key = (tip, (thread, each.id) if thread and each.step else each.content_sha256, tokens)
            is_stable = each.placement == "stable_prefix"
            if (tip := known.get(key)) is None:
                tip = known[key] = Node(key[0], _STABLE if is_stable else _VARIABLE, len(known) + 1)
            nodes.append(tip)
            sizes.append(tokens)
            utility += each.utility_microunits
            if is_stable:
                stable = tip.depth
            elif outcome.cleared and outcome.cleared[place]:
                frontier = tip.depth
            elif not notes and each.lane in ("memory", "evidence"):
                notes = tip.depth
        in_tool_loop = bool(request.candidates and (step := request.candidates[-1].step) and step.tools)
        # As `fit` places them. Retrieved notes differ with each question, so only a tool loop reads past them.
        marks = [stable, frontier, max(0, notes - 1), len(nodes) * (in_tool_loop or not notes)]
        return _Selection(nodes, [0, *accumulate(sizes)], marks, utility)


class _Side:
    def __init__(self, source: Allocations, policy: Policy | None, *, billed: bool = True) -> None:
        self.tally = Tally()
        self._source, self._policy, self._billed = source, policy, billed
        self._decide: Callable[[Recorded, Call | None], Outcome] = Rerun(policy) if policy else as_recorded
        self._caches, self._reuse, self._windows = Caches(), Reuse(), Windows(source.terms.models)
        self._cleared: set[Hashable] = set()
        self._previous: dict[str, tuple[list[Candidate], Outcome]] = {}

    def add(self, request: _Request) -> tuple[Outcome, int]:
        """Returns the outcome, and the utility that it selects."""
        recorded, call, totals = request.recorded, request.call, self.tally.totals
        outcome = self._decide(recorded, call) if self._policy else request.outcome
        totals["requests"] += 1
        totals["allocations"] += 1
        totals["simulated"] += recorded.facts["simulated"]
        if outcome.error:
            totals["failures"] += 1
            if (
                call and request.bill and self._billed
            ):  # As it was, or a policy under which nothing works would look the cheapest.
                self.tally.charge(call, request.bill, self._source.terms.bucket_ns)
            return outcome, 0
        chosen = (
            request.selection
            if _same(outcome, request.outcome)
            else self._source.selection(recorded, outcome, call)
        )
        self._count(recorded, outcome, chosen)
        bill = None
        if chosen.nodes:
            draft = _draft(request, outcome, chosen)
            totals["reusable_tokens"] += chosen.ends[self._reuse.items(call, draft)]
            if call and request.seen and request.bill and self._billed:
                policy = outcome.policy if _changes_lifetime(outcome, request.outcome) else None
                bill = self._caches.bill(call, draft, request.seen, policy) if self._policy else request.bill
                self.tally.charge(call, bill, self._source.terms.bucket_ns)
        if call and recorded.policy:
            totals["truncated_answers"] += call.is_cut_at(outcome.policy.output_cap) and not outcome.as_given
            totals["over_window"] += self._windows.is_over(
                outcome.policy, call, recorded.policy.context_window
            )
            if call.conversation and self._source.targets:
                self._revisits(call.conversation, recorded.candidates, outcome, bill)
        return outcome, chosen.utility

    def _count(self, request: Recorded, outcome: Outcome, chosen: _Selection) -> None:
        totals, selected = self.tally.totals, chosen.ends[-1]
        totals["candidates"] += len(outcome.reasons)
        totals["selected_tokens"] += selected
        totals["utility"] += chosen.utility
        totals["stranded_tokens"] += max(0, min(outcome.stranded, outcome.policy.input_capacity - selected))
        if drops := len(outcome.reasons) - len(chosen.nodes):
            totals["drops"] += drops
            totals.update(
                (each.lane, why) for each, why in zip(request.candidates, outcome.reasons, strict=True) if why
            )
        if outcome.starved:
            totals.update(["starved", *((lane, "starved") for lane in outcome.starved)])
        for each, cleared in zip(request.candidates, outcome.cleared, strict=False):
            if cleared and (key := (request.facts["conversation"], each.content_sha256)) not in self._cleared:
                self._cleared.add(key)
                totals["cleared"] += 1
        if must_keep := self._source.terms.must_keep:
            lost = False
            for place, each in enumerate(request.candidates):
                for name in must_keep.intersection(_names(each)):
                    totals["matched", name] += 1
                    lost |= _is_lost(each, outcome, place) and outcome.reasons[place] not in (
                        "duplicate",
                        "rejected",
                    )
            totals["must_keep_lost"] += lost

    def _revisits(
        self, conversation: str, candidates: list[Candidate], outcome: Outcome, bill: Bill | None
    ) -> None:
        def targets(each: Candidate) -> set[int | None]:
            return (
                {self._source.targets.get((conversation, name)) for name in each.step.call_ids}
                if each.step
                else set()
            )

        earlier, was = self._previous.get(conversation, ([], outcome))
        self._previous[conversation] = (candidates, outcome)
        last = max((each.step.number for each in earlier[-1:] if each.step), default=2**31)
        new = [
            each
            for each in candidates
            if each.step and each.step.number > last and each.step.kind == "tool_call"
        ]
        wanted, sizes = set[int | None]().union(*map(targets, new)) - {None}, []
        for place in reversed(range(len(earlier) if wanted else 0)):
            if found := wanted & targets(earlier[place]):
                wanted -= found
                sizes += [earlier[place].token_count.tokens] * (
                    len(found) * _is_lost(earlier[place], was, place)
                )
        self.tally.revisit(bill, sizes)


def _draft(request: _Request, outcome: Outcome, chosen: _Selection) -> Draft:
    sent, ends = request.selection, chosen.ends
    ours = sent.ends[-1]
    given = request.call.input_tokens if request.call else ours
    scale = max(min(given, USUAL_SCALE * ours), given - MOST_ADDED) / ours if ours else 1
    front = given - scale * ours

    def tokens_before(items: int) -> int:
        return round(front + scale * ends[items])

    same = len(chosen.nodes)
    if chosen is not sent:
        same = sum(ours is theirs for ours, theirs in zip(chosen.nodes, sent.nodes, strict=False))
    placed = request.recorded.facts["adapter_release"] is not None and not outcome.as_given
    marks = chosen.marks if placed else None
    return Draft(
        chosen.nodes[-1], tokens_before(-1), tokens_before, marks, tokens_before(same), chosen is sent
    )


def _same(first: Outcome, second: Outcome) -> bool:
    return (first.reasons, first.tokens, first.error) == (second.reasons, second.tokens, second.error)


def _changes_lifetime(outcome: Outcome, recorded: Outcome) -> bool:
    return recorded.as_given or outcome.policy.cache_lifetime != recorded.policy.cache_lifetime


def _is_lost(candidate: Candidate, outcome: Outcome, place: int) -> bool:
    return outcome.reasons[place] is not None or outcome.tokens[place] < candidate.token_count.tokens


def _names(candidate: Candidate) -> tuple[str, ...]:
    """What `must_keep` can call it."""
    if step := candidate.step:
        return candidate.id, candidate.lane, step.kind, *step.tools, *step.call_ids
    kind = {"instructions": "system", "tools": "tool_schema"}.get(candidate.lane, candidate.lane)
    return candidate.id, candidate.lane, kind, candidate.id.removeprefix("tool:")


def _sent(request: Recorded, outcome: Outcome) -> list[int]:
    if outcome.error:
        return [0] * len(request.candidates)
    return [0 if reason else tokens for reason, tokens in zip(outcome.reasons, outcome.tokens, strict=True)]


def _describe(request: Recorded, old: Outcome, new: Outcome, utility: int) -> dict[str, Any]:
    sizes = list(zip(request.candidates, _sent(request, old), _sent(request, new), strict=True))
    return {
        "allocation_id": request.facts["allocation_id"],
        "trace_id": request.facts["trace_id"],
        "tokens_before": sum(size for _, size, _ in sizes),
        "tokens_after": sum(size for _, _, size in sizes),
        "utility_change": utility / 1e6,
        "gained": [candidate.id for candidate, was, now in sizes if now > was],
        "lost": [candidate.id for candidate, was, now in sizes if now < was],
        "error": new.error,
    }


def _add_regret(tally: Tally, policy: Policy, request: Recorded) -> None:
    try:
        regret = solve_exact(policy, request.candidates, max_states=REGRET_STATES).regret
    except LanescopeError:
        tally.totals["too_large"] += 1
    else:
        tally.totals.update(solved=1, regret=regret, with_regret=regret > 0)

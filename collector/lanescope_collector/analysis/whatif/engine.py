"""Replays requests in time order: what each would send, what that would be billed, and the tally of it all."""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from lanescope.selection.policy import Policy
from lanescope_collector.analysis.recorded import RecordedAllocation
from lanescope_collector.analysis.whatif.audit import audit
from lanescope_collector.analysis.whatif.bills import Bill, Biller, CacheEvidence
from lanescope_collector.analysis.whatif.editor import Change, Editor
from lanescope_collector.analysis.whatif.from_candidates import Allocation, Candidates, Reallocated, Targets
from lanescope_collector.analysis.whatif.from_items import EditedItems, MakeEditor, RecordedItems
from lanescope_collector.analysis.whatif.outcome import Outcome
from lanescope_collector.analysis.whatif.rerun import Decisions
from lanescope_collector.analysis.whatif.reuse import ReusablePrefixes
from lanescope_collector.analysis.whatif.tally import ReplaySettings, Tally, WindowLimits
from lanescope_collector.calls.record import StoredCall


class ReplayRequest(Struct, frozen=True):
    """A call with its items, a call with its allocation, or an allocation that made no call."""

    call: StoredCall | None
    recorded: RecordedAllocation | None = None
    counted: bool = (
        True  # It is in the scope. The rest of its conversation is replayed only to warm the cache.
    )


class _Fate(Struct):
    outcome: Outcome
    tokens: int = 0
    reusable: int = 0
    bill: Bill | None = None


class _Prepared(Struct):
    request: ReplayRequest
    given: Change | Allocation
    seen: CacheEvidence | None
    as_recorded: _Fate


class Engine:
    """What does not depend on a policy is worked out once."""

    def __init__(self, requests: Iterable[ReplayRequest], targets: Targets, terms: ReplaySettings) -> None:
        """A list of `requests` can be replayed many times. Any other iterable is read once, and not held."""
        self._terms = terms
        self._candidates = Candidates(targets, terms.must_keep)
        prepared = self._prepare(requests)
        self._prepared = list(prepared) if isinstance(requests, list) else prepared

    @property
    def requests(self) -> int:
        return sum(each.request.counted for each in self._prepared)

    @property
    def allocations(self) -> list[RecordedAllocation]:
        return [each.request.recorded for each in self._prepared if each.request.recorded]

    def run(self, policy: Policy | None, make_editor: MakeEditor | None = None) -> Tally:
        """With no `policy`, as recorded."""
        side = _Side(policy, self._candidates, self._terms, make_editor)
        for each in self._prepared:
            side.add(each)
        return side.tally

    def survey(self, policy: Policy) -> tuple[Tally, list[Decisions]]:
        """Of the allocations alone and without bills, which a search over lanes has no time for."""
        side = _Side(policy, self._candidates, self._terms, billed=False)
        outcomes = [side.add(each) for each in self._prepared if each.request.recorded]
        return side.tally, [outcome.decisions for outcome in outcomes if outcome.decisions]

    def compare(self, policy: Policy, baseline: Policy | None, stride: int) -> tuple[Tally, Tally]:
        before = _Side(baseline, self._candidates, self._terms)
        after = _Side(policy, self._candidates, self._terms)
        totals = after.tally.totals
        for each in self._prepared:
            old = before.add(each)
            new = after.add(each)
            if not each.request.counted:
                continue
            totals["changed"] += (old.identity, old.error) != (new.identity, new.error)
            totals["new_failures"] += bool(new.error and not old.error)
            if old.error and not new.error:
                totals["mended_failures"] += 1
                totals["mended_without_call"] += each.request.call is None
            if each.request.recorded:
                audit(after.tally, each.request.recorded, old, new, stride)
        return before.tally, after.tally

    def _prepare(self, requests: Iterable[ReplayRequest]) -> Iterator[_Prepared]:
        items = RecordedItems()
        allocations = Reallocated(self._candidates, None)
        biller = Biller(self._terms.models)
        reuse = ReusablePrefixes()
        given: Change | Allocation
        for request in requests:
            call = request.call
            if request.recorded:
                given = self._candidates.read(request.recorded, call)
                outcome = allocations.send(call, given)
                if call and (
                    marks := call.caching.breakpoints
                ):  # They count items, and these are candidates.
                    seconds = marks[-1].seconds or call.caching.seconds
                    call.caching = replace(call.caching, breakpoints=None, seconds=seconds)
            else:
                assert call
                given, outcome = items.send(call)
            fate = _measured(call, outcome, reuse)
            seen = None
            if call and outcome.draft:
                source = (request.recorded is None, call.caching.partial)
                seen, fate.bill = biller.as_recorded(call, outcome.draft, source)
            elif call:
                fate.bill = Bill(call.input_tokens or 0, call.cache_read_tokens, call.input_cost_usd)
            yield _Prepared(request, given, seen, fate)


class _Side:
    """The traffic under one policy or, with none, as recorded."""

    def __init__(
        self,
        policy: Policy | None,
        candidates: Candidates,
        terms: ReplaySettings,
        make_editor: MakeEditor | None = None,
        *,
        billed: bool = True,
    ) -> None:
        self.tally = Tally()
        self._terms = terms
        self._billed = billed
        self._allocations = Reallocated(candidates, policy)
        self._items = None
        if policy:
            self._items = EditedItems(
                policy, make_editor or (lambda call: Editor(terms.must_keep, call.answered))
            )
        self._biller = Biller(terms.models)
        self._reuse = ReusablePrefixes()
        self._windows = WindowLimits(terms.models)

    def add(self, prepared: _Prepared) -> Outcome:
        fate = self._fate(prepared)
        if prepared.request.counted:
            self._count(prepared.request, fate)
        return fate.outcome

    def _fate(self, prepared: _Prepared) -> _Fate:
        call = prepared.request.call
        if self._items is None:
            return prepared.as_recorded
        if isinstance(prepared.given, Allocation):
            outcome = self._allocations.send(call, prepared.given)
        else:
            assert call
            outcome = self._items.send(call, prepared.given)
        if outcome.error:
            # It is billed as it was, or a policy under which nothing works would look the cheapest.
            return replace(prepared.as_recorded, outcome=outcome)
        fate = _measured(call, outcome, self._reuse)
        fate.bill = prepared.as_recorded.bill
        if call and outcome.draft and (seen := prepared.seen) and self._billed:
            if seen.most and outcome.moved:
                seen = replace(seen, most=outcome.moved(seen.most))
            fate.bill = self._biller.bill(call, outcome.draft, seen, outcome.cache_lifetime)
        return fate

    def _count(self, request: ReplayRequest, fate: _Fate) -> None:
        call = request.call
        recorded = request.recorded
        outcome = fate.outcome
        totals = self.tally.totals
        totals.update(outcome.counts)
        totals["requests"] += 1
        totals["simulated"] += recorded.facts["simulated"] if recorded else bool(call and call.simulated)
        totals["failures"] += outcome.error is not None
        totals["selected_tokens"] += fate.tokens
        totals["reusable_tokens"] += fate.reusable
        bill = fate.bill if self._billed else None
        if outcome.revisits:
            self.tally.revisit(bill, outcome.revisits)
        if call and bill:
            self.tally.charge(call, bill, self._terms.bucket_ns)
        if call is None or outcome.error:
            return
        if outcome.policy is None:
            totals["truncated_answers"] += bool(call.output_truncated)
            return
        recorded_window = recorded.policy.context_window if recorded and recorded.policy else None
        totals["truncated_answers"] += call.is_cut_at(outcome.policy.output_cap)
        totals["over_window"] += self._windows.is_over(outcome.policy, call, recorded_window)


def _measured(call: StoredCall | None, outcome: Outcome, reuse: ReusablePrefixes) -> _Fate:
    if outcome.draft is None:
        return _Fate(outcome)
    tip = outcome.draft.tip
    reusable = reuse.items(call, tip)
    return _Fate(outcome, outcome.selected(tip.depth), outcome.selected(reusable) if reusable else 0)

"""Replays requests in time order: what each would send, what that would be billed, and the tally of it all."""

from collections.abc import Iterable, Iterator

from msgspec import Struct
from msgspec.structs import replace

from lanescope.prompts.requests import lifetime
from lanescope.selection.policy import Policy
from lanescope_collector.analysis.recorded import RecordedAllocation
from lanescope_collector.analysis.whatif.audit import audit
from lanescope_collector.analysis.whatif.editor import Editor
from lanescope_collector.analysis.whatif.from_candidates import (
    Candidates,
    PreparedAllocation,
    Reallocated,
    Targets,
)
from lanescope_collector.analysis.whatif.from_items import EditedItems, MakeEditor, RecordedItems
from lanescope_collector.analysis.whatif.from_settings import AdjustedItems, AgentSettings
from lanescope_collector.analysis.whatif.outcome import Outcome
from lanescope_collector.analysis.whatif.recorded_prompt import Change
from lanescope_collector.analysis.whatif.rerun import Decisions
from lanescope_collector.analysis.whatif.reuse import ReusablePrefixes
from lanescope_collector.analysis.whatif.tally import ReplaySettings, Tally, WindowLimits
from lanescope_collector.calls.bills import TOKENS_PER_RATE, Bill, Biller, CacheEvidence, Draft
from lanescope_collector.calls.record import StoredCall

# What traffic can be replayed under.
Rules = Policy | AgentSettings
SUMMARY_TOKENS = 3000


class ReplayRequest(Struct, frozen=True):
    """A call with its items, a call with its allocation, or an allocation that made no call."""

    call: StoredCall | None
    recorded: RecordedAllocation | None = None
    # False for a call outside the scope, which is replayed only to warm the cache for the rest of its conversation.
    counted: bool = True


class _MeasuredOutcome(Struct):
    """A request's outcome on one side of a replay, with its size and its bill."""

    outcome: Outcome
    tokens: int = 0
    reusable_tokens: int = 0
    bill: Bill | None = None


class _PreparedRequest(Struct):
    """A request, with all that can be worked out about it without a new policy."""

    request: ReplayRequest
    prompt: Change | PreparedAllocation
    evidence: CacheEvidence | None
    as_recorded: _MeasuredOutcome


class Engine:
    """Replays a series of requests under any policy. What does not depend on the policy is worked out once."""

    def __init__(self, requests: Iterable[ReplayRequest], targets: Targets, settings: ReplaySettings) -> None:
        """A list of `requests` can be replayed many times. Any other iterable is read once, and not held."""
        self._settings = settings
        self._candidates = Candidates(targets, settings.must_keep)
        prepared = self._prepare(requests)
        self._prepared = list(prepared) if isinstance(requests, list) else prepared

    @property
    def requests(self) -> int:
        return sum(prepared.request.counted for prepared in self._prepared)

    @property
    def allocations(self) -> list[RecordedAllocation]:
        return [prepared.request.recorded for prepared in self._prepared if prepared.request.recorded]

    def run(self, policy: Rules | None, make_editor: MakeEditor | None = None) -> Tally:
        """Return the tally of the requests under `policy` or, with none, as recorded."""
        side = _Side(policy, self._candidates, self._settings, make_editor)
        for prepared in self._prepared:
            side.add(prepared)
        return side.tally

    def survey(self, policy: Policy) -> tuple[Tally, list[Decisions]]:
        """Replay only the allocations, and skip the bills, so that a search over lanes is quick."""
        side = _Side(policy, self._candidates, self._settings, billed=False)
        outcomes = [side.add(prepared) for prepared in self._prepared if prepared.request.recorded]
        return side.tally, [outcome.decisions for outcome in outcomes if outcome.decisions]

    def compare(self, policy: Rules, baseline: Policy | None, solve_every: int) -> tuple[Tally, Tally]:
        """Return the tallies under `baseline` and under `policy`. The second also counts the differences."""
        before = _Side(baseline, self._candidates, self._settings)
        after = _Side(policy, self._candidates, self._settings)
        totals = after.tally.totals
        for prepared in self._prepared:
            request = prepared.request
            old = before.add(prepared)
            new = after.add(prepared)
            if not request.counted:
                continue
            totals["changed"] += new.differs_from(old)
            totals["new_failures"] += bool(new.error and not old.error)
            if old.error and not new.error:
                totals["mended_failures"] += 1
                totals["mended_without_call"] += request.call is None
            if request.recorded:
                audit(after.tally, request.recorded, old, new, solve_every)
        return before.tally, after.tally

    def _prepare(self, requests: Iterable[ReplayRequest]) -> Iterator[_PreparedRequest]:
        items = RecordedItems()
        allocations = Reallocated(self._candidates, policy=None)
        biller = Biller(self._settings.models)
        reuse = ReusablePrefixes()
        prompt: Change | PreparedAllocation
        for request in requests:
            call = request.call
            if request.recorded:
                prompt = self._candidates.prepare(request.recorded, call)
                outcome = allocations.send(call, prompt)
                if call and call.caching.breakpoints:
                    # Recorded breakpoints count items, but this prompt is made of candidates. Only the lifetime applies.
                    seconds = call.caching.breakpoints[-1].seconds or call.caching.seconds
                    call.caching = replace(call.caching, breakpoints=None, seconds=seconds)
            else:
                assert call
                prompt, outcome = items.send(call)
            measured = _measure(call, outcome, reuse)
            evidence = None
            if call and outcome.draft:
                is_from_items = request.recorded is None
                source = (is_from_items, call.caching.partial)
                evidence, measured.bill = biller.as_recorded(call, outcome.draft, source)
            elif call:
                measured.bill = Bill(
                    tokens=call.input_tokens or 0, read=call.cache_read_tokens, usd=call.input_cost_usd
                )
            yield _PreparedRequest(request, prompt, evidence, measured)


class _Side:
    """One side of a replay: the traffic under one policy or, with none, as recorded.

    Invariant: the caches and the editors have seen every request that was added, and `tally` holds the counted ones.
    """

    def __init__(
        self,
        policy: Rules | None,
        candidates: Candidates,
        settings: ReplaySettings,
        make_editor: MakeEditor | None = None,
        *,
        billed: bool = True,
    ) -> None:
        self.tally = Tally()
        self._settings = settings
        self._billed = billed
        self._allocations = Reallocated(candidates, policy if isinstance(policy, Policy) else None)
        self._items: EditedItems | AdjustedItems | None = None
        if isinstance(policy, AgentSettings):
            self._items = AdjustedItems(policy)
        elif policy:
            make_editor = make_editor or (lambda call: Editor(settings.must_keep, call.answered))
            self._items = EditedItems(policy, make_editor)
        self._biller = Biller(settings.models)
        self._reuse = ReusablePrefixes()
        self._windows = WindowLimits(settings.models)

    def add(self, prepared: _PreparedRequest) -> Outcome:
        """Replay the next request, and return its outcome."""
        measured = self._replay(prepared)
        if prepared.request.counted:
            self._count(prepared.request, measured)
        return measured.outcome

    def _replay(self, prepared: _PreparedRequest) -> _MeasuredOutcome:
        call = prepared.request.call
        if self._items is None:
            return prepared.as_recorded
        if isinstance(prepared.prompt, PreparedAllocation):
            outcome = self._allocations.send(call, prepared.prompt)
        else:
            assert call
            outcome = self._items.send(call, prepared.prompt)
        if outcome.error:
            # It is billed as it was, or a policy under which nothing works would look the cheapest.
            return replace(prepared.as_recorded, outcome=outcome)
        measured = _measure(call, outcome, self._reuse)
        measured.bill = prepared.as_recorded.bill
        evidence = prepared.evidence
        if self._billed and call and outcome.draft and evidence:
            if evidence.max_read and outcome.edited_offset:
                evidence = replace(evidence, max_read=outcome.edited_offset(evidence.max_read))
            asked = lifetime(outcome.cache_lifetime)
            compaction_usd = 0.0
            if outcome.summarised and prepared.evidence:
                compaction_usd = self._compaction_usd(call, outcome.summarised, prepared.evidence, asked)
            measured.bill = self._biller.bill(call, outcome.draft, evidence, asked)
            if measured.bill.usd is not None:
                measured.bill = replace(measured.bill, usd=measured.bill.usd + compaction_usd)
        return measured

    def _compaction_usd(
        self, call: StoredCall, history: Draft, evidence: CacheEvidence, asked: int | None
    ) -> float:
        """Return the cost of the call that reads the whole history and writes its summary."""
        bill = self._biller.bill(call, history, evidence, asked)
        output_usd = SUMMARY_TOKENS * call.rates.output / TOKENS_PER_RATE if call.rates else 0
        return (bill.usd or 0) + output_usd

    def _count(self, request: ReplayRequest, measured: _MeasuredOutcome) -> None:
        call = request.call
        recorded = request.recorded
        outcome = measured.outcome
        totals = self.tally.totals
        totals.update(outcome.counts)
        totals["requests"] += 1
        totals["simulated"] += recorded.facts["simulated"] if recorded else bool(call and call.simulated)
        totals["failures"] += outcome.error is not None
        totals["selected_tokens"] += measured.tokens
        totals["reusable_tokens"] += measured.reusable_tokens
        bill = measured.bill if self._billed else None
        if outcome.revisits:
            self.tally.add_revisits(bill, outcome.revisits)
        if call and bill:
            self.tally.add_bill(call, bill, self._settings.bucket_ns)
        if call is None or outcome.error:
            return
        if outcome.policy is None:
            totals["truncated_answers"] += bool(call.output_truncated)
            return
        recorded_window = recorded.policy.context_window if recorded and recorded.policy else None
        totals["truncated_answers"] += call.is_cut_at(outcome.policy.output_cap)
        totals["over_window"] += self._windows.is_over(outcome.policy, call, recorded_window)


def _measure(call: StoredCall | None, outcome: Outcome, reuse: ReusablePrefixes) -> _MeasuredOutcome:
    """Return the outcome with its size and its reusable size. The bill is added later."""
    if outcome.draft is None:
        return _MeasuredOutcome(outcome)
    tip = outcome.draft.tip
    reusable_items = reuse.add(call, tip)
    return _MeasuredOutcome(
        outcome=outcome,
        tokens=outcome.selected_tokens(tip.depth),
        reusable_tokens=outcome.selected_tokens(reusable_items) if reusable_items else 0,
    )

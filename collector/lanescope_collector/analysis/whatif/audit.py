"""Checks that need candidates: which requests change most, and how good and how repeatable a selection is."""

from typing import Any

from lanescope.errors import LanescopeError
from lanescope.selection.allocation import allocate
from lanescope.selection.exact import solve_exact
from lanescope_collector.analysis.recorded import RecordedAllocation
from lanescope_collector.analysis.whatif.outcome import Outcome
from lanescope_collector.analysis.whatif.rerun import Decisions
from lanescope_collector.analysis.whatif.tally import MICROUNITS, MOST_CHANGED, ChangedRequest, Tally

REGRET_STATES = 20_000


def audit(tally: Tally, recorded: RecordedAllocation, old: Outcome, new: Outcome, solve_every: int) -> None:
    """Add one allocation's checks to `tally`. About one request in `solve_every` is also solved exactly."""
    assert old.decisions
    assert new.decisions
    facts = recorded.facts
    totals = tally.totals
    policy = new.decisions.policy
    if new.differs_from(old):
        _note_change(tally, recorded, old, new)
    if policy is recorded.policy:
        digest = None
        if not new.error:
            digest = allocate(policy, recorded.candidates, removed=recorded.extras.removed).manifest_sha256
        totals["same_policy"] += 1
        totals["reproduced"] += digest == facts["manifest_sha256"] and new.error == facts["error"]
    is_sampled = int(facts["allocation_id"], 16) % solve_every == 0
    if is_sampled and not new.error:
        try:
            regret = solve_exact(policy, recorded.candidates, max_states=REGRET_STATES).regret
        except LanescopeError:
            totals["too_large"] += 1
        else:
            totals.update(solved=1, regret=regret, with_regret=regret > 0)


def _note_change(tally: Tally, recorded: RecordedAllocation, old: Outcome, new: Outcome) -> None:
    """Add the request to the tally's list of the most changed, if it belongs there."""
    assert old.decisions
    assert new.decisions
    old_tokens = _sent_tokens(recorded, old.decisions)
    new_tokens = _sent_tokens(recorded, new.decisions)
    sizes = list(zip(recorded.candidates, old_tokens, new_tokens, strict=True))
    moved_tokens = sum(abs(after - before) for _, before, after in sizes)
    allocation_id = recorded.facts["allocation_id"]
    listed = tally.most_changed
    if any(change.allocation_id == allocation_id for change in listed):
        return
    if len(listed) == MOST_CHANGED and (moved_tokens, allocation_id) < listed[-1].sort_key():
        return
    row: dict[str, Any] = {
        "allocation_id": allocation_id,
        "trace_id": recorded.facts["trace_id"],
        "tokens_before": sum(old_tokens),
        "tokens_after": sum(new_tokens),
        "utility_change": (new.counts.get("utility", 0) - old.counts.get("utility", 0)) / MICROUNITS,
        "gained": [candidate.id for candidate, before, after in sizes if after > before],
        "lost": [candidate.id for candidate, before, after in sizes if after < before],
        "error": new.error,
    }
    tally.add_changed([ChangedRequest(moved_tokens, allocation_id, row)])


def _sent_tokens(recorded: RecordedAllocation, decisions: Decisions) -> list[int]:
    """Return the tokens that are sent of each candidate."""
    if not decisions.reasons:
        return [0] * len(recorded.candidates)
    return [
        0 if reason else tokens for reason, tokens in zip(decisions.reasons, decisions.tokens, strict=True)
    ]

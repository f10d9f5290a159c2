"""What only candidates can tell of a replay: which requests change most, and how good and repeatable a selection is."""

import heapq
from typing import Any

from lanescope.errors import LanescopeError
from lanescope.selection.allocation import allocate
from lanescope.selection.exact import solve_exact
from lanescope_collector.analysis.recorded import RecordedAllocation
from lanescope_collector.analysis.whatif.outcome import Outcome
from lanescope_collector.analysis.whatif.rerun import Decisions
from lanescope_collector.analysis.whatif.tally import MOST_CHANGED, Changed, Tally

REGRET_STATES = 20_000


def audit(tally: Tally, recorded: RecordedAllocation, old: Outcome, new: Outcome, stride: int) -> None:
    """One request in `stride` is also solved exactly."""
    assert old.decisions
    assert new.decisions
    facts = recorded.facts
    policy = new.decisions.policy
    if (old.identity, old.error) != (new.identity, new.error):
        _note_change(tally, recorded, old, new)
    if policy is recorded.policy:
        again = None
        if not new.error:
            again = allocate(policy, recorded.candidates, removed=recorded.extras.removed).manifest_sha256
        tally.totals["same_policy"] += 1
        tally.totals["reproduced"] += (again, new.error) == (facts["manifest_sha256"], facts["error"])
    if int(facts["allocation_id"], 16) % stride == 0 and not new.error:
        try:
            regret = solve_exact(policy, recorded.candidates, max_states=REGRET_STATES).regret
        except LanescopeError:
            tally.totals["too_large"] += 1
        else:
            tally.totals.update(solved=1, regret=regret, with_regret=regret > 0)


def _note_change(tally: Tally, recorded: RecordedAllocation, old: Outcome, new: Outcome) -> None:
    assert old.decisions
    assert new.decisions
    sizes = list(
        zip(recorded.candidates, _sent(recorded, old.decisions), _sent(recorded, new.decisions), strict=True)
    )
    moved = sum(abs(now - was) for _, was, now in sizes)
    name = recorded.facts["allocation_id"]
    changes = tally.most_changed
    is_listed = any(change.allocation_id == name for change in changes)
    if is_listed or (len(changes) == MOST_CHANGED and (moved, name) < changes[-1][:2]):
        return
    row: dict[str, Any] = {
        "allocation_id": name,
        "trace_id": recorded.facts["trace_id"],
        "tokens_before": sum(was for _, was, _ in sizes),
        "tokens_after": sum(now for _, _, now in sizes),
        "utility_change": (new.counts.get("utility", 0) - old.counts.get("utility", 0)) / 1e6,
        "gained": [candidate.id for candidate, was, now in sizes if now > was],
        "lost": [candidate.id for candidate, was, now in sizes if now < was],
        "error": new.error,
    }
    tally.most_changed = heapq.nlargest(
        MOST_CHANGED, [*changes, Changed(moved, name, row)], key=lambda each: each[:2]
    )


def _sent(recorded: RecordedAllocation, decisions: Decisions) -> list[int]:
    if not decisions.reasons:
        return [0] * len(recorded.candidates)
    return [
        0 if reason else tokens for reason, tokens in zip(decisions.reasons, decisions.tokens, strict=True)
    ]

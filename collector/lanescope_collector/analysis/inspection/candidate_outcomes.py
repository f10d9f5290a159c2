"""This module says in words what became of each candidate in one allocation, and why."""

from collections import Counter

from msgspec import Struct

from lanescope.selection.candidate import Candidate
from lanescope.selection.manifest import Decision, Manifest
from lanescope.selection.policy import Policy

MAX_CANDIDATES_NAMED = 4
# These are the outcomes of a candidate that is in the window in some form.
KEPT_OUTCOMES = ("sent", "shortened", "cleared")
_DROP_CAUSES = {
    "optional_item_limit": "max_optional_items had been reached",
    "item_too_large": "it is {shortfall:,} tokens over lanes.{lane}.max_item_tokens",
    "history_gap": "a newer turn did not fit, and the {lane} lane allows no gaps in the history",
    "below_min_utility": "its utility is under lanes.{lane}.min_utility",
    "duplicate": "the same content had already been offered",
    "overlap": "it overlaps a chunk that was already selected",
    "preflight_repair": "the compiled request was over a limit, and the repair removed it",
    "total_budget": "it needed {shortfall:,} more tokens than the window had left",
    "lane_budget": "it needed {shortfall:,} more tokens than the {lane} lane had left",
}


class CandidateOutcome(Struct, frozen=True):
    """This records the decision on a candidate, and the tokens left when it was considered."""

    turn: int  # Its rank, counted from 1.
    id: str
    lane: str
    required: bool
    priority: int
    tokens: int
    outcome: str  # sent, shortened, cleared, or the drop reason.
    total_left: int
    lane_left: int
    shortfall: int


def list_steps(policy: Policy, candidates: list[Candidate], manifest: Manifest) -> list[CandidateOutcome]:
    """Return each candidate's outcome, in the order in which the allocator considered them."""
    steps = []
    used_by_lane = Counter[str]()
    pairs = zip(candidates, manifest.decisions, strict=True)
    for candidate, decision in sorted(pairs, key=lambda pair: pair[1].turn):
        steps.append(
            CandidateOutcome(
                turn=decision.turn + 1,
                id=decision.id,
                lane=decision.lane,
                required=candidate.required,
                priority=candidate.priority,
                tokens=decision.tokens,
                outcome=_outcome(decision),
                total_left=manifest.input_capacity - used_by_lane.total(),
                lane_left=policy.lanes[decision.lane].max_tokens - used_by_lane[decision.lane],
                shortfall=decision.shortfall,
            )
        )
        # A candidate that a repair removed afterwards still took up space during selection.
        if decision.reason in (None, "preflight_repair"):
            used_by_lane[decision.lane] += decision.tokens
    return steps


def _outcome(decision: Decision) -> str:
    if decision.reason:
        return decision.reason
    if decision.cleared:
        return "cleared"
    if decision.form:
        return "shortened"
    return "sent"


def describe(
    policy: Policy, candidate: Candidate, steps: list[CandidateOutcome], *, applied: bool
) -> tuple[str, str]:
    """Return the candidate's fate, and a sentence that explains it.

    The fate is rejected, dropped, shortened, cleared or sent. `applied` says whether the model was
    really sent this selection.
    """
    step = next(step for step in steps if step.id == candidate.id)
    name = repr(candidate.id)
    full_tokens = candidate.token_count.tokens
    was = "was" if applied else "would have been"
    if step.outcome == "sent":
        sentence = f"{name} {was} sent whole ({full_tokens:,} tokens)."
        if applied:
            sentence += " The model had it."
        return "sent", sentence
    if step.outcome == "rejected":
        return "rejected", f"{name} was rejected by the application before selection."
    if step.outcome == "cleared":
        return (
            "cleared",
            f"{name} ({full_tokens:,} tokens) {was} cleared, with a {step.tokens:,}-token note in its place.",
        )
    if step.outcome == "shortened":
        cause = _why_shortened(policy, full_tokens, step, steps)
        return (
            "shortened",
            f"{name} {was} shortened from {full_tokens:,} tokens to {step.tokens:,}. {cause}".strip(),
        )
    cause = _why_dropped(policy, candidate, step, steps)
    return "dropped", f"{name} ({full_tokens:,} tokens) {was} dropped, {step.outcome}: {cause}".strip()


def _why_shortened(
    policy: Policy, full_tokens: int, step: CandidateOutcome, steps: list[CandidateOutcome]
) -> str:
    lane = policy.lanes[step.lane]
    if lane.max_item_tokens and full_tokens > lane.max_item_tokens:
        return f"Its full size is over lanes.{step.lane}.max_item_tokens ({lane.max_item_tokens:,})."
    if full_tokens > lane.max_tokens:
        return f"Its full size is over the limit of the entire lane ({lane.max_tokens:,} tokens)."
    only_lane_was_full = step.lane_left < full_tokens <= step.total_left
    return _what_used_the_space(step, steps, in_lane=only_lane_was_full)


def _why_dropped(
    policy: Policy, candidate: Candidate, step: CandidateOutcome, steps: list[CandidateOutcome]
) -> str:
    cause = _DROP_CAUSES[step.outcome].format(lane=step.lane, shortfall=step.shortfall)
    if step.outcome not in ("total_budget", "lane_budget"):
        return f"{cause}."
    limit = policy.lanes[step.lane].max_tokens
    sizes = [candidate.token_count.tokens, *(form.token_count.tokens for form in candidate.fallbacks)]
    if min(sizes) > limit:
        return f"{cause}. It is larger than the entire lane ({limit:,} tokens)."
    if not step.shortfall:
        cause = "the history's cut was rounded up to its eviction_step"
    return f"{cause}. {_what_used_the_space(step, steps, in_lane=step.outcome == 'lane_budget')}"


def _what_used_the_space(step: CandidateOutcome, steps: list[CandidateOutcome], *, in_lane: bool) -> str:
    """Return a sentence naming the largest candidates selected before this one, or "" if there are none."""
    earlier = [other for other in steps if other.turn < step.turn and other.outcome in KEPT_OUTCOMES]
    if in_lane:
        earlier = [other for other in earlier if other.lane == step.lane]
    if not earlier:
        return ""
    earlier.sort(key=lambda other: other.tokens, reverse=True)
    names = ", ".join(f"{other.id!r} ({other.tokens:,})" for other in earlier[:MAX_CANDIDATES_NAMED])
    if len(earlier) > MAX_CANDIDATES_NAMED:
        names += f" and {len(earlier) - MAX_CANDIDATES_NAMED} more"
    return f"The room went to {names}."

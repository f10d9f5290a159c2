"""What became of each candidate in one allocation, and why, in words."""

from collections import Counter

from msgspec import Struct

from lanescope.selection.candidate import Candidate
from lanescope.selection.manifest import Manifest
from lanescope.selection.policy import Policy

MAX_RIVALS = 4
_WHY = {
    "optional_item_limit": "max_optional_items had been reached",
    "item_too_large": "it is {shortfall:,} tokens over lanes.{lane}.max_item_tokens",
    "history_gap": "a newer turn did not fit, and the {lane} lane keeps an unbroken run",
    "below_min_utility": "its utility is under lanes.{lane}.min_utility",
    "duplicate": "the same content had already been offered",
    "overlap": "it overlaps a chunk that was already selected",
    "preflight_repair": "the compiled request was over a limit, and the repair removed it",
    "total_budget": "it needed {shortfall:,} more tokens than the window had left",
    "lane_budget": "it needed {shortfall:,} more tokens than the {lane} lane had left",
}


class CandidateOutcome(Struct, frozen=True):
    """A candidate at the moment that it was considered."""

    turn: int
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
    steps = []
    used = Counter[str]()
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
                outcome=decision.reason
                or ("cleared" if decision.cleared else "shortened" if decision.form else "sent"),
                total_left=manifest.input_capacity - used.total(),
                lane_left=policy.lanes[decision.lane].max_tokens - used[decision.lane],
                shortfall=decision.shortfall,
            )
        )
        if decision.reason in (None, "preflight_repair"):  # A repaired item held its room during selection.
            used[decision.lane] += decision.tokens
    return steps


def describe(
    policy: Policy, candidate: Candidate, steps: list[CandidateOutcome], *, applied: bool
) -> tuple[str, str]:
    """The candidate's fate (rejected, dropped, shortened, cleared or sent), and a sentence on it."""
    step = next(step for step in steps if step.id == candidate.id)
    name = repr(candidate.id)
    whole = candidate.token_count.tokens
    was = "was" if applied else "would have been"
    if step.outcome == "sent":
        return "sent", f"{name} {was} sent whole ({whole:,} tokens)." + " The model had it." * applied
    if step.outcome == "rejected":
        return "rejected", f"{name} was rejected by the application before selection."
    if step.outcome == "cleared":
        return (
            "cleared",
            f"{name} ({whole:,} tokens) {was} cleared, with a note of {step.tokens:,} in its place.",
        )
    if step.outcome == "shortened":
        cause = _why_shortened(policy, whole, step, steps)
        return (
            "shortened",
            f"{name} {was} shortened from {whole:,} tokens to {step.tokens:,}. {cause}".strip(),
        )
    cause = _why_dropped(policy, candidate, step, steps)
    return "dropped", f"{name} ({whole:,} tokens) {was} dropped, {step.outcome}: {cause}".strip()


def _why_shortened(policy: Policy, whole: int, step: CandidateOutcome, steps: list[CandidateOutcome]) -> str:
    lane = policy.lanes[step.lane]
    if lane.max_item_tokens and whole > lane.max_item_tokens:
        return f"Whole, it is over lanes.{step.lane}.max_item_tokens ({lane.max_item_tokens:,})."
    if whole > lane.max_tokens:
        return f"Whole, it is too big for even the empty lane ({lane.max_tokens:,})."
    return _took_the_room(step, steps, in_lane=step.lane_left < whole <= step.total_left)


def _why_dropped(
    policy: Policy, candidate: Candidate, step: CandidateOutcome, steps: list[CandidateOutcome]
) -> str:
    cause = _WHY[step.outcome].format(lane=step.lane, shortfall=step.shortfall)
    if step.outcome not in ("total_budget", "lane_budget"):
        return f"{cause}."
    limit = policy.lanes[step.lane].max_tokens
    sizes = [candidate.token_count.tokens, *(form.token_count.tokens for form in candidate.fallbacks)]
    if min(sizes) > limit:
        return f"{cause}. It is too big for even the empty lane ({limit:,})."
    if not step.shortfall:
        cause = "the history's cut was rounded up to its eviction_step"
    return f"{cause}. {_took_the_room(step, steps, in_lane=step.outcome == 'lane_budget')}"


def _took_the_room(step: CandidateOutcome, steps: list[CandidateOutcome], *, in_lane: bool) -> str:
    rivals = [
        each for each in steps if each.turn < step.turn and each.outcome in ("sent", "shortened", "cleared")
    ]
    if in_lane:
        rivals = [each for each in rivals if each.lane == step.lane]
    if not rivals:
        return ""
    rivals.sort(key=lambda each: -each.tokens)
    named = ", ".join(f"{each.id!r} ({each.tokens:,})" for each in rivals[:MAX_RIVALS])
    if len(rivals) > MAX_RIVALS:
        named += f" and {len(rivals) - MAX_RIVALS} more"
    return f"The room went to {named}."

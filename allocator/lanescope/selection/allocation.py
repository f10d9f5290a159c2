"""`allocate` and `verify`: check the candidates, select, and write the manifest."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from operator import attrgetter

from msgspec.structs import force_setattr

from lanescope.errors import InvalidInput, LanescopeError
from lanescope.selection.candidate import Candidate, check_count
from lanescope.selection.digests import digest
from lanescope.selection.greedy import select
from lanescope.selection.manifest import ALLOCATOR_RELEASE, HISTORY_RELEASE, Decision, Manifest
from lanescope.selection.policy import Policy
from lanescope.selection.totals import lane_totals
from lanescope.selection.units import Unit

# This is the `form` of a candidate that takes no fallback.
WHOLE = 0


def allocate(policy: Policy, candidates: Iterable[Candidate], *, removed: Collection[str] = ()) -> Manifest:
    """Choose what enters the window. The same inputs, in any order, give the same manifest.

    `removed` names optional candidates to take out afterwards, as a preflight repair does.
    """
    ordered = by_position(candidates)
    check_set(ordered)
    units, history = select(policy, ordered)
    if removed:
        drop_for_repair(units, set(removed))
    decisions = decide(ordered, units)
    kept = [
        (candidate, decision)
        for candidate, decision in zip(ordered, decisions, strict=True)
        if decision.reason is None
    ]
    selected_tokens = sum([decision.tokens for _, decision in kept])
    # The layout of these entries is part of `stable_prefix_sha256`.
    prefix = []
    prefix_tokens = 0
    for candidate, decision in kept:
        if candidate.placement != "stable_prefix":
            break
        form = candidate.form(decision.form)
        prefix.append((candidate.id, form.content_sha256, decision.tokens, form.token_count.counter_release))
        prefix_tokens += decision.tokens
    remaining = policy.input_capacity - selected_tokens
    manifest = Manifest(
        allocator_release=HISTORY_RELEASE if history else ALLOCATOR_RELEASE,
        policy_sha256=policy.sha256,
        candidate_set_sha256=digest(ordered),
        manifest_sha256="",
        input_capacity=policy.input_capacity,
        selected_tokens=selected_tokens,
        remaining_tokens=remaining,
        selected_utility=sum([candidate.utility_microunits for candidate, _ in kept]),
        stable_prefix_tokens=prefix_tokens,
        stable_prefix_sha256=digest(prefix),
        selected=tuple([decision.id for _, decision in kept]),
        decisions=decisions,
        lanes=lane_totals(policy, ordered, decisions, remaining),
        removed=tuple(sorted(set(removed))),
        history=history,
    )
    # The manifest's own digest is taken while that field is still empty.
    force_setattr(manifest, "manifest_sha256", digest(manifest))
    return manifest


def verify(policy: Policy, candidates: Iterable[Candidate], manifest: Manifest) -> None:
    """Raise `manifest_mismatch` unless allocating again gives exactly `manifest`."""
    fresh = allocate(policy, candidates, removed=manifest.removed)
    if fresh != manifest:
        fields = [name for name in fresh.__struct_fields__ if getattr(fresh, name) != getattr(manifest, name)]
        raise LanescopeError(
            "manifest_mismatch",
            f"the manifest differs from a fresh allocation in {', '.join(fields)}. "
            "It was altered, or made from another policy or other candidates.",
        )


def by_position(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Return the candidates sorted by position, after checking their number and their type."""
    listed = list(candidates)
    check_count(len(listed))
    distinct_types = set(map(type, listed))
    if not all(issubclass(kind, Candidate) for kind in distinct_types):
        raise InvalidInput("invalid_candidate", "every candidate must be a lanescope.Candidate.")
    listed.sort(key=attrgetter("original_position"))
    return listed


def decide(candidates: Sequence[Candidate], units: Sequence[Unit]) -> tuple[Decision, ...]:
    """Return one decision for each candidate, in the candidates' order."""
    decisions = {}
    for rank, unit in enumerate(units):
        is_sent_smaller = unit.reason is None and (unit.form or unit.forms)
        if is_sent_smaller:
            for member, form in zip(unit.members, unit.sent_forms(), strict=True):
                is_last_fallback = form > 0 and form == len(member.fallbacks)
                clears_when_old = member.step is not None and member.step.when_old == "cleared"
                decisions[member.id] = Decision(
                    id=member.id,
                    lane=member.lane,
                    tokens=member.form(form).token_count.tokens,
                    reason=None,
                    shortfall=unit.shortfall,
                    form=form,
                    turn=rank,
                    cleared=is_last_fallback and clears_when_old,
                )
        else:
            # Nearly every candidate comes this way, and positional arguments are faster.
            for member in unit.members:
                decisions[member.id] = Decision(
                    member.id,
                    member.lane,
                    member.token_count.tokens,
                    unit.reason,
                    unit.shortfall,
                    WHOLE,
                    rank,
                )
    return tuple([decisions[candidate.id] for candidate in candidates])


def check_set(candidates: Sequence[Candidate]) -> None:
    """Raise unless the candidates, which are sorted by position, are consistent with each other."""
    ids = [candidate.id for candidate in candidates]
    if len(set(ids)) < len(ids):
        repeated, _ = Counter(ids).most_common(1)[0]
        raise LanescopeError("duplicate_candidate_id", f"id {repeated!r} is used twice. Give each its own.")
    for earlier, later in pairwise(candidates):
        if earlier.original_position == later.original_position:
            message = (
                f"{earlier.id!r} and {later.id!r} both have position {later.original_position}. Move one."
            )
            raise LanescopeError("duplicate_position", message)
        if later.placement == "stable_prefix" and earlier.placement == "variable_body":
            raise LanescopeError(
                "placement_order",
                f"stable candidate {later.id!r} comes after variable candidate {earlier.id!r}. "
                "Move it earlier, or place it in variable_body.",
            )
    for candidate in candidates:
        counts_match = candidate.content_sha256 == candidate.token_count.counted_content_sha256
        for form in candidate.fallbacks:
            if form.content_sha256 != form.token_count.counted_content_sha256:
                counts_match = False
        if not counts_match:
            message = f"the count for {candidate.id!r} was made from different content. Count it again."
            raise LanescopeError("count_content_mismatch", message)


def drop_for_repair(units: list[Unit], ids: set[str]) -> None:
    """Drop every selected unit that holds one of these ids, as a preflight repair."""
    for unit in units:
        if unit.reason is None and any(member.id in ids for member in unit.members):
            if unit.required:
                raise InvalidInput(
                    "invalid_candidate", f"{unit.members[0].id!r} is required and cannot be removed."
                )
            unit.reason = "preflight_repair"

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


def allocate(policy: Policy, candidates: Iterable[Candidate], *, removed: Collection[str] = ()) -> Manifest:
    """Choose what enters the window. The same inputs, in any order, give the same manifest.

    `removed` names optional candidates to take out afterwards, as a preflight repair does.
    """
    ordered = by_position(candidates)
    check_set(ordered)
    units, history = select(policy, ordered)
    if removed:
        remove(units, set(removed))
    decisions = decide(ordered, units)
    kept = [pair for pair in zip(ordered, decisions, strict=True) if pair[1].reason is None]
    selected_tokens = sum([decision.tokens for _, decision in kept])
    prefix = []
    for candidate, decision in kept:
        if candidate.placement != "stable_prefix":
            break
        form = candidate.form(decision.form)
        prefix.append((candidate.id, form.content_sha256, decision.tokens, form.token_count.counter_release))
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
        stable_prefix_tokens=sum([item[2] for item in prefix]),
        stable_prefix_sha256=digest(prefix),
        selected=tuple([decision.id for _, decision in kept]),
        decisions=decisions,
        lanes=lane_totals(policy, ordered, decisions, remaining),
        removed=tuple(sorted(set(removed))),
        history=history,
    )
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
    listed = list(candidates)
    check_count(len(listed))
    if not all(issubclass(kind, Candidate) for kind in set(map(type, listed))):
        raise InvalidInput("invalid_candidate", "every candidate must be a lanescope.Candidate.")
    listed.sort(key=attrgetter("original_position"))
    return listed


def decide(candidates: Sequence[Candidate], units: Sequence[Unit]) -> tuple[Decision, ...]:
    """One decision for each candidate, in the candidates' order."""
    decisions = {}
    for rank, unit in enumerate(units):
        if unit.reason is None and (unit.form or unit.forms):
            for member, form in zip(unit.members, unit.sent_forms(), strict=True):
                tokens = member.form(form).token_count.tokens
                cleared = 0 < form == len(member.fallbacks) and bool(
                    member.step and member.step.when_old == "cleared"
                )
                decisions[member.id] = Decision(
                    member.id, member.lane, tokens, None, unit.shortfall, form, rank, cleared
                )
            continue
        for member in unit.members:
            decisions[member.id] = Decision(
                member.id, member.lane, member.token_count.tokens, unit.reason, unit.shortfall, 0, rank
            )
    return tuple([decisions[candidate.id] for candidate in candidates])


def check_set(candidates: Sequence[Candidate]) -> None:
    ids = [candidate.id for candidate in candidates]
    if len(set(ids)) < len(ids):
        repeated = Counter(ids).most_common(1)[0][0]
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
        if candidate.content_sha256 != candidate.token_count.counted_content_sha256 or (
            candidate.fallbacks
            and any(
                form.content_sha256 != form.token_count.counted_content_sha256 for form in candidate.fallbacks
            )
        ):
            message = f"the count for {candidate.id!r} is of other content. Count it again."
            raise LanescopeError("count_content_mismatch", message)


def remove(units: list[Unit], ids: set[str]) -> None:
    for unit in units:
        if unit.reason is None and any(member.id in ids for member in unit.members):
            if unit.required:
                raise InvalidInput(
                    "invalid_candidate", f"{unit.members[0].id!r} is required and cannot be removed."
                )
            unit.reason = "preflight_repair"

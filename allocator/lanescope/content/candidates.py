"""Makes the candidate for a tool, an instruction or a message, from its count."""

from collections.abc import Sequence
from functools import lru_cache

from msgspec.structs import replace

from lanescope.content.receipts import CountedContent
from lanescope.prompts.itemizer import safe_name
from lanescope.selection.candidate import Candidate, Form, FormKind, Step, StepKind
from lanescope.selection.digests import digest
from lanescope.vocabulary import Lane

# The stable prefix ranks first, so that a large retrieval cannot cost the cache.
PRIORITY = {
    "instructions": 1000,
    "tools": 900,
    "demonstrations": 800,
    "current": 700,
    "evidence": 600,
    "history": 500,
    "memory": 400,
}
DEFAULT_UTILITY = 500_000  # The utility of content that has no score, in millionths.


# A history repeats from one request to the next, and so do its candidates.
@lru_cache(maxsize=4096)
def instruction_candidate(
    counted: CountedContent,
    name: str,
    lane: Lane,
    stable: bool,
    required: bool,
    position: int,
    group: str | None,
) -> Candidate:
    """Return the candidate for a tool, an instruction or a demonstration."""
    return Candidate(
        id=name,
        lane=lane,
        trust="instruction",
        placement="stable_prefix" if stable else "variable_body",
        required=required,
        priority=PRIORITY[lane],
        utility_microunits=DEFAULT_UTILITY,
        original_position=position,
        content_sha256=counted.receipt.counted_content_sha256,
        provenance_sha256=digest([lane, name]),
        token_count=counted.receipt,
        group=group,
        modality=counted.modality,
    )


@lru_cache(maxsize=32_768)
def message_candidate(
    counted: CountedContent,
    index: int,
    position: int,
    step_number: int,
    group_start: int | None,
    priority: int,
    required: bool,
    pinned: bool,
    ignored: bool,
    answered_tools: tuple[str, ...],
    forms: tuple[tuple[CountedContent, FormKind | None], ...],
) -> Candidate:
    """Return the candidate for the message at `index` in the history.

    `group_start` is the index of its step's first message, if the step has several. A message that is `ignored`
    by the provider counts as no tokens.
    """
    name = f"turn:{index}"
    content_sha256 = counted.receipt.counted_content_sha256
    if counted.calls:
        call_ids, tools = zip(*counted.calls, strict=True)
    else:
        call_ids = counted.results
        tools = answered_tools
    kind: StepKind
    if counted.results:
        kind = "tool_result"
    elif counted.calls:
        kind = "tool_call"
    elif counted.role == "user":
        kind = "user"
    else:
        kind = "assistant"
    step = Step(
        number=step_number,
        kind=kind,
        tools=_safe_names(tools),
        call_ids=_safe_names(call_ids),
        speaks=bool(counted.results) and counted.speaks,
        pinned=pinned,
        when_old=forms[-1][1] if forms else None,
    )
    fallbacks = tuple(
        Form(
            content_sha256=form.receipt.counted_content_sha256,
            provenance_sha256=content_sha256,
            token_count=form.receipt,
        )
        for form, _ in forms
    )
    return Candidate(
        id=name,
        lane="conversation",
        trust="untrusted" if counted.results else "user",
        placement="variable_body",
        required=required,
        priority=priority,
        utility_microunits=DEFAULT_UTILITY,
        original_position=position,
        content_sha256=content_sha256,
        provenance_sha256=digest(["conversation", name]),
        token_count=replace(counted.receipt, tokens=0) if ignored else counted.receipt,
        group=None if group_start is None else f"turn:{group_start}",
        fallbacks=fallbacks,
        modality=counted.modality,
        step=step,
    )


def _safe_names(values: Sequence[str]) -> tuple[str, ...]:
    return tuple([safe_name(value) or "?" for value in values])

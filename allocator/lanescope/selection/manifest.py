"""A manifest: the record of one selection."""

from typing import Any, Self

import msgspec
from msgspec import Struct

from lanescope.host import files
from lanescope.vocabulary import Lane, Reason

# Any change to what is selected or hashed needs a new release, with these kept for old manifests.
ALLOCATOR_RELEASE = "greedy-1"
# This release applies when any candidate has a `step`.
HISTORY_RELEASE = "greedy-2"


class Decision(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """What became of one candidate.

    id: The candidate's id.
    lane: The candidate's lane.
    tokens: The size of the form that was sent, or of the whole candidate if it was dropped.
    reason: Why it was dropped, or None if it was selected.
    shortfall: The tokens by which it missed the limit that dropped it.
    form: 0 for the whole, 1 for the first fallback, and so on.
    turn: Its rank, which is its place in the order in which candidates were considered.
    cleared: Whether a note was sent in place of its content.
    """

    id: str
    lane: Lane
    tokens: int
    reason: Reason | None
    shortfall: int
    form: int
    turn: int
    cleared: bool = False


class HistoryCut(Struct, frozen=True, forbid_unknown_fields=True):
    """Where a history was cut, in step numbers.

    cut: Earlier steps are dropped, except pinned ones and the question that the kept steps answer.
    shrunk: Earlier steps are cleared, summarised or shortened, where they have such a form.
    shrunk_before: The value of `shrunk` on the call before this one.
    stand_in_tokens: The room kept for a marker or summary of the dropped steps.
    """

    cut: int
    shrunk: int
    shrunk_before: int
    stand_in_tokens: int


class LaneUsage(Struct, frozen=True, forbid_unknown_fields=True, gc=False):
    """One lane's totals. docs/concepts.md defines them."""

    max_tokens: int
    candidates: int
    offered_tokens: int
    selected_tokens: int
    stranded_tokens: int
    oversized_tokens: int
    repeated_tokens: int
    starved: bool


class Manifest(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """What entered the window, what did not, and why.

    `selected` holds ids in the order in which they are rendered, and `decisions` is sorted by position. `removed`
    holds the ids that a preflight repair took out.
    """

    allocator_release: str
    policy_sha256: str
    candidate_set_sha256: str
    manifest_sha256: str
    input_capacity: int
    selected_tokens: int
    remaining_tokens: int
    selected_utility: int
    stable_prefix_tokens: int
    stable_prefix_sha256: str
    selected: tuple[str, ...]
    decisions: tuple[Decision, ...]
    lanes: dict[Lane, LaneUsage]
    removed: tuple[str, ...] = ()
    history: HistoryCut | None = None

    @classmethod
    def load(cls, path: files.StrPath) -> Self:
        return files.load(path, cls, "manifest_mismatch")

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode()

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return document

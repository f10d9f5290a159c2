"""A manifest: the record of one selection."""

from typing import Any, Self

import msgspec
from msgspec import Struct

from lanescope.host import files
from lanescope.vocabulary import Lane, Reason

# Any change to what is selected or hashed needs a new release, with these kept for old manifests.
ALLOCATOR_RELEASE = "greedy-1"
HISTORY_RELEASE = "greedy-2"  # For candidates with steps, which the first release did not have.


class Decision(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """What became of one candidate."""

    id: str
    lane: Lane
    tokens: int  # Of the form that was sent; of the whole if it was dropped.
    reason: Reason | None
    shortfall: int  # How many tokens the broken limit lacked.
    form: int  # 0 for the whole, 1 for the first fallback, and so on.
    turn: int  # Its place in the order of consideration.
    cleared: bool = False  # The form that was sent is a note in place of its content.


class HistoryCut(Struct, frozen=True, forbid_unknown_fields=True):
    """Where a history was cut, in step numbers."""

    cut: int  # Earlier steps are dropped, but for pinned ones and the question that they answer.
    shrunk: int  # Earlier steps are cleared, summarised or shortened, where they have such a form.
    shrunk_before: int  # The same, on the call before this one.
    stand_in_tokens: int  # Room that is kept for a marker or summary.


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
    """What entered the window, what did not, and why."""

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
    selected: tuple[str, ...]  # Ids, in render order.
    decisions: tuple[Decision, ...]  # By position.
    lanes: dict[Lane, LaneUsage]
    removed: tuple[str, ...] = ()  # What a preflight repair took out.
    history: HistoryCut | None = None

    @classmethod
    def load(cls, path: files.StrPath) -> Self:
        return files.load(path, cls, "manifest_mismatch")

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode()

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return document

"""What an allocation adds to a call: its items, where it sent none, and the candidate to blame for a miss."""

from collections.abc import Iterable

import pyarrow as pa
from msgspec import Struct

from lanescope.prompts.items import Item, Kind
from lanescope.prompts.misses import Suspect, blame
from lanescope.prompts.tree import Node
from lanescope.telemetry.detail import SELECTED
from lanescope.vocabulary import LANES
from lanescope_collector.calls.record import StoredCall
from lanescope_collector.derived.queries import render
from lanescope_collector.store.reader import Reader

_CONVERSATION = LANES.index("conversation")
# A candidate is a whole message of any role, so only some lanes tell its kind.
_KINDS: dict[str, Kind] = {"tools": "tool_schema", "instructions": "system", "demonstrations": "system"}

# How long before its call an allocation is looked for. Nearly all are found by the first, which reads far less.
_LEADS_MS = (2_000, 3_600_000)


class StoredSelection(Struct, gc=False):
    """One allocation's candidates, by position."""

    ids: list[str]
    reasons: list[int]
    forms: list[int]
    lanes: list[int]
    stable: list[int]
    required: list[int]
    tokens: list[int]
    digests: list[int]

    def sent(self) -> list[int]:
        return [index for index, reason in enumerate(self.reasons) if reason == SELECTED]

    def suspects(self, indexes: list[int], other: "StoredSelection") -> list[Suspect]:
        """Return these candidates as suspects. The first also reflects how the `other` selection treated it."""
        suspects = [Suspect(self.digests[index], self.role(index)) for index in indexes]
        first = indexes[0]
        if self.ids[first] in other.ids:
            there = other.ids.index(self.ids[first])
            was_cut = other.reasons[there] != SELECTED or other.forms[there] != self.forms[first]
            # A question is required when it is asked, and is history from then on.
            role = "history" if other.role(there) == "history" else self.role(first)
            suspects[0] = Suspect(self.digests[first], role, was_cut)
        return suspects

    def role(self, index: int) -> str:
        if self.stable[index]:
            return "stable"
        if self.lanes[index] == _CONVERSATION and not self.required[index]:
            return "history"
        return "variable"


class Culprit(Struct, frozen=True):
    """The candidate that caused a cache miss."""

    cause: str
    candidate_id: str
    role: str


class StoredSelections:
    """Loads and keeps the candidates of allocations. `prompt` and `culprit` see only what `load` has read."""

    def __init__(
        self, reader: Reader, found: dict[str | None, StoredSelection], nodes: dict[int, Node]
    ) -> None:
        """It adds what it reads to `found`, by allocation, and the nodes that it makes to `nodes`."""
        self._reader = reader
        self._found = found
        self._nodes = nodes

    def load(self, calls: Iterable[StoredCall]) -> None:
        wanted = [call for call in calls if call.allocation_id]
        for lead_ms in _LEADS_MS:
            wanted = [call for call in wanted if call.allocation_id not in self._found]
            if not wanted:
                return
            times = [call.time_ms for call in wanted]
            ids = [call.allocation_id for call in wanted]
            query = render("candidates", (min(times) - lead_ms, max(times)), ids=ids)
            for batch in self._reader.batches(query, size=2048):
                self._keep(batch)

    def prompt(self, call: StoredCall) -> Node | None:
        """Return the last node of a prompt made of the candidates that were sent.

        Nodes match by content, since the ids in a history are only positions.
        """
        selection = self._found.get(call.allocation_id)
        if selection is None:
            return None
        tip = None
        key = 0
        for index in selection.sent():
            digest = selection.digests[index]
            tokens = selection.tokens[index]
            kind = _KINDS.get(LANES[selection.lanes[index]], "other")
            tool = selection.ids[index].removeprefix("tool:") if kind == "tool_schema" else None
            # Two calls can count one content differently. Their nodes then have one id, but are not shared.
            key = hash((key, digest, tokens, kind, tool))
            node = self._nodes.get(key)
            if node is None:
                node_id = hash((tip.id if tip else 0, digest))
                node = Node(tip, Item(kind, digest, tokens, tool), node_id)
                self._nodes[key] = node
            tip = node
        return tip

    def culprit(self, call: StoredCall, baseline: StoredCall) -> Culprit | None:
        """Return the first candidate that differs, if the candidates of both calls are on record."""
        now = self._found.get(call.allocation_id)
        before = self._found.get(baseline.allocation_id)
        if now is None or before is None:
            return None
        ours = now.sent()
        theirs = before.sent()
        for position, (our_index, their_index) in enumerate(zip(ours, theirs, strict=False)):
            if now.digests[our_index] == before.digests[their_index]:
                continue
            old = before.suspects(theirs[position:], now)
            new = now.suspects(ours[position:], before)
            cause, suspect = blame(old, new)
            candidate_id = before.ids[their_index] if suspect is old[0] else now.ids[our_index]
            return Culprit(cause=cause, candidate_id=candidate_id, role=suspect.role)
        return None

    def _keep(self, batch: pa.RecordBatch) -> None:
        for name, *lists in zip(*batch.to_pydict().values(), strict=True):
            lengths = {len(values) for values in lists}
            if len(lengths) == 1:
                self._found[name] = StoredSelection(*lists)

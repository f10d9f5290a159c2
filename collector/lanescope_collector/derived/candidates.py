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
        """The first is described by how the `other` selection treated it too."""
        suspects = [Suspect(self.digests[index], self.role(index)) for index in indexes]
        first = indexes[0]
        if self.ids[first] in other.ids:
            there = other.ids.index(self.ids[first])
            was_cut = other.reasons[there] != SELECTED or other.forms[there] != self.forms[first]
            # A question is required when it is asked, and is history from then on.
            role = "history" if "history" in (self.role(first), other.role(there)) else self.role(first)
            suspects[0] = Suspect(self.digests[first], role, was_cut)
        return suspects

    def role(self, index: int) -> str:
        if self.stable[index]:
            return "stable"
        return "history" if self.lanes[index] == _CONVERSATION and not self.required[index] else "variable"


class StoredSelections:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._found: dict[str | None, StoredSelection] = {}
        self._nodes: dict[tuple[int, int], Node] = {}

    def load(self, calls: Iterable[StoredCall]) -> None:
        wanted = [call for call in calls if call.allocation_id and call.allocation_id not in self._found]
        if not wanted:
            return
        times = [call.time_ms for call in wanted]
        ids = [call.allocation_id for call in wanted]
        for batch in self._reader.batches(
            render("candidates", (min(times) - 3_600_000, max(times)), ids=ids), 2048
        ):
            self._keep(batch)

    def prompt(self, call: StoredCall) -> Node | None:
        """The candidates that were sent, as items. They match by content, since a history's ids are its positions."""
        selection = self._found.get(call.allocation_id)
        tip = None
        for index in selection.sent() if selection else ():
            assert selection
            key = (tip.id if tip else 0, selection.digests[index])
            if (node := self._nodes.get(key)) is None:
                kind = _KINDS.get(LANES[selection.lanes[index]], "other")
                tool = selection.ids[index].removeprefix("tool:") if kind == "tool_schema" else None
                node = self._nodes[key] = Node(
                    tip, Item(kind, key[1], selection.tokens[index], tool), hash(key)
                )
            tip = node
        return tip

    def culprit(self, call: StoredCall, baseline: StoredCall) -> tuple[str, str, str] | None:
        """The cause, id and role of the first candidate that differs, if both calls have theirs on record."""
        now = self._found.get(call.allocation_id)
        before = self._found.get(baseline.allocation_id)
        if now is None or before is None:
            return None
        ours = now.sent()
        theirs = before.sent()
        pairs = zip(ours, theirs, strict=False)
        if (
            pair := next((each for each in pairs if now.digests[each[0]] != before.digests[each[1]]), None)
        ) is None:
            return None
        start = ours.index(pair[0])
        old = before.suspects(theirs[start:], now)
        new = now.suspects(ours[start:], before)
        cause, culprit = blame(old, new)
        return cause, before.ids[pair[1]] if culprit is old[0] else now.ids[pair[0]], culprit.role

    def _keep(self, batch: pa.RecordBatch) -> None:
        for name, *lists in zip(*batch.to_pydict().values(), strict=True):
            if len(set(map(len, lists))) == 1:
                self._found[name] = StoredSelection(*lists)

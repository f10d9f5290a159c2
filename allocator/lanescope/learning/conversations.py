"""What a Budgeter remembers of each conversation's last call: its count, and where its history was cut."""

from collections import OrderedDict
from collections.abc import Sequence

from msgspec import Struct

from lanescope.content.receipts import CountedContent
from lanescope.counters.calibration import Calibration, ProviderCount
from lanescope.host import forks
from lanescope.telemetry.allocations import Origin

MAX_REMEMBERED = 20_000
MAX_CUT_POINTS = 4
ROOM_TOLERANCE = 0.02  # Instructions that change by a few words leave a conversation the same room.


class CutPoint(Struct, frozen=True):
    room: int  # The tokens that the limits, the tools and the instructions left for the rest.
    cut: int
    shrunk: int


class LastCall(Struct, frozen=True):
    count: ProviderCount | None = None
    belief: Calibration | None = None  # What this conversation's own counts have taught.
    cut_points: tuple[CutPoint, ...] = ()

    def cut_point(self, room: int) -> CutPoint:
        """How far the history has been cut. A cut that a smaller room forced does not bind a call with more."""
        binding = [point for point in self.cut_points if point.room >= room * (1 - ROOM_TOLERANCE)]
        return CutPoint(
            room=room,
            cut=max((point.cut for point in binding), default=0),
            shrunk=max((point.shrunk for point in binding), default=0),
        )

    def with_cut_point(self, new: CutPoint) -> tuple[CutPoint, ...]:
        others = [
            point for point in self.cut_points if abs(point.room - new.room) > ROOM_TOLERANCE * new.room
        ]
        return (*others, new)[-MAX_CUT_POINTS:]


class HistoryKeys(Struct, frozen=True):
    """Where a call is remembered."""

    whole: int  # Of its history.
    continues: int | None  # Of the earlier call whose history it begins with.
    name: int | None  # Of its conversation's name, whatever the history.


class Conversations:
    """A call is found by its tenant, conversation, model and whole history, and only by a call that continues it.

    So side calls, forks, and other tenants with the same text never take each other's place.
    """

    def __init__(self) -> None:
        self._calls: OrderedDict[int, LastCall] = OrderedDict()
        self._lock = forks.Lock()

    def find(
        self, origin: Origin, messages: Sequence[CountedContent], prefix_tokens: int
    ) -> tuple[HistoryKeys, LastCall]:
        owner = hash((origin.tenant, origin.conversation, origin.model))
        name = owner if origin.conversation else None
        prefixes = []
        whole = owner
        is_distinct = name is not None
        for message in messages:
            if message.role == "system":  # Instructions often hold the time, or other things that change.
                continue
            whole = hash((whole, message.identity))
            # Many conversations open alike, so until an answer the size of the tools and instructions counts too.
            is_distinct = is_distinct or message.role != "user"
            prefixes.append(whole if is_distinct else hash((whole, prefix_tokens)))
        whole = prefixes[-1] if prefixes else whole
        for prefix in reversed(prefixes):
            if last := self._calls.get(prefix):
                return HistoryKeys(whole, prefix, name), last
        return HistoryKeys(whole, None, name), self._calls.get(owner) or LastCall()

    def keep(self, keys: HistoryKeys, call: LastCall) -> None:
        with self._lock:
            if keys.continues is not None and keys.continues in self._calls:
                # A retry or a fork may still need the earlier call, but it is the first to be forgotten.
                self._calls.move_to_end(keys.continues, last=False)
            self._put(keys.whole, call)
            # After the application edits its history the count still holds, unless it held something of unknown size.
            if keys.name is not None and call.count and not call.count.load.unmeasured:
                self._put(keys.name, LastCall(call.count, call.belief))

    def _put(self, key: int, call: LastCall) -> None:
        self._calls[key] = call
        self._calls.move_to_end(key)
        if len(self._calls) > MAX_REMEMBERED:
            self._calls.popitem(last=False)

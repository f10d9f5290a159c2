"""What a Budgeter remembers of each conversation's last call: its count, and where its history was cut."""

from collections import OrderedDict
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from lanescope.content.receipts import CountedContent
from lanescope.counters.calibration import Calibration, ProviderCount
from lanescope.host import forks
from lanescope.telemetry.allocations import Origin

MAX_REMEMBERED_CALLS = 20_000
MAX_CUT_POINTS = 4
# Two rooms within this share of each other count as equal, because instructions often change by a few words.
ROOM_TOLERANCE = 0.02


class CutPoint(Struct, frozen=True):
    """How far a history was cut and cleared on a call that had `room` tokens for it."""

    room: int  # The input limit, less the tools, instructions and demonstrations.
    cut: int  # Steps before this one were dropped.
    shrunk: int  # Steps before this one were cleared, summarised or shortened.


class LastCall(Struct, frozen=True):
    """What a conversation's latest call passes on to its next one."""

    count: ProviderCount | None = None
    calibration: Calibration | None = None  # Learned from this conversation's own counts.
    cut_points: tuple[CutPoint, ...] = ()  # One for each recent amount of room, oldest first.

    def cut_point(self, room: int) -> CutPoint:
        """Return the cut from which a call with `room` tokens starts.

        Cuts made with less room are ignored, because this call may be able to send what they dropped.
        """
        least_room = room * (1 - ROOM_TOLERANCE)
        applicable = [point for point in self.cut_points if point.room >= least_room]
        return CutPoint(
            room=room,
            cut=max((point.cut for point in applicable), default=0),
            shrunk=max((point.shrunk for point in applicable), default=0),
        )

    def with_cut_point(self, new: CutPoint) -> "LastCall":
        """Return a copy in which `new` replaces any cut point that had about the same room."""
        tolerance = ROOM_TOLERANCE * new.room
        points = [point for point in self.cut_points if abs(point.room - new.room) > tolerance]
        points.append(new)
        return replace(self, cut_points=tuple(points[-MAX_CUT_POINTS:]))


class HistoryKeys(Struct, frozen=True):
    """The hashes under which `Conversations` stores a call."""

    history: int  # The key of this call's whole history.
    previous_call: int | None  # The key of the earlier call that this one continues, if one was found.
    conversation: int | None  # The key of the conversation's name, if it has one.


class Conversations:
    """Remembers recent calls, so that each new call can find the one that it continues.

    A call is stored under a hash of its tenant, conversation, model and whole history. Only a call whose history
    starts with that one finds it, so side calls, forks and other tenants never overwrite each other. A named
    conversation also has a fallback entry, which holds its latest count but no cut points.
    """

    def __init__(self) -> None:
        self._calls: OrderedDict[int, LastCall] = OrderedDict()
        self._lock = forks.Lock()

    def find(
        self, origin: Origin, messages: Sequence[CountedContent], prefix_tokens: int
    ) -> tuple[HistoryKeys, LastCall]:
        """Return the keys for a new call, and the call that it continues. That is empty if none is known."""
        owner_key = hash((origin.tenant, origin.conversation, origin.model))
        conversation_key = owner_key if origin.conversation else None
        prefix_keys = _prefix_keys(owner_key, messages, prefix_tokens, is_named=conversation_key is not None)
        history_key = prefix_keys[-1] if prefix_keys else owner_key
        for key in reversed(prefix_keys):
            if last_call := self._calls.get(key):
                return HistoryKeys(
                    history=history_key, previous_call=key, conversation=conversation_key
                ), last_call
        keys = HistoryKeys(history=history_key, previous_call=None, conversation=conversation_key)
        return keys, self._calls.get(owner_key) or LastCall()

    def remember(self, keys: HistoryKeys, call: LastCall) -> None:
        """Store a finished call under the keys that `find` returned for it."""
        with self._lock:
            if keys.previous_call is not None and keys.previous_call in self._calls:
                # A retry or a fork may still need the earlier call, so it stays, but is the first to be evicted.
                self._calls.move_to_end(keys.previous_call, last=False)
            self._put(keys.history, call)
            # If the application edits its history, no prefix will match. The count is still useful then,
            # unless it included something of unknown size.
            if keys.conversation is not None and call.count and not call.count.size.unmeasured:
                self._put(keys.conversation, LastCall(count=call.count, calibration=call.calibration))

    def _put(self, key: int, call: LastCall) -> None:
        self._calls[key] = call
        self._calls.move_to_end(key)
        if len(self._calls) > MAX_REMEMBERED_CALLS:
            self._calls.popitem(last=False)


def _prefix_keys(
    owner_key: int, messages: Sequence[CountedContent], prefix_tokens: int, *, is_named: bool
) -> list[int]:
    """Return a key for each prefix of the history, shortest first."""
    keys = []
    running_hash = owner_key
    is_distinctive = is_named
    for message in messages:
        # Instructions are left out, because they often hold something that changes, such as the time.
        if message.role == "system":
            continue
        running_hash = hash((running_hash, message.identity))
        if message.role != "user":
            is_distinctive = True
        if is_distinctive:
            keys.append(running_hash)
        else:
            # Many unnamed conversations open with the same words. Until the first answer, the size of the
            # tools and instructions helps to tell them apart.
            keys.append(hash((running_hash, prefix_tokens)))
    return keys

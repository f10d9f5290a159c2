"""Goes through one thread's calls in order, to find what each call's items add to it and what each item has cost."""

from bisect import bisect_right
from collections import deque
from collections.abc import Sequence
from operator import attrgetter

import numpy as np
import pyarrow as pa
from msgspec import Struct

from lanescope.models.cost import bands
from lanescope.models.rules import Models
from lanescope.prompts.slots import ItemUsage, PromptSizes
from lanescope.prompts.window import Window
from lanescope_collector.calls.caches import route_of
from lanescope_collector.calls.record import StoredCall
from lanescope_collector.derived.cache_misses import OldBaselines, Row
from lanescope_collector.derived.savings import UnsentPricer
from lanescope_collector.store import schema

CHECKPOINTS = 2  # A call that comes later than this many rounds of its thread has it walked from the start.
# These take about as much memory as this many items.
_EMPTY_WALK_SIZE = 10
_PRICED_CALL_SIZE = 3


class WalkedCall(Struct, eq=False):
    """A call that has items, with what the walk of its thread found."""

    call: StoredCall
    columns: Row | None = None  # None until its thread is walked.
    sizes: PromptSizes | None = None  # None, too, if its input was not counted.


def sending_order(call: StoredCall) -> tuple[int, str, str]:
    """Return a key that sorts calls in the order that they were sent. No two calls have the same."""
    return call.start_ns, call.call_id, call.trace_id


class _Checkpoint(Struct):
    """A thread's window as it was after the call `last`."""

    window: Window
    last: StoredCall
    next_ms: int  # The time of the call that followed.


class ThreadWalk:
    """The state of one thread after its calls so far, from which later calls can go on.

    Invariant: the window holds every call of the thread up to `last`, in the order that they were sent.
    """

    def __init__(self, models: Models, first: WalkedCall, *, has_unsent: bool) -> None:
        """Begin with a thread's first call. `has_unsent` says whether any of its calls has an unsent prompt."""
        self._window = Window()
        self._checkpoints = deque[_Checkpoint](maxlen=CHECKPOINTS)
        self._pricer = UnsentPricer(models) if has_unsent else None
        self._pricer_size = 0
        self.began_ns = first.call.start_ns
        self.last = first.call
        self.old_baselines = OldBaselines()  # Of its calls that are no longer recent.
        self.add(first)

    @property
    def size(self) -> int:
        """Return roughly the memory that it holds, in items."""
        return _EMPTY_WALK_SIZE + self._window.item_count + self._pricer_size

    def rewind(
        self, before: Sequence[WalkedCall], now: Sequence[WalkedCall], first_ms: int, known_from_ms: int
    ) -> bool:
        """Go back to the latest state that still holds, and return False if there is none.

        The thread's calls from `first_ms` on were `before`, and are `now`. Those that are unchanged keep their results.
        Only calls from `known_from_ms` on are at hand to be walked again.
        """
        if not self._pricer and any(walked.call.unsent for walked in now):
            return False
        is_last_replaced = bool(before) and before[-1].call.key == self.last.key
        if self.last.time_ms >= first_ms and not is_last_replaced:
            return False  # The thread has calls after the range, which are not at hand.
        unchanged = 0
        for old, new in zip(before, now, strict=False):
            if old.columns is None or self._facts(old.call) != self._facts(new.call):
                break
            new.columns = old.columns
            new.sizes = old.sizes
            unchanged += 1
        if unchanged == len(before):
            return True

        differing = [before[unchanged], *now[unchanged : unchanged + 1]]
        first_change = min(sending_order(walked.call) for walked in differing)
        while self._checkpoints:
            checkpoint = self._checkpoints.pop()
            if sending_order(checkpoint.last) < first_change and checkpoint.next_ms >= known_from_ms:
                self._window = checkpoint.window
                self.last = checkpoint.last
                return True
        return False

    def catch_up(self, calls: Sequence[WalkedCall]) -> None:
        """Walk those of the thread's calls that follow `last`."""
        start = bisect_right(calls, sending_order(self.last), key=lambda walked: sending_order(walked.call))
        if start == len(calls):
            return
        self.save_checkpoint(next_ms=calls[start].call.time_ms)
        for walked in calls[start:]:
            self.add(walked)

    def save_checkpoint(self, next_ms: int) -> None:
        """Keep the present state, for `rewind`. `next_ms` is the time of the call that is about to be added."""
        # A pricer cannot be copied, so its thread is walked from the start if a call comes late.
        if not self._pricer:
            self._checkpoints.append(_Checkpoint(self._window.copy(), self.last, next_ms))

    def add(self, walked: WalkedCall) -> None:
        """Add the thread's next call to the window, and fill in its columns and sizes."""
        call = walked.call
        assert call.tip
        self.last = call
        if call.input_tokens is None:
            walked.columns = {}
            return
        walked.sizes = self._window.send(
            call.tip,
            call.input_tokens,
            call.start_ns,
            partial=call.caching.partial,
            exact=not call.accumulated,
        )
        walked.columns = self._item_columns(call, walked.sizes)
        if self._pricer:
            walked.columns |= self._pricer.price(call, walked.sizes)
            self._pricer_size += _PRICED_CALL_SIZE + walked.sizes.items - walked.sizes.kept

    def usages(self) -> list[ItemUsage]:
        return self._window.usages()

    def _item_columns(self, call: StoredCall, sizes: PromptSizes) -> Row:
        parts = self._window.pay(bands(call.counts(), call.rates) if call.rates else None)
        costs = [part.cost_usd for part in parts]
        return {
            "unseen_tokens": sizes.unseen,
            "compacted": sizes.compacted,
            "items_cost_usd": sum(filter(None, costs)) if call.rates else None,
            "part_kind": [part.kind for part in parts],
            "part_tool": [part.tool for part in parts],
            "part_tokens": [part.tokens for part in parts],
            "part_cost_usd": costs,
        }

    def _facts(self, call: StoredCall) -> list[object]:
        """Return all that the walk reads of a call. A log's later account of a call usually changes none of it."""
        assert call.tip
        facts: list[object] = [call.key, call.start_ns, call.service, call.known_conversation, call.simulated]
        facts += [call.tip.id, call.caching, call.accumulated, call.input_tokens, call.counts(), call.rates]
        if self._pricer:
            facts += [route_of(call), call.answered, call.duration_ns, call.allocation_id]
            facts += [call.cache_read_tokens, call.cache_write_tokens]
            facts += [(side, prompt.node, prompt.caching) for side, prompt in call.unsent.items()]
        return facts


def item_table(walks: Sequence[ThreadWalk]) -> pa.Table:
    """Return a row for each item of each thread. It is built by column, since there can be very many items."""
    usages = []
    item_counts = []
    threads = []
    for walk in walks:
        of_thread = walk.usages()
        usages += of_thread
        item_counts.append(len(of_thread))
        thread = {
            "time": walk.last.time_ms * 1000,
            "service": walk.last.service,
            "conversation": walk.last.known_conversation,
            "thread": walk.last.thread,
            "began_ns": walk.began_ns,
            "simulated": walk.last.simulated,
        }
        threads.append(thread)
    thread_of_each_item = np.arange(len(threads)).repeat(item_counts)
    thread_columns = pa.Table.from_pylist(threads, schema.ITEMS).take(thread_of_each_item)
    columns = {name: thread_columns[name] for name in schema.ITEMS.names}
    items = [usage.item for usage in usages]
    for name in ("kind", "tool", "tool_call_id", "digest", "target"):
        columns[name] = list(map(attrgetter(name), items))
    for name in ("calls", "sent_tokens", "cost_usd"):
        columns[name] = list(map(attrgetter(name), usages))
    columns["tokens"] = [usage.most_tokens for usage in usages]
    first_ns = np.array([usage.first_ns for usage in usages], np.int64)
    last_ns = np.array([usage.last_ns for usage in usages], np.int64)
    # Times are stored in microseconds, rounded down to whole milliseconds.
    columns["first_time"] = first_ns // 10**6 * 1000
    columns["last_time"] = np.maximum(first_ns, last_ns) // 10**6 * 1000
    return pa.table(columns, schema.ITEMS)

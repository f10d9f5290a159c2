"""Derives one range of time: its calls, their cache causes, and the items of every conversation that they touch."""

import heapq
from collections import defaultdict
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from lanescope.models.rules import Models
from lanescope_collector.calls.record import STORED_COLUMNS, UNSENT_COLUMNS, StoredCall
from lanescope_collector.derived.cache_misses import MEMORY_CALLS, MEMORY_MS, MissFinder, OldBaselines, Row
from lanescope_collector.derived.prompts import PromptLoader, walked_calls
from lanescope_collector.derived.queries import render
from lanescope_collector.derived.ranges import TimeRange, resolve_calls
from lanescope_collector.derived.recent import RecentWork, RunningFinder
from lanescope_collector.derived.thread_walk import ThreadWalk, WalkedCall, item_table, sending_order
from lanescope_collector.derived.threads import Threads
from lanescope_collector.store import schema
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.table import from_ms

ByThread = defaultdict[int | None, list[WalkedCall]]
_COLUMNS = [*STORED_COLUMNS, *UNSENT_COLUMNS]


class Derived(Struct):
    calls: pa.Table
    cache_calls: pa.Table
    items: pa.Table
    threads: list[int]  # `items` replaces the stored items of these threads.
    stale_until: int  # The last later call that these have changed, in milliseconds, or 0.


def derive(
    reader: Reader, models: Models, recent: RecentWork, during: TimeRange, planned_until_ms: int
) -> Derived:
    """Derive the rows for the calls in a range of time. The chunks that follow it will cover up to `planned_until_ms`.

    `recent` must lead up to the range. It is moved on to the range's end, so it is true again only once the rows are stored.
    """
    resolved = resolve_calls(reader, during)
    # Only these can have items. The rest, which may be millions, never leave Arrow.
    may_have_items = pc.or_(pc.is_valid(resolved["prompt_node"]), pc.equal(resolved["dialect"], "lanescope"))
    with_items = resolved.filter(may_have_items)
    without_items = resolved.filter(pc.invert(may_have_items))
    calls = walked_calls(with_items, models)

    chunk = _Chunk(reader, models, recent, during, planned_until_ms)
    chunk.walk(calls)
    cache_calls = _table(chunk.find_misses(), schema.CACHE_CALLS)
    items = item_table([recent.walks[thread] for thread in chunk.changed_threads if thread in recent.walks])
    recent.trim()

    item_columns = _table(map(_item_columns, calls), schema.ITEMISED).columns
    with_items = pa.table([*with_items.columns, *item_columns], schema.CALLS)
    all_calls = pa.concat_tables([with_items, without_items], promote_options="default")
    return Derived(
        calls=all_calls.sort_by("start_ns"),
        cache_calls=cache_calls,
        items=items,
        threads=sorted(thread for thread in chunk.changed_threads if thread is not None),
        stale_until=chunk.stale_until,
    )


class _Chunk:
    """The work on one range of time. Its public fields hold the results once `walk` has run."""

    def __init__(
        self, reader: Reader, models: Models, recent: RecentWork, during: TimeRange, planned_until_ms: int
    ) -> None:
        self._reader = reader
        self._models = models
        self._recent = recent
        self._first = during.first_ms
        self._last = during.last_ms
        _, self._call_files = reader.store.tables["calls"].snapshot(refresh=False)
        # A walk goes through its thread's later calls too, unless the next chunks will derive all of them again.
        # Otherwise a rebuild would walk a long thread once for each chunk.
        last_stored_ms = max((file.last_ms for file in self._call_files), default=0)
        self._leaves_later_calls = during.last_ms < last_stored_ms <= planned_until_ms
        self._skipped_until = planned_until_ms if self._leaves_later_calls else during.last_ms
        self._prompts = PromptLoader(reader, models, recent)
        self._own: list[WalkedCall] = []
        # The calls before the range that its own may share a prefix with.
        self._earlier: list[StoredCall] = []
        self.changed_threads: list[int | None] = []
        self.stale_until = 0

    def walk(self, calls: list[WalkedCall]) -> None:
        """Put the range's calls into threads, and bring the walk of each affected thread up to date."""
        recent = self._recent
        self._own = self._prompts.load(calls)
        if self._own:
            self._earlier = self._earlier_calls()
        threads = Threads(self._earlier)
        for walked in self._own:
            threads.assign(walked.call)

        start = recent.index_at(self._first)
        replaced = _by_thread(recent.calls[start : recent.index_at(self._last + 1)])
        own = _by_thread(self._own)
        # A thread that had a call here may have it no longer.
        stored = self._other_stored_threads()
        affected = dict.fromkeys([*own, *replaced, *stored])
        if start < len(recent.calls):
            recent.running_finder = None  # It cannot take back the calls that are now replaced.
        recent.calls[start:] = self._own
        recent.last_ms = self._last

        known = _by_thread(walked for walked in recent.calls if walked.call.thread in affected)
        restarted = set()
        for thread in affected:
            walk = recent.walks.pop(thread, None)
            if walk is None:
                restarted.add(thread)
                continue
            last_walked = walk.last
            if not walk.rewind(replaced[thread], own[thread], self._first, recent.first_ms):
                restarted.add(thread)
                continue
            walk.catch_up(known[thread])
            recent.walks[thread] = walk
            has_moved = walk.last is not last_walked
            if has_moved or thread in stored:
                self.changed_threads.append(thread)
        if restarted:
            self._walk_from_start(restarted)
        if self._leaves_later_calls and self.changed_threads:
            self._defer_unfinished_threads()

    def find_misses(self) -> list[Row]:
        """Return the range's rows of cache_calls."""
        if not self._own:
            return []
        finder = self._miss_finder()
        for walked in self._own:
            if walked.call.input_tokens is not None or not walked.call.error:
                finder.judge(walked.call, walked.sizes)
        return finder.take_rows(self._prompts.selections)

    def _miss_finder(self) -> MissFinder:
        """Return a finder that has been given every call that the range's own are compared with."""
        recent = self._recent
        threads = {walked.call.thread for walked in self._own}
        running = recent.running_finder
        if running and all(running.knows(recent.walks[thread]) for thread in threads):
            return running.finder
        finder = MissFinder(self._models)
        for call in self._old_baselines(threads) + self._earlier:
            finder.remember(call)
        from_ns = self._earlier[0].start_ns if self._earlier else self._first * 10**6 - 1
        recent.running_finder = RunningFinder(finder, from_ns, threads)
        return finder

    def _walk_from_start(self, threads: set[int | None]) -> None:
        """Walk some threads through their recent calls, and through all that the store has before and after those."""
        recent = self._recent
        self.changed_threads += threads
        at_hand = [walked for walked in recent.calls if walked.call.thread in threads]
        elsewhere = {
            "threads": list(threads),
            "skip_first": from_ms(recent.first_ms),
            "skip_last": from_ms(self._skipped_until),
        }
        stored_threads = self._reader.rows(render("unsent_by_thread", None, None, **elsewhere))
        with_unsent = {row["thread"] for row in stored_threads if row["has_unsent"]}
        with_unsent |= {walked.call.thread for walked in at_hand if walked.call.unsent}
        stored = (
            self._prompts.stream(render("threads", None, _COLUMNS, **elsewhere)) if stored_threads else ()
        )

        for walked in heapq.merge(stored, at_hand, key=lambda walked: sending_order(walked.call)):
            call = walked.call
            walk = recent.walks.get(call.thread)
            if walk is None:
                walk = ThreadWalk(self._models, walked, has_unsent=call.thread in with_unsent)
                recent.walks[call.thread] = walk
            else:
                if walk.last.time_ms < self._first <= call.time_ms:
                    walk.save_checkpoint(next_ms=call.time_ms)
                walk.add(walked)
            assert walked.columns is not None
            if call.time_ms < recent.first_ms:
                walk.old_baselines.add(call)
            elif call.time_ms > self._last and walked.columns.get("unseen_tokens") != call.unseen_tokens:
                self.stale_until = call.time_ms

    def _defer_unfinished_threads(self) -> None:
        """Leave a thread's stored items as they are until the chunk that has its last call, so they are never partial."""
        query = render("later_threads", threads=self.changed_threads, after=from_ms(self._last))
        unfinished = set(self._reader.table(query)["thread"].to_pylist())
        self.changed_threads = [thread for thread in self.changed_threads if thread not in unfinished]

    def _earlier_calls(self) -> list[StoredCall]:
        """Return the last MEMORY_CALLS calls of the MEMORY_MS before the range. Read those that are not at hand."""
        recent = self._recent
        since = self._first - MEMORY_MS
        missing = MEMORY_CALLS - recent.index_at(self._first)
        if missing > 0 and since < recent.first_ms:
            rows = self._reader.table(render("earlier", (since, recent.first_ms), _COLUMNS, calls=missing))
            found = walked_calls(rows, self._models)
            recent.calls[:0] = self._prompts.load(found)
            recent.first_ms = since if len(found) < missing else found[0].call.time_ms
        end = recent.index_at(self._first)
        start = max(end - MEMORY_CALLS, recent.index_at(since))
        return [walked.call for walked in recent.calls[start:end]]

    def _old_baselines(self, threads: set[int | None]) -> list[StoredCall]:
        """Return the calls of these threads that come before the earlier calls, and can still be baselines."""
        recent = self._recent
        calls = []
        for thread in threads:
            kept = recent.walks[thread].old_baselines.calls.values()
            calls += [call for call in kept if call.time_ms < recent.first_ms]
        count = recent.index_at(self._first) - len(self._earlier)
        calls += [walked.call for walked in recent.calls[:count] if walked.call.thread in threads]
        baselines = OldBaselines()
        for call in sorted(calls, key=sending_order):
            baselines.add(call)
        return sorted(baselines.calls.values(), key=sending_order)

    def _other_stored_threads(self) -> set[int]:
        """Return the threads that have a stored call in the part of the range that the recent calls do not cover."""
        if self._recent.reaches_end_of(self._call_files):
            return set()
        rows = self._reader.table(render("stored_threads", (self._recent.last_ms + 1, self._last)))
        return set(rows["thread"].to_pylist())


def _by_thread(calls: Iterable[WalkedCall]) -> ByThread:
    grouped: ByThread = defaultdict(list)
    for walked in calls:
        grouped[walked.call.thread].append(walked)
    return grouped


def _item_columns(walked: WalkedCall) -> Row:
    """Return the columns that a call's items give it."""
    call = walked.call
    if call.tip is None or walked.columns is None:
        return {}
    return {
        "thread": call.thread,
        "inferred_conversation": call.inferred_conversation,
        "item_count": call.tip.depth,
        **walked.columns,
    }


def _table(rows: Iterable[Row], columns: pa.Schema) -> pa.Table:
    return pa.Table.from_struct_array(pa.array(list(rows), pa.struct(columns)))

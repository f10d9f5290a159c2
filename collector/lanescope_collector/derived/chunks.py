"""Derives one range of time: its calls, their cache causes, and the items of every conversation that they touch."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from lanescope.models.cost import bands
from lanescope.models.rules import Models
from lanescope.prompts.window import KindUsage, Window
from lanescope_collector.calls.record import STORED_COLUMNS, UNSENT_COLUMNS, StoredCall, read_calls
from lanescope_collector.derived.cache_misses import MEMORY_CALLS, MEMORY_MS, MissFinder
from lanescope_collector.derived.candidates import StoredSelections
from lanescope_collector.derived.queries import render
from lanescope_collector.derived.savings import UnsentPricer
from lanescope_collector.derived.threads import Threads
from lanescope_collector.store import schema
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.table import from_ms

Row = dict[str, Any]
_COLUMNS = [*STORED_COLUMNS, *UNSENT_COLUMNS]
# The columns of the spans that tell of a call.
_SPAN_COLUMNS = [
    *(name for name in schema.RESOLVED.names if name in schema.SPANS.names),
    *("kind", "span_id", "parent_span_id", "revision"),
]


class Derived(Struct):
    calls: pa.Table
    cache_calls: pa.Table
    items: pa.Table
    threads: list[int]  # `items` replaces the stored items of these threads.
    stale_until: int  # The last later call that these have changed, in milliseconds, or 0.


def derive(reader: Reader, models: Models, first: int, last: int) -> Derived:
    """Derive the rows for the calls from `first` to `last`, in milliseconds."""
    reader.table(render("nearby", (first, last), _SPAN_COLUMNS))
    resolved = reader.table(render("resolved", (first, last), schema.RESOLVED.names)).cast(schema.RESOLVED)
    # Only these can have items. The rest, which may be millions, never leave Arrow.
    may_have_items = pc.or_(pc.is_valid(resolved["prompt_node"]), pc.equal(resolved["dialect"], "lanescope"))
    with_items = resolved.filter(may_have_items)
    without_items = resolved.filter(pc.invert(may_have_items))
    chunk = _Chunk(reader, models, first, last)
    calls = read_calls(with_items, models)
    itemised = chunk.walk(calls)
    item_columns = _table((itemised.get(call, {}) for call in calls), schema.ITEMISED).columns
    with_items = pa.table([*with_items.columns, *item_columns], schema.CALLS)
    all_calls = pa.concat_tables([with_items, without_items], promote_options="default")
    return Derived(
        calls=all_calls.sort_by("start_ns"),
        cache_calls=_table(chunk.misses.rows(chunk.selections), schema.CACHE_CALLS),
        items=_item_table(chunk.windows),
        threads=sorted(chunk.threads),
        stale_until=chunk.stale_until,
    )


class _Chunk:
    """The work on one range of time. Its public fields hold the results once `walk` has run."""

    def __init__(self, reader: Reader, models: Models, first: int, last: int) -> None:
        self._reader = reader
        self._models = models
        self._first = first
        self._last = last
        self.selections = StoredSelections(reader)
        self.misses = MissFinder(models)
        self.windows: list[tuple[Window, list[StoredCall]]] = []  # Each thread's, with its calls.
        self.stale_until = 0
        # A thread that had a call here may have it no longer.
        before = reader.table(render("stored_threads", (first, last)))
        self.threads: set[int] = set(before["thread"].to_pylist())

    def walk(self, calls: list[StoredCall]) -> dict[StoredCall, Row]:
        """Go through every affected thread in order, and return the item columns of each of these calls."""
        earlier = self._earlier_calls() if calls else []
        self._find_prompts(earlier + calls)
        calls = [call for call in calls if call.tip]
        earlier = [call for call in earlier if call.tip]
        threads = Threads(earlier)
        for call in calls:
            threads.assign(call)
        self.threads.update(call.thread for call in calls if call.thread is not None)
        others = earlier + self._rest_of_threads(earlier)
        own = set(calls)
        pricers = {call.thread: UnsentPricer(self._models) for call in calls if call.unsent}
        windows: defaultdict[int | None, Window] = defaultdict(Window)
        itemised = {}
        by_thread: dict[int | None, list[StoredCall]] = {}
        for call in sorted(others + calls, key=lambda call: (call.start_ns, call.call_id)):
            if call.thread in self.threads:
                by_thread.setdefault(call.thread, []).append(call)
                window = windows[call.thread]
                row = _itemise(window, call)
                if call.thread in pricers and call.input_tokens is not None:
                    row |= pricers[call.thread].price(call, window)
                if call in own:
                    itemised[call] = row
                    if call.input_tokens is not None or not call.error:
                        self.misses.judge(call, window)
                elif row.get("unseen_tokens") != call.unseen_tokens and call.time_ms > self._last:
                    self.stale_until = call.time_ms
            if call.time_ms < self._first:
                self.misses.remember(call)
        self.windows = [(window, by_thread[thread]) for thread, window in windows.items()]
        return itemised

    def _earlier_calls(self) -> list[StoredCall]:
        """Return the stored calls that this range's own may share a prefix with, in the order they were sent."""
        during = (self._first - MEMORY_MS, self._first)
        rows = self._reader.table(render("earlier", during, _COLUMNS, calls=MEMORY_CALLS))
        return read_calls(rows, self._models)[::-1]

    def _rest_of_threads(self, earlier: list[StoredCall]) -> list[StoredCall]:
        """Return the stored calls of the affected threads that are neither in this range nor among `earlier`."""
        if not self.threads:
            return []
        # The limit on earlier calls can fall within a millisecond, so the first of them is asked for again.
        known_from = min(earlier[0].time_ms + 1, self._first) if earlier else self._first
        skipped = {"skip_first": from_ms(known_from), "skip_last": from_ms(self._last)}
        rows = self._reader.table(render("threads", None, _COLUMNS, threads=sorted(self.threads), **skipped))
        known = {call.key for call in earlier}
        calls = [call for call in read_calls(rows, self._models) if call.key not in known]
        self._find_prompts(calls)
        return [call for call in calls if call.tip]

    def _find_prompts(self, calls: Sequence[StoredCall]) -> None:
        wanted = [call.prompt_node for call in calls if call.prompt_node is not None]
        unsent = [prompt for call in calls for prompt in call.unsent.values()]
        wanted += [prompt.node for prompt in unsent]
        nodes = self._reader.store.nodes.load(wanted) if wanted else {}
        for prompt in unsent:
            prompt.tip = nodes.get(prompt.node)
        self.selections.load(call for call in calls if call.prompt_node is None)
        for call in calls:
            if call.prompt_node is None:
                call.tip = self.selections.prompt(call)
            else:
                call.tip = nodes.get(call.prompt_node)


def _itemise(window: Window, call: StoredCall) -> Row:
    """Add a call to its thread's window, and return the columns that its items give it."""
    assert call.tip
    row: Row = {
        "thread": call.thread,
        "inferred_conversation": call.inferred_conversation,
        "item_count": call.tip.depth,
    }
    if call.input_tokens is None:
        return row
    window.send(
        call.tip, call.input_tokens, call.start_ns, partial=call.caching.partial, exact=not call.accumulated
    )
    parts: list[KindUsage] = window.pay(bands(call.counts(), call.rates) if call.rates else None)
    costs = [part.cost_usd for part in parts]
    return row | {
        "unseen_tokens": window.unseen,
        "compacted": window.compacted,
        "items_cost_usd": sum(filter(None, costs)) if call.rates else None,
        "part_kind": [part.kind for part in parts],
        "part_tool": [part.tool for part in parts],
        "part_tokens": [part.tokens for part in parts],
        "part_cost_usd": costs,
    }


def _item_table(windows: list[tuple[Window, list[StoredCall]]]) -> pa.Table:
    """Return a row for each item of each thread. It is built by column, since there can be very many items."""
    tallies_by_thread = [window.close() for window, _ in windows]
    tallies = [tally for thread_tallies in tallies_by_thread for tally in thread_tallies]
    threads = [
        {
            "time": calls[-1].time_ms * 1000,
            "service": calls[-1].service,
            "conversation": calls[-1].known_conversation,
            "thread": calls[-1].thread,
            "began_ns": calls[0].start_ns,
            "simulated": calls[-1].simulated,
        }
        for _, calls in windows
    ]
    item_counts = [len(thread_tallies) for thread_tallies in tallies_by_thread]
    thread_of_each_item = np.arange(len(threads)).repeat(item_counts)
    thread_columns = _table(threads, schema.ITEMS).take(thread_of_each_item)
    columns = {name: thread_columns[name] for name in schema.ITEMS.names}
    items = [tally.item for tally in tallies]
    for name in ("kind", "tool", "tool_call_id", "digest", "target"):
        columns[name] = list(map(attrgetter(name), items))
    for name in ("calls", "sent_tokens", "cost_usd"):
        columns[name] = list(map(attrgetter(name), tallies))
    columns["tokens"] = [tally.most_tokens for tally in tallies]
    # Times are stored in microseconds, rounded down to whole milliseconds.
    columns["first_time"] = [tally.first_ns // 10**6 * 1000 for tally in tallies]
    columns["last_time"] = [max(tally.first_ns, tally.last_ns) // 10**6 * 1000 for tally in tallies]
    return pa.table(columns, schema.ITEMS)


def _table(rows: Iterable[Row], columns: pa.Schema) -> pa.Table:
    return pa.Table.from_struct_array(pa.array(list(rows), pa.struct(columns)))

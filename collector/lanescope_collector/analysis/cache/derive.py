"""Keeps the cache_calls table in step with the spans.

New spans dirty a range of time, which is computed again from the spans alone. So the order in which spans
arrive changes nothing, and several collectors can do this at once: one commit wins, and the rest look again.
"""

import time
from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any

import msgspec
import pyarrow as pa

from lanescope.selection.digests import digest
from lanescope.telemetry.detail import SELECTED
from lanescope_collector.analysis.cache.causes import Prompt, common_run, diagnose
from lanescope_collector.analysis.cache.reuse import MEMORY_CALLS, Prefixes
from lanescope_collector.analysis.queries import render
from lanescope_collector.store import rewrite, schema
from lanescope_collector.store.models import Models
from lanescope_collector.store.reader import DuckDbReader
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import Conflict, from_ms

LOOKBACK_MS = 24 * 3_600_000  # The longest cache lifetime on offer. An older call is no baseline.
LATE_CHILD_MS = 60_000  # A span can change the call that began this long before it.
CHUNK_CALLS = 20_000
RULES_RELEASE = 1  # Raise it when the causes change, and every store derives its table again.


class Deriver:
    def __init__(self, store: Store) -> None:
        self._store, self._table = store, store.cache_calls
        self._models: Models | None = None
        self._dirty: list[tuple[int, int]] = []
        self._markers: dict[str, int] = {}

    @cached_property
    def reader(self) -> DuckDbReader:
        # It shares a process with ingest. Only the joins on other instrumentations' spans come near the limit.
        return DuckDbReader(
            self._store, memory_limit="500MB", threads=1, allocator_bulk_deallocation_flush_threshold="16MB"
        )

    def catch_up(self, *, seconds: float = float("inf"), rebuild: bool = False) -> None:
        """Work until the table is current, or until `seconds` have passed; the next call goes on from there."""
        deadline = time.monotonic() + seconds
        with self._store.reaching():
            if self._dirty:
                self._work(deadline)
            if not self._dirty and time.monotonic() < deadline:
                self._plan(rebuild)
                self._work(deadline)

    def _plan(self, rebuild: bool) -> None:
        models = self._store.models()
        if models != self._models:
            self._models = models
            self._store.publish()
        version, files = self._store.spans.snapshot()
        self._table.snapshot()
        self._markers = {"spans": version, "rules": int(digest([RULES_RELEASE, models.cache])[:15], 16)}
        done, added = self._table.marker("spans"), None
        if done is not None and self._table.marker("rules") == self._markers["rules"] and not rebuild:
            added = self._store.spans.added_since(done, version)
        self._dirty = []
        for first, last in sorted(
            [(file.first_ms, file.last_ms) for file in files] if added is None else added
        ):
            if self._dirty and first - LATE_CHILD_MS <= self._dirty[-1][1]:
                self._dirty[-1] = (self._dirty[-1][0], max(self._dirty[-1][1], last + LOOKBACK_MS))
            else:
                self._dirty.append((self._earliest_call(first), last + LOOKBACK_MS))

    def _earliest_call(self, first: int) -> int:
        """How far back the spans from `first` on can change a call. Only one that gave no usage of its own takes any."""
        self.reader.refresh()
        (row,) = self.reader.rows(
            render("cache_open_calls", first=from_ms(first - LATE_CHILD_MS), last=from_ms(first))
        )
        return first if row["first_ns"] is None else min(first, int(row["first_ns"]) // 10**6)

    def _work(self, deadline: float) -> None:
        while self._dirty:
            first, last = self._dirty[0]
            with self._store.location.lock("derive"):
                version, _ = self._table.snapshot()
                self.reader.refresh()
                bounds = {"first": from_ms(first), "last": from_ms(last), "calls": CHUNK_CALLS}
                (chunk,) = self.reader.rows(render("cache_chunk", **bounds))
                end = chunk["last_ns"] // 10**6 if chunk["calls"] == CHUNK_CALLS else last
                rows = self._derive(first, end) if chunk["calls"] else schema.CACHE_CALLS.empty_table()
                remaining = ([(end + 1, last)] if end < last else []) + self._dirty[1:]
                if self._replace(version, first, end, rows, {} if remaining else self._markers):
                    self._dirty = remaining
            if time.monotonic() > deadline:
                return

    def _replace(self, version: int, first: int, last: int, rows: pa.Table, markers: dict[str, int]) -> bool:
        table = self._table
        with table.locked():
            now, files = table.snapshot()
            old = [file for file in files if file.first_ms <= last and file.last_ms >= first]
            if now != version and not table.location.local:
                return False  # Another collector may have written these rows from newer spans.
            kept = rewrite.outside(rewrite.read_rows(table, old), first, last)
            # Kept apart, so that the next round does not rewrite what has settled.
            written = [table.write(rewrite.by_kind(kept)), table.write([rows])]
            try:
                table.commit([file for file in written if file], old, markers=markers)
            except Conflict:
                return False
        self._store.list_files(table)
        return True

    def _derive(self, first: int, last: int) -> pa.Table:
        assert self._models
        rule, prefixes = cache(self._models.cache_rule), Prefixes()
        baselines: dict[tuple[str | None, ...], Prompt] = {}
        rows = []
        for call, prompt in self._prompts(first, last):
            route = (call["provider"], call["model"])
            keys = [(call["service"], *route, prompt.conversation), (call["service"], *route, None)]
            recent = (each for key in keys if (each := baselines.get(key)))
            baseline = next((b for b in recent if prompt.start_ns - b.start_ns <= LOOKBACK_MS * 10**6), None)
            reusable = prefixes.observe(route, prompt.items, prompt.tokens)
            baselines.update(dict.fromkeys(keys, prompt))
            if prompt.start_ns // 10**6 < first:
                continue
            miss = diagnose(prompt, baseline, call["input_tokens"], call["cache_read_tokens"], rule(*route))
            if baseline:
                reusable = max(reusable, sum(prompt.tokens[: common_run(prompt, baseline)]))
                call["gap_seconds"] = (prompt.start_ns - baseline.start_ns) / 1e9
            call |= msgspec.structs.asdict(miss)
            call |= {"reusable_tokens": reusable, "time": prompt.start_ns // 10**6 * 1000}
            rows.append(tuple(map(call.get, schema.CACHE_CALLS.names)))
        columns = list(zip(*rows, strict=True)) or [()] * len(schema.CACHE_CALLS)
        return pa.table(
            [pa.array(c, f.type) for c, f in zip(columns, schema.CACHE_CALLS, strict=True)],
            schema.CACHE_CALLS,
        )

    def _prompts(self, first: int, last: int) -> Iterator[tuple[dict[str, Any], Prompt]]:
        bounds = {"first": from_ms(first), "last": from_ms(last), "horizon": from_ms(first - LOOKBACK_MS)}
        for batch in self.reader.batches(render("cache_prompts", memory=MEMORY_CALLS, **bounds), 2048):
            for call in batch.to_pylist():
                sent = [index for index, reason in enumerate(call["reasons"]) if reason == SELECTED]
                items, tokens = call["items"], call["tokens"]
                yield call, Prompt(
                    call["start_ns"], call["conversation"], call["settings_sha256"],
                    call["ids"], call["reasons"], call["forms"], call["lanes"], call["stable"], call["required"],
                    [items[index] for index in sent], [tokens[index] for index in sent],
                )  # fmt: skip

"""Counts the store's calls into the metrics, whichever process derived them.

Several processes may serve metrics for one store, and a sum over them must count each call once. So only one of them
counts at a time: the newest collector or, where there is none, a proxy.
"""

import secrets
import time
from collections.abc import Iterable
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from lanescope.errors import LanescopeError
from lanescope_collector.analysis.agents import AGENT_TITLES
from lanescope_collector.server import call_metrics
from lanescope_collector.server.call_metrics import CallMetrics
from lanescope_collector.store.datafiles import Damaged, DataFile
from lanescope_collector.store.freshness import rules_number
from lanescope_collector.store.location import Location
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import Table

LEASE = ".metrics.lease"
LEASE_SECONDS = 15
# An agent's older calls come from reading its old logs. Counted now, they would look like a burst of spending.
MAX_LOG_AGE_SECONDS = 3600
_FAR_FUTURE_MS = 2**50


class _Lease:
    """The right to count a store's calls. It is a file that holds its owner's name and the time of its last renewal."""

    def __init__(self, location: Location) -> None:
        self._location = location
        self._name = secrets.token_hex(8).encode()

    def take(self) -> None:
        self._location.replace(LEASE, b"%s %d" % (self._name, time.time()), durable=False)

    def try_hold(self) -> bool:
        """Renew the lease, or take over an expired one. Return False if another process holds it."""
        content = self._location.read(LEASE) or b""
        holder, _, since = content.partition(b" ")
        age = abs(time.time() - int(since)) if since.isdigit() else LEASE_SECONDS
        if holder != self._name and age < LEASE_SECONDS:
            return False
        if age > LEASE_SECONDS / 3:
            self.take()
        return True

    def release(self) -> None:
        if (self._location.read(LEASE) or b"").startswith(self._name):
            self._location.delete(LEASE)


class CallCounter:
    """Counts the calls that are derived after it is created.

    It remembers the derived tables' files as of the last round, and each round counts the difference.
    """

    def __init__(self, store: Store, metrics: CallMetrics, *, is_collector: bool) -> None:
        self._store = store
        self._metrics = metrics
        self._lease = _Lease(store.location)
        self._files: dict[str, set[DataFile]] = {}
        self._calls_table_id: str | None = None
        self._is_rebuilding = False
        # A damaged or full store must still be served.
        with suppress(LanescopeError), store.storage_errors():
            self._refresh()
            if is_collector:
                self._lease.take()

    def count(self) -> None:
        with self._store.storage_errors(), suppress(Damaged, FileNotFoundError):
            before = self._files
            is_comparable = self._refresh()
            holds_lease = self._lease.try_hold()
            if not holds_lease or not is_comparable or before == self._files:
                return
            # Rows older than the oldest span are being pruned. Those calls still happened, so they are not subtracted.
            _, span_files = self._store.spans.snapshot()
            oldest_ms = min((file.first_ms for file in span_files), default=_FAR_FUTURE_MS)
            models = self._store.models()
            for name, files in self._files.items():
                table = self._store.tables[name]
                changes = []
                removed = before[name] - files
                added = files - before[name]
                for rows in _rows(table, removed, oldest_ms):
                    changes += call_metrics.changes(name, rows, sign=-1, models=models)
                for rows in _rows(table, added, oldest_ms):
                    changes += call_metrics.changes(name, rows, sign=1, models=models)
                self._metrics.count(changes)

    def close(self) -> None:
        with suppress(OSError):
            self._lease.release()

    def _refresh(self) -> bool:
        """Record the derived tables' current files, and return whether they can be compared with the previous ones.

        They cannot if the tables were rebuilt in between, because old calls would then look new.
        """
        tables = self._store.tables
        files = {name: set(tables[name].snapshot()[1]) for name in call_metrics.COLUMNS}
        rules = tables["calls"].marker("rules")
        was_comparable = bool(self._files) and not self._is_rebuilding
        if rules is not None:
            self._is_rebuilding = rules != rules_number(self._store.models())
        elif self._calls_table_id is None:
            # Only a store that was upgraded from format 1 has cache causes and no calls.
            self._is_rebuilding = tables["cache_calls"].marker("spans") is not None
        is_same_table = self._calls_table_id in (None, tables["calls"].identity)
        if rules is None and not is_same_table:
            self._is_rebuilding = bool(self._store.spans.snapshot()[1])
        self._files = files
        self._calls_table_id = tables["calls"].identity
        return was_comparable and is_same_table and not self._is_rebuilding


def _rows(table: Table, files: Iterable[DataFile], since_ms: int) -> Iterable[pa.Table]:
    for file in files:
        with table.open(file) as parquet:
            for group in range(parquet.num_row_groups):
                rows = parquet.read_row_group(group, call_metrics.COLUMNS[table.name], use_threads=False)
                time_us = pc.field("time").cast(pa.int64())
                is_current = time_us >= int(1e6 * (time.time() - MAX_LOG_AGE_SECONDS))
                is_agent = pc.field("service").isin(list(AGENT_TITLES))
                yield rows.filter((time_us >= since_ms * 1000) & (is_current | ~is_agent))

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
from lanescope_collector.server import call_metrics
from lanescope_collector.server.call_metrics import CallMetrics
from lanescope_collector.store.datafiles import Damaged, DataFile
from lanescope_collector.store.freshness import rules_number
from lanescope_collector.store.location import Location
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import Table

LEASE = ".metrics.lease"
LEASE_SECONDS = 15


class _Lease:
    def __init__(self, location: Location) -> None:
        self._location = location
        self._name = secrets.token_hex(8).encode()

    def take(self) -> None:
        self._location.replace(LEASE, b"%s %d" % (self._name, time.time()), durable=False)

    def is_held(self) -> bool:
        """It renews the lease, or takes over one that has run out."""
        holder, _, since = (self._location.read(LEASE) or b"").partition(b" ")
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
    """It counts from when it is made. Each round compares the derived tables' files with those of the last."""

    def __init__(self, store: Store, metrics: CallMetrics, *, is_collector: bool) -> None:
        self._store = store
        self._metrics = metrics
        self._lease = _Lease(store.location)
        self._files: dict[str, set[DataFile]] = {}
        self._identity: str | None = None
        self._is_rebuilding = False
        with (
            suppress(LanescopeError),
            store.storage_errors(),
        ):  # A damaged or full store must still be served.
            self._look()
            if is_collector:
                self._lease.take()

    def count(self) -> None:
        with self._store.storage_errors(), suppress(Damaged, FileNotFoundError):
            before = self._files
            is_comparable = self._look()
            if not (self._lease.is_held() and is_comparable) or before == self._files:
                return
            # Rows from before the oldest span are being pruned, and those calls still happened.
            oldest = min((file.first_ms for file in self._store.spans.snapshot()[1]), default=2**50)
            models = self._store.models()
            for name, files in self._files.items():
                table = self._store.tables[name]
                changes = []
                for sign, changed in ((-1, before[name] - files), (1, files - before[name])):
                    for rows in _rows(table, changed, oldest):
                        changes += call_metrics.changes(name, rows, sign, models)
                self._metrics.count(changes)

    def close(self) -> None:
        with suppress(OSError):
            self._lease.release()

    def _look(self) -> bool:
        """Whether only new spans have changed the tables since the last look. Otherwise they were made again."""
        tables = self._store.tables
        files = {name: set(tables[name].snapshot()[1]) for name in call_metrics.COLUMNS}
        rules = tables["calls"].marker("rules")
        was_comparable = bool(self._files) and not self._is_rebuilding
        if rules is not None:
            self._is_rebuilding = rules != rules_number(self._store.models())
        elif self._identity is None:
            # Only a store that was upgraded from format 1 has cache causes and no calls.
            self._is_rebuilding = tables["cache_calls"].marker("spans") is not None
        is_same_table = self._identity in (None, tables["calls"].identity)
        if rules is None and not is_same_table:
            self._is_rebuilding = bool(self._store.spans.snapshot()[1])
        self._files = files
        self._identity = tables["calls"].identity
        return was_comparable and is_same_table and not self._is_rebuilding


def _rows(table: Table, files: Iterable[DataFile], since_ms: int) -> Iterable[pa.Table]:
    for file in files:
        with table.open(file) as parquet:
            for group in range(parquet.num_row_groups):
                rows = parquet.read_row_group(group, call_metrics.COLUMNS[table.name], use_threads=False)
                yield rows.filter(pc.field("time").cast(pa.int64()) >= since_ms * 1000)

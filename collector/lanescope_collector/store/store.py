"""A store: opening or making one, adding spans, and keeping it tidy."""

import io
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta
from functools import cache, cached_property

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
from deltalake.exceptions import DeltaError

from lanescope.errors import LanescopeError
from lanescope.models.rules import Models, parse_models
from lanescope_collector.store import leftovers, pruned, rewrite, views
from lanescope_collector.store.datafiles import Damaged
from lanescope_collector.store.duplicates import NewRows
from lanescope_collector.store.formats import MARKER, read_format, write_format
from lanescope_collector.store.location import SPARE, locate
from lanescope_collector.store.migrations import MIGRATIONS, add_tables_and_columns
from lanescope_collector.store.nodes import Nodes
from lanescope_collector.store.schema import FORMAT, TABLES, Layout
from lanescope_collector.store.table import Conflict, Table, to_ms

# On a full disk even deleting rows fails, so ingest stops while there is still room to prune.
MIN_FREE_BYTES = 256 * 2**20
COMMIT_SECONDS = 5
SMALL_COMMIT_SPANS = 2048
# This file changes with each removal, so that cached answers from before it can be recognized.
LAST_REMOVAL = "rollups/removal"
_OWN_NAMES = {
    MARKER,
    "models.toml",
    "lost+found",
    *(f"{layout.name}.head" for layout in TABLES),
    *(layout.name for layout in TABLES),
}


class Store:
    """The tables in one folder or bucket. Each method that changes their rows first upgrades the format."""

    format: int
    tables: dict[str, Table]  # Those that its format has.

    def __init__(self, address: str | os.PathLike[str], *, create: bool = False) -> None:
        """Opening writes nothing, unless `create` says that this is a writer."""
        self.location = locate(address)
        with self.storage_errors():
            found = read_format(self.location)
            if found is None and self.location.read("views.sql"):
                found = read_format(self.location)  # Another writer may have just made the store.
                if found is None:
                    raise Damaged(f"{self.location.uri}/{MARKER} is missing")
            if found is None and not create:
                if not self.location.local:
                    self.location.prepare()  # A missing bucket is the likelier mistake.
                message = f"there is no store at {self.location.uri}. Check --store, or run `lanescope watch` or `serve`."
                raise LanescopeError("store_missing", message)
            self._open(found or self._create())
            if create:
                self.upgrade()
                self.publish()
                self.location.hold_spare_room()

    def _open(self, found: int) -> None:
        self.tables = {
            layout.name: Table(self.location, layout) for layout in TABLES if layout.since_format <= found
        }
        self.format = found

    @property
    def spans(self) -> Table:
        return self.tables["spans"]

    @cached_property
    def nodes(self) -> Nodes:
        return Nodes(self.tables["nodes"])

    def follow_upgrade(self) -> None:
        """Open the new tables, if a writer has upgraded the store since it was opened."""
        if self.format >= FORMAT:
            return
        found = read_format(self.location)
        if found is not None and found != self.format:
            self._open(found)

    def upgrade(self) -> None:
        """Migrate the store to the current format. Every writer calls this first.

        The marker is written last, so until then the store is valid in its old format.
        """
        if self.format == FORMAT:
            return
        with self.storage_errors(), ExitStack() as locks:
            lock_names = ("derive", *self.tables)
            for name in lock_names:
                locks.enter_context(self.location.lock(name))
            self.location.shut_out_older_writers(lock_names)
            stored_format = read_format(self.location) or FORMAT
            for number in range(stored_format + 1, FORMAT + 1):
                MIGRATIONS[number](self.location)
            write_format(self.location)
        self._open(FORMAT)
        self.publish()

    @contextmanager
    def storage_errors(self) -> Iterator[None]:
        """Report a storage fault as one typed error."""
        try:
            yield
        except (OSError, DeltaError, pa.ArrowException) as error:
            to_check = "its disk and permissions" if self.location.local else "the AWS_* keys and endpoint"
            without_colours = re.sub(r"\x1b\[\d+m", "", str(error))
            problem = " ".join(without_colours.split())[:400]
            for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
                problem = problem.replace(os.environ.get(key) or "\0", "***")
            message = f"the store {self.location.uri} cannot be used: {problem}. Check {to_check}."
            raise LanescopeError("store_unavailable", message) from error

    def _create(self) -> int:
        location = self.location
        location.prepare()
        listing = location.filesystem.get_file_info(
            pyarrow.fs.FileSelector(location.root, allow_not_found=True)
        )
        names = {entry.base_name for entry in listing if not entry.base_name.startswith(".")}
        if names - _OWN_NAMES and MARKER not in names:
            raise LanescopeError(
                "store_missing", f"{location.uri} holds other files. Name a new or empty folder."
            )
        with location.lock("create"):
            add_tables_and_columns(location)
            write_format(location)
        return FORMAT

    def readable_tables(self) -> Iterator[Table]:
        """Yield the tables whose log can be read, so that a damaged one does not stop the upkeep of the others."""
        for table in self.tables.values():
            try:
                table.snapshot()
            except Damaged:
                continue
            yield table

    def reset_derived(self) -> None:
        """Empty the derived tables, whatever state they are in. Hold the lock `derive`."""
        for table in reversed(self.tables.values()):
            if not table.layout.derived:
                continue
            with table.locked():
                with suppress(FileNotFoundError):
                    self.location.filesystem.delete_dir(f"{self.location.root}/{table.name}")
                table.create()
            self.list_files(table)

    def models(self) -> Models:
        return parse_models(self.location.read("models.toml") or b"", f"{self.location.uri}/models.toml")

    def check_room(self) -> None:
        if self.location.free_bytes() < MIN_FREE_BYTES:
            message = (
                f"under 256 MiB is free for {self.location.uri}. Free space, or run `lanescope store prune`."
            )
            raise LanescopeError("disk_full", message)

    def append(self, batch: pa.Table, nodes: pa.Table | None = None) -> list[int]:
        """Store the rows that are new, and return their indexes. Once it returns, they survive a power cut.

        `nodes` are those of the prompts that the rows name.
        """
        self.upgrade()
        with self.storage_errors(), self.spans.locked():
            self.check_room()
            self._add_nodes(nodes)  # First, so that no stored call lacks its items.
            new_rows = NewRows(self.spans, batch)
            written = None
            file = None
            deadline = time.monotonic() + COMMIT_SECONDS
            while new := new_rows.check(self.spans.snapshot()[1]):
                # After a conflict, the same file is committed again unless the new rows have changed.
                if new != written:
                    rows = batch if len(new) == batch.num_rows else batch.take(new)
                    file = self.spans.write(rewrite.row_groups([rows]), small=len(new) <= SMALL_COMMIT_SPANS)
                    written = new
                    if not self.location.local:
                        continue  # Another collector may have committed during the upload.
                try:
                    self.spans.commit([file] if file else [])
                    break
                except Conflict:
                    if time.monotonic() > deadline:
                        raise OSError("other writers keep committing first") from None
                    time.sleep(random.uniform(0, 0.05))
            self.spans.sync_log()
            self._list_files(self.spans)
            if not self.location.local:
                self._add_nodes(nodes)  # With no lock, a prune may have taken some in between.
        return new

    def _add_nodes(self, nodes: pa.Table | None) -> None:
        if nodes and self.nodes.add(nodes):
            self.list_files(self.tables["nodes"])

    def compact(self) -> None:
        self._rewrite(rewrite.compact)

    def renew_files(self) -> None:
        """Rewrite the files of an older format, which slow down every query."""
        self._rewrite(rewrite.renew)

    def _rewrite(self, step: Callable[[Table], bool]) -> None:
        self.upgrade()
        with self.storage_errors():
            for table in self.readable_tables():
                while self._has_room_to_merge() and step(table):
                    self.list_files(table)

    def _has_room_to_merge(self) -> bool:
        return self.location.free_bytes() > MIN_FREE_BYTES + rewrite.MAX_MERGE_BYTES

    def prune(self, before: datetime, slack: timedelta = timedelta(0)) -> int:
        """Remove the rows older than `before`, and return the number of spans removed.

        Nothing is removed until some row is older than `before` by more than `slack`.
        """
        self.upgrade()
        removal = rewrite.Removal(last_ms=to_ms(before) - 1)
        with self.storage_errors():
            if not self._has_rows_before(before - slack):
                pruned.remember(self.location, removal)
                return 0
        return self.remove(removal)

    def _has_rows_before(self, moment: datetime) -> bool:
        # Nodes do not expire by age.
        tables = [table for table in self.readable_tables() if table.name != "nodes"]
        for table in tables:
            _, files = table.snapshot()
            if any(file.first_ms < to_ms(moment) for file in files):
                return True
        return False

    def remove(self, removal: rewrite.Removal) -> int:
        """Remove rows, and return the number of spans removed. On a nearly full disk, free their space at once."""
        self.upgrade()
        with self.storage_errors():
            low_on_space = self.location.free_bytes() < MIN_FREE_BYTES
            if low_on_space:
                self.location.delete(SPARE)
                self.vacuum(now=True)
            pruned.remember(self.location, removal)

            def prune(table: Table) -> int:
                def free_space() -> None:
                    if low_on_space:
                        leftovers.vacuum(table, now=True)

                count = rewrite.prune(table, removal, free_space)
                self.list_files(table)
                return count

            removed = prune(self.spans)
            removes_only_the_oldest = not removal.first_ms and not removal.services
            if removes_only_the_oldest:
                for table in self.readable_tables():
                    if table.layout.derived:
                        prune(table)
            elif removed:  # A removed call may have been the baseline of any later one.
                with self.location.lock("derive"):
                    self.reset_derived()
            with self.spans.locked():  # An item stays for as long as any call holds it, however old it is.
                self.nodes.sweep(self.spans)
            self.list_files(self.tables["nodes"])
            if low_on_space:
                self.vacuum(now=True)
            # This is written even if no span was left to remove, since a killed prune may have left derived rows.
            self.location.replace(LAST_REMOVAL, str(time.time_ns()).encode(), durable=False)
        return removed

    def vacuum(self, *, now: bool = False) -> None:
        """Delete the files that were replaced over an hour ago or, with `now`, all of them."""
        self.upgrade()
        with self.storage_errors():
            tables = list(self.readable_tables())
            # The deriver finds new spans in the log. Without it, everything would be derived from the start.
            derived_version = 0
            for table in tables:
                if table.name == "calls":
                    derived_version = table.marker("spans") or 0
            for table in tables:
                leftovers.vacuum(table, now=now)
                if not table.log_fault():
                    needed_from = derived_version + 1 if table is self.spans else None
                    table.trim_log(needed_from=needed_from)

    def publish(self) -> None:
        """Write what a user's own DuckDB needs: views.sql, and the lists of live files that it reads."""
        if not self.location.local:
            return
        for table in self.tables.values():
            self._write_if_changed(f"{table.name}.empty.parquet", _empty_file(table.layout))
        for table in self.readable_tables():
            self.list_files(table)
        self._write_if_changed("views.sql", views.script(self.location.root, self.models()).encode())

    def publish_if_moved(self) -> None:
        """Point views.sql at this folder, if the store was copied or moved here and can be written to."""
        if self.format != FORMAT or not self.location.local:
            return
        with suppress(OSError, LanescopeError):
            if views.literal(self.location.root).encode() not in (self.location.read("views.sql") or b""):
                self.publish()

    def _write_if_changed(self, name: str, data: bytes) -> None:
        if self.location.read(name) != data:
            self.location.replace(name, data)

    def list_files(self, table: Table) -> None:
        """Write TABLE.files, the list of the table's live files that views.sql reads."""
        with table.locked():
            table.snapshot()
            self._list_files(table)

    def _list_files(self, table: Table) -> None:
        if self.location.local:
            names = [f"{table.name}/{file.name}" for file in table.snapshot(refresh=False)[1]]
            listing = "\n".join(names or [f"{table.name}.empty.parquet"]) + "\n"
            with suppress(OSError):  # On a full disk, the commit stands without it.
                self.location.replace(f"{table.name}.files", listing.encode(), durable=False)


@cache
def _empty_file(layout: Layout) -> bytes:
    """Return a Parquet file that has the table's columns and no rows."""
    sink = io.BytesIO()
    pq.write_table(layout.schema.empty_table(), sink)
    return sink.getvalue()

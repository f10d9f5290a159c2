"""A store: opening or making one, adding spans, and keeping it tidy."""

import io
import os
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import datetime, timedelta
from functools import cached_property

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
from deltalake.exceptions import DeltaError

from lanescope.errors import LanescopeError
from lanescope.models.rules import Models, parse_models
from lanescope_collector.store import leftovers, rewrite, views
from lanescope_collector.store.datafiles import Damaged
from lanescope_collector.store.duplicates import NewRows
from lanescope_collector.store.formats import FORMAT, MARKER, read_format, write_format
from lanescope_collector.store.location import SPARE, locate
from lanescope_collector.store.migrations import MIGRATIONS, add_tables_and_columns
from lanescope_collector.store.nodes import Nodes
from lanescope_collector.store.schema import TABLES
from lanescope_collector.store.table import Conflict, Table, to_ms

# On a full disk even deleting rows fails, so ingest stops while there is still room to prune.
MIN_FREE_BYTES = 256 * 2**20
COMMIT_SECONDS = 5
SMALL_COMMIT_SPANS = 2048
LAST_REMOVAL = "rollups/removal"  # Changes with each, so that answers from before it are known.
_OWN_NAMES = {
    MARKER,
    "models.toml",
    "lost+found",
    *(f"{layout.name}.head" for layout in TABLES),
    *(layout.name for layout in TABLES),
}


class Store:
    format: int
    tables: dict[str, Table]  # Those that its format has.

    def __init__(self, address: str | os.PathLike[str], *, create: bool = False) -> None:
        """Opening writes nothing, unless `create` says that this is a writer."""
        self.location = locate(address)
        with self.storage_errors():
            if (found := read_format(self.location)) is None and self.location.read("views.sql"):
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
        self.tables = {each.name: Table(self.location, each) for each in TABLES if each.since_format <= found}
        self.format = found

    @property
    def spans(self) -> Table:
        return self.tables["spans"]

    @cached_property
    def nodes(self) -> Nodes:
        return Nodes(self.tables["nodes"])

    def follow_upgrade(self) -> None:
        """Take up the new tables, if a writer has upgraded the store since it was opened."""
        if self.format < FORMAT and (found := read_format(self.location) or self.format) != self.format:
            self._open(found)

    def upgrade(self) -> None:
        """Every writer calls this first. The marker goes last, so until then the store is whole in its old format."""
        if self.format == FORMAT:
            return
        with self.storage_errors(), ExitStack() as locks:
            for name in ("derive", *self.tables):
                locks.enter_context(self.location.lock(name))
            for number in range((read_format(self.location) or FORMAT) + 1, FORMAT + 1):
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
            remedy = (
                "Check its disk and permissions"
                if self.location.local
                else "Check the AWS_* keys and endpoint"
            )
            problem = " ".join(re.sub(r"\x1b\[\d+m", "", str(error)).split())[:400]
            for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
                problem = problem.replace(os.environ.get(key) or "\0", "***")
            message = f"the store {self.location.uri} cannot be used: {problem}. {remedy}."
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
        """One whose log is damaged must not stop the upkeep of the others."""
        for table in self.tables.values():
            try:
                table.snapshot()
            except Damaged:
                continue
            yield table

    def reset_derived(self) -> None:
        """Empty the derived tables, whatever state they are in. Hold the lock `derive`."""
        for table in (table for table in reversed(self.tables.values()) if table.layout.derived):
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
            unseen = NewRows(self.spans, batch)
            written = None
            file = None
            deadline = time.monotonic() + COMMIT_SECONDS
            while new := unseen.check(self.spans.snapshot()[1]):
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
        """Files of an older format slow every query for as long as they stay."""
        self._rewrite(rewrite.renew)

    def _rewrite(self, step: Callable[[Table], bool]) -> None:
        self.upgrade()
        with self.storage_errors():
            for table in self.readable_tables():
                while self.location.free_bytes() > MIN_FREE_BYTES + rewrite.MAX_MERGE_BYTES and step(table):
                    self.list_files(table)

    def prune(self, before: datetime, slack: timedelta = timedelta(0)) -> int:
        """Remove what is older than `before`, once anything is `slack` older still. Returns the spans removed."""
        self.upgrade()
        with self.storage_errors():
            dated = [table for table in self.readable_tables() if table.name != "nodes"]
            if not any(
                file.first_ms < to_ms(before - slack) for table in dated for file in table.snapshot()[1]
            ):
                return 0
        return self.remove(rewrite.Removal(last_ms=to_ms(before) - 1))

    def remove(self, removal: rewrite.Removal) -> int:
        """Returns the number of spans removed. On a disk that is nearly full, their room is freed at once."""
        self.upgrade()
        with self.storage_errors():
            if cramped := self.location.free_bytes() < MIN_FREE_BYTES:
                self.location.delete(SPARE)
                self.vacuum(now=True)

            def prune(table: Table) -> int:
                count = rewrite.prune(
                    table, removal, lambda: leftovers.vacuum(table, now=True) if cramped else None
                )
                self.list_files(table)
                return count

            removed = prune(self.spans)
            if not (removal.first_ms or removal.services):
                for table in (table for table in self.readable_tables() if table.layout.derived):
                    prune(table)
            elif removed:  # Any later call may have been judged by one that has gone.
                with self.location.lock("derive"):
                    self.reset_derived()
            with self.spans.locked():  # An item stays for as long as any call holds it, however old it is.
                self.nodes.sweep(self.spans)
            self.list_files(self.tables["nodes"])
            if cramped:
                self.vacuum(now=True)
            if removed:
                self.location.replace(LAST_REMOVAL, str(time.time_ns()).encode(), durable=False)
        return removed

    def vacuum(self, *, now: bool = False) -> None:
        """Delete the files that were replaced over an hour ago or, with `now`, all of them."""
        self.upgrade()
        with self.storage_errors():
            tables = list(self.readable_tables())
            # The deriver finds new spans in the log. Without it, everything would be derived from the start.
            derived = next((table.marker("spans") or 0 for table in tables if table.name == "calls"), 0)
            for table in tables:
                leftovers.vacuum(table, now=now)
                if not table.log_fault():
                    table.trim_log(needed_from=derived + 1 if table is self.spans else None)

    def publish(self) -> None:
        """Write what a user's own DuckDB needs: views.sql, and the lists of live files that it reads."""
        if not self.location.local:
            return
        for table in self.tables.values():
            pq.write_table(table.schema.empty_table(), sink := io.BytesIO())
            self._write_if_changed(f"{table.name}.empty.parquet", sink.getvalue())
        for table in self.readable_tables():
            self.list_files(table)
        self._write_if_changed("views.sql", views.script(self.location.root, self.models()).encode())

    def _write_if_changed(self, name: str, data: bytes) -> None:
        if self.location.read(name) != data:
            self.location.replace(name, data)

    def list_files(self, table: Table) -> None:
        with table.locked():
            table.snapshot()
            self._list_files(table)

    def _list_files(self, table: Table) -> None:
        if self.location.local:
            names = [f"{table.name}/{file.name}" for file in table.snapshot(refresh=False)[1]]
            listing = "\n".join(names or [f"{table.name}.empty.parquet"]) + "\n"
            with suppress(OSError):  # On a full disk, the commit stands without it.
                self.location.replace(f"{table.name}.files", listing.encode(), durable=False)

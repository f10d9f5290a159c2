"""A store: opening or making one, adding spans, and keeping it tidy."""

import io
import os
import random
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from functools import cached_property

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
from deltalake.exceptions import DeltaError

from lanescope.errors import LanescopeError
from lanescope.models.rules import Models, parse_models
from lanescope.prompts.tree import Node
from lanescope_collector.store import rewrite, views
from lanescope_collector.store.duplicates import Survivors
from lanescope_collector.store.formats import FORMAT, MARKER, read_format, write_format
from lanescope_collector.store.location import locate
from lanescope_collector.store.migrations import MIGRATIONS, add_tables_and_columns
from lanescope_collector.store.nodes import Nodes
from lanescope_collector.store.schema import TABLES
from lanescope_collector.store.table import Conflict, Table, to_ms

# On a full disk even deleting rows fails, so ingest stops while there is still room to prune.
MIN_FREE_BYTES = 256 * 2**20
COMMIT_SECONDS = 5
_OWN_NAMES = {MARKER, "models.toml", "lost+found", *(layout.name for layout in TABLES)}


class Store:
    format: int
    tables: dict[str, Table]  # Those that its format has.

    def __init__(self, address: str | os.PathLike[str], *, create: bool = False) -> None:
        """Opening writes nothing, unless `create` says that this is a writer."""
        self.location = locate(address)
        with self.reaching():
            if (found := read_format(self.location)) is None and not create:
                if not self.location.local:
                    self.location.prepare()  # A missing bucket is the likelier mistake.
                message = f"there is no store at {self.location.uri}. Check --store, or run `lanescope watch` or `serve`."
                raise LanescopeError("store_missing", message)
            self._open(found or self._create())
            if create:
                self.upgrade()
                self.publish()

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
        with self.reaching(), ExitStack() as locks:
            for name in ("derive", *self.tables):
                locks.enter_context(self.location.lock(name))
            for number in range((read_format(self.location) or FORMAT) + 1, FORMAT + 1):
                MIGRATIONS[number](self.location)
            write_format(self.location)
        self._open(FORMAT)
        self.publish()

    @contextmanager
    def reaching(self) -> Iterator[None]:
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

    def models(self) -> Models:
        return parse_models(self.location.read("models.toml") or b"", f"{self.location.uri}/models.toml")

    def check_room(self) -> None:
        if self.location.free_bytes() < MIN_FREE_BYTES:
            message = (
                f"under 256 MiB is free for {self.location.uri}. Free space, or run `lanescope store prune`."
            )
            raise LanescopeError("disk_full", message)

    def append(self, batch: pa.Table, prompts: Iterable[tuple[Node, int]] = ()) -> list[int]:
        """Store the rows that are new, and return their indexes. Once it returns, they survive a power cut.

        `prompts` are the last nodes that the rows name, each with its call's time in milliseconds.
        """
        self.upgrade()
        with self.reaching(), self.spans.locked():
            self.check_room()
            prompts = list(prompts)
            self._add_nodes(prompts)  # First, so that no stored call lacks its items.
            survivors, written, file = Survivors(self.spans, batch), None, None
            deadline = time.monotonic() + COMMIT_SECONDS
            while new := survivors.check(self.spans.snapshot()[1]):
                if new != written:
                    rows = batch if len(new) == batch.num_rows else batch.take(new)
                    file, written = self.spans.write(rewrite.row_groups([rows])), new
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
                self._add_nodes(prompts)  # With no lock, a prune may have taken some in between.
        return new

    def _add_nodes(self, prompts: list[tuple[Node, int]]) -> None:
        if prompts and self.nodes.add(prompts):
            self.list_files(self.tables["nodes"])

    def compact(self) -> None:
        self.upgrade()
        with self.reaching():
            for table in self.tables.values():
                while (
                    self.location.free_bytes() > MIN_FREE_BYTES + rewrite.MAX_MERGE_BYTES
                    and rewrite.compact(table)
                ):
                    self.list_files(table)

    def prune(self, before: datetime, slack: timedelta = timedelta(0)) -> int:
        """Remove what is older than `before`, once anything is `slack` older still. Returns the spans removed."""
        self.upgrade()
        removed, due = {}, to_ms(before - slack)
        with self.reaching():
            dated = [table for name, table in self.tables.items() if name != "nodes"]
            if not any(file.first_ms < due for table in dated for file in table.snapshot()[1]):
                return 0
            for name, table in self.tables.items():
                if table in dated:
                    removed[name] = rewrite.prune(table, to_ms(before))
                else:  # An item stays for as long as any call holds it, however old it is.
                    with self.spans.locked():
                        self.nodes.sweep(self.spans)
                self.list_files(table)
        return removed["spans"]

    def vacuum(self, *, now: bool = False) -> None:
        """Delete the files that were replaced over an hour ago or, with `now`, all of them."""
        self.upgrade()
        with self.reaching():
            for table in self.tables.values():
                table.vacuum(now)
            # The deriver finds new spans in the log. Without it, everything would be derived from the start.
            derived = self.tables["calls"].marker("spans") or 0
            for table in self.tables.values():
                table.trim_log(needed_from=derived + 1 if table is self.spans else None)

    def publish(self) -> None:
        """Write what a user's own DuckDB needs: views.sql, and the lists of live files that it reads."""
        if not self.location.local:
            return
        for table in self.tables.values():
            pq.write_table(table.schema.empty_table(), sink := io.BytesIO())
            self._write_if_changed(f"{table.name}.empty.parquet", sink.getvalue())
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
            self.location.replace(f"{table.name}.files", listing.encode(), durable=False)

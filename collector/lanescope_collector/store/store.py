"""A store: opening or making one, adding spans, and keeping it tidy."""

import io
import json
import os
import random
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq
from deltalake.exceptions import DeltaError

from lanescope.errors import LanescopeError
from lanescope_collector.store import rewrite, schema, views
from lanescope_collector.store.duplicates import Survivors
from lanescope_collector.store.location import Location, locate
from lanescope_collector.store.models import Models, load_models
from lanescope_collector.store.table import Conflict, Table, to_ms

MARKER = "lanescope.json"
# On a full disk even deleting rows fails, so ingest stops while there is still room to prune.
MIN_FREE_BYTES = 256 * 2**20
COMMIT_SECONDS = 5
_OWN_NAMES = {MARKER, "spans", "cache_calls", "models.toml", "lost+found"}


class Store:
    def __init__(self, address: str | os.PathLike[str], *, create: bool = False) -> None:
        self.location = locate(address)
        with self.reaching():
            marker = self.location.read(MARKER)
            if marker is not None:
                _check_format(marker, self.location)
            elif create:
                self._create()
            else:
                if not self.location.local:
                    self.location.prepare()  # A missing bucket is the likelier mistake.
                message = f"there is no store at {self.location.uri}. Check --store, or run `lanescope serve` or `ingest`."
                raise LanescopeError("store_missing", message)
            self.spans = Table(self.location, "spans", schema.SPANS)
            self.cache_calls = Table(self.location, "cache_calls", schema.CACHE_CALLS)
            if create:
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

    def _create(self) -> None:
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
            for name, columns in (("spans", schema.SPANS), ("cache_calls", schema.CACHE_CALLS)):
                Table(location, name, columns, create=True).sync_log()
            location.replace(MARKER, json.dumps({"format": schema.FORMAT}).encode())

    def models(self) -> Models:
        return load_models(self.location)

    def check_room(self) -> None:
        if self.location.free_bytes() < MIN_FREE_BYTES:
            message = (
                f"under 256 MiB is free for {self.location.uri}. Free space, or run `lanescope store prune`."
            )
            raise LanescopeError("disk_full", message)

    def append(self, batch: pa.Table) -> list[int]:
        """Store the rows that are new, and return their indexes. Once it returns, they survive a power cut."""
        with self.reaching(), self.spans.locked():
            self.check_room()
            survivors, written, file = Survivors(self.spans, batch), None, None
            deadline = time.monotonic() + COMMIT_SECONDS
            while new := survivors.check(self.spans.snapshot()[1]):
                if new != written:
                    rows = batch if len(new) == batch.num_rows else batch.take(new)
                    file, written = self.spans.write(rewrite.by_kind([rows])), new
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
        return new

    def compact(self) -> None:
        with self.reaching():
            for table in (self.spans, self.cache_calls):
                while (
                    self.location.free_bytes() > MIN_FREE_BYTES + rewrite.MAX_MERGE_BYTES
                    and rewrite.compact(table)
                ):
                    self.list_files(table)

    def prune(self, before: datetime, slack: timedelta = timedelta(0)) -> int:
        """Remove what is older than `before`, and return the number of spans removed."""
        removed = []
        with self.reaching():
            for table in (self.spans, self.cache_calls):
                removed.append(rewrite.prune(table, to_ms(before), slack // timedelta(milliseconds=1)))
                self.list_files(table)
        return removed[0]

    def vacuum(self, *, now: bool = False) -> None:
        """Delete the files that were replaced over an hour ago or, with `now`, all of them."""
        with self.reaching():
            self.spans.vacuum(now)
            self.cache_calls.vacuum(now)
            self.cache_calls.trim_log()
            # The cache views find new spans in the log. Without it, they would be derived from the start.
            self.spans.trim_log(needed_from=(self.cache_calls.marker("spans") or 0) + 1)

    def publish(self) -> None:
        """Write what a user's own DuckDB needs: views.sql, and the lists of live files that it reads."""
        if not self.location.local:
            return
        for table in (self.spans, self.cache_calls):
            if self.location.read(f"{table.name}.empty.parquet") is None:
                pq.write_table(table.schema.empty_table(), sink := io.BytesIO())
                self.location.replace(f"{table.name}.empty.parquet", sink.getvalue())
            self.list_files(table)
        script = views.script(self.location.root, self.models()).encode()
        if self.location.read("views.sql") != script:
            self.location.replace("views.sql", script)

    def list_files(self, table: Table) -> None:
        with table.locked():
            table.snapshot()
            self._list_files(table)

    def _list_files(self, table: Table) -> None:
        if self.location.local:
            names = [f"{table.name}/{file.name}" for file in table.snapshot(refresh=False)[1]]
            listing = "\n".join(names or [f"{table.name}.empty.parquet"]) + "\n"
            self.location.replace(f"{table.name}.files", listing.encode(), durable=False)


def _check_format(marker: bytes, location: Location) -> None:
    try:
        found = json.loads(marker)["format"]
    except (ValueError, KeyError, TypeError):
        raise LanescopeError("store_damaged", f"{location.uri}/{MARKER} is damaged. Restore it.") from None
    if found != schema.FORMAT:
        message = f"{location.uri} has store format {found}; this lanescope reads {schema.FORMAT}. Upgrade lanescope."
        raise LanescopeError("store_too_new", message)

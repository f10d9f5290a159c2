"""Sets damaged files aside, takes back what is intact, and says what is gone. Nothing is deleted but derived data."""

import json
import os
import time
from contextlib import suppress
from datetime import datetime

import pyarrow as pa
from msgspec import Struct

from lanescope_collector.store import datafiles, delta_log, health, leftovers, losses, rewrite
from lanescope_collector.store.datafiles import Damaged, DataFile
from lanescope_collector.store.duplicates import NewRows
from lanescope_collector.store.formats import MARKER, read_format, write_format
from lanescope_collector.store.location import Location, locate
from lanescope_collector.store.losses import Loss
from lanescope_collector.store.schema import FORMAT
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import Table, to_ms
from lanescope_collector.wording import count

_UNKNOWN_ROWS = -1  # The row count of a damaged file that neither the log nor its own name describes.


class Repaired(Struct):
    """What a repair did, as sentences for the user, and what it could not recover."""

    done: list[str] = []
    lost: list[Loss] = []


def repair(address: str | os.PathLike[str]) -> tuple[Store, Repaired]:
    """Repair a store, and report what was done. The derived tables are left empty if anything was changed."""
    report = Repaired()
    _repair_marker(locate(address), report)
    store = Store(address)
    with store.storage_errors():
        with store.location.lock("derive"):
            for table in store.tables.values():
                if table.layout.derived:
                    continue
                with table.locked():
                    _TableRepair(table, report).run()
            if report.done or health.check(store):
                store.reset_derived()
                report.done.append("The derived tables are made again.")
        store.upgrade()
        store.publish()
    return store, report


def _repair_marker(location: Location, report: Repaired) -> None:
    with suppress(Damaged):
        if read_format(location) or not location.listing("spans/_delta_log"):
            return
    has_nodes = bool(location.listing("nodes/_delta_log"))  # Format 1 had no table of nodes.
    # Every later format only adds columns, and the upgrade that follows adds any that are missing.
    write_format(location, 2 if has_nodes else 1)
    report.done.append(f"Wrote {MARKER} again.")


class _TableRepair:
    """Repairs one table, which must be locked. `_entries` holds the files that it had before the repair."""

    def __init__(self, table: Table, report: Repaired) -> None:
        self._table = table
        self._location = table.location
        self._report = report
        self._aside = f"damaged/{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}/{table.name}"
        self._entries = {entry.base_name: entry for entry in leftovers.stored(table)}

    def run(self) -> None:
        table = self._table
        replaced = leftovers.replaced(self._table)
        listed, log_is_sound = self._listed(replaced)
        intact = {
            name: leftovers.intact(table, self._entries[name])
            for name in self._entries.keys() - replaced.keys()
        }
        if log_is_sound:
            damaged = {file.name: file for file in listed if intact.get(file.name) != file}
        else:
            # An entry that was altered can name a file that never was. Then there is an intact one of the same size.
            listed_names = {file.name for file in listed}
            unlisted_sizes = {file.size for file in intact.values() if file and file.name not in listed_names}
            damaged = {}
            for file in listed:
                if not intact.get(file.name) and file.size not in unlisted_sizes:
                    damaged[file.name] = file
            self._new_log()
        for name, intact_file in intact.items():
            if intact_file is not None or name in damaged:
                continue
            if log_is_sound:
                # The file was never committed, so nothing that was acknowledged is lost with it.
                self._set_aside(name)
            else:
                unknown = DataFile(name=name, size=0, rows=_UNKNOWN_ROWS, first_ms=0, last_ms=0)
                damaged[name] = datafiles.from_name(name, size=0) or unknown
        if log_is_sound and damaged:
            table.snapshot()
            table.commit(add=[], remove=list(damaged.values()))
        live = {file.name for file in table.snapshot()[1]}
        uncommitted = [file for file in intact.values() if file and file.name not in live]
        uncommitted.sort(key=lambda file: file.rows, reverse=True)
        taken = sum(map(self._commit_missing_rows, uncommitted))
        if taken and log_is_sound:
            self._report.done.append(
                f"Took back {count(taken, 'row')} of {table.name} from files that were in no commit."
            )
        for file in damaged.values():
            self._recover(file)
        for suspect in self._location.listing(f"{table.name}/_damaged"):
            self._location.delete(f"{table.name}/_damaged/{suspect.base_name}")

    def _listed(self, replaced: dict[str, float]) -> tuple[list[DataFile], bool]:
        """Return the files that should be live, and whether the log can be trusted."""
        table = self._table
        with suppress(Damaged):
            files = table.snapshot()[1]
            complete = read_format(self._location) != FORMAT or not table.missing_columns()
            if complete and not (table.log_fault() or delta_log.faults(self._location, table.name)):
                return files, True
        added = (_file_of_action(action) for action in delta_log.actions(self._location, table.name, "add"))
        return [file for file in added if file and file.name not in replaced], False

    def _new_log(self) -> None:
        table = self._table
        folder = f"{self._table.name}/_delta_log"
        gone = "\n".join(leftovers.replaced(table))  # The old log's removals must outlive it.
        self._location.replace(f"{table.name}/_replaced/before-repair-{time.time_ns()}", gone.encode())
        for entry in self._location.listing(folder):
            self._location.move(f"{folder}/{entry.base_name}", f"{self._aside}/_delta_log/{entry.base_name}")
        table.create()
        self._report.done.append(f"Made a new log for {table.name}. The old one is in {self._aside}.")

    def _commit_missing_rows(self, file: DataFile, *, copy: bool = False) -> int:
        """Commit the rows that are not stored yet, and return their number."""
        table = self._table
        live = self._table.snapshot()[1]
        missing = leftovers.missing_rows(table, file, live)
        if missing == file.rows and not copy:
            table.commit([file])
            return missing
        if not missing:
            return 0
        return self._commit_new_rows(list(rewrite.read_rows(table, [file])))

    def _commit_new_rows(self, groups: list[pa.Table]) -> int:
        table = self._table
        live = self._table.snapshot()[1]

        def only_new(rows: pa.Table) -> pa.Table:
            indexes = NewRows(table, rows).check(live)
            return rows.take(pa.array(indexes, pa.int64()))

        new = map(only_new, groups)
        if file := table.write(rewrite.row_groups(new)):
            table.commit([file])
        return file.rows if file else 0

    def _recover(self, file: DataFile) -> None:
        """Recover a damaged file's rows from the files that were merged into it, and from its undamaged pages."""
        table = self._table
        found = 0
        for name in leftovers.merged_into(table, file.name):
            if name not in self._entries:
                continue
            if source := leftovers.intact(table, self._entries[name]):
                found += self._commit_missing_rows(source, copy=True)
        if found < file.rows:
            found += self._commit_new_rows(self._sound_groups(file))
        if file.rows < 0:
            self._record_loss(Loss(table.name, file.name, rows=None, first_ms=None, last_ms=None))
        elif found < file.rows:
            self._record_loss(
                Loss(
                    table.name,
                    file.name,
                    rows=file.rows - found,
                    first_ms=file.first_ms,
                    last_ms=file.last_ms,
                )
            )
        self._set_aside(file.name)
        if found:
            self._report.done.append(f"Recovered {count(found, 'row')} of it.")

    def _record_loss(self, loss: Loss) -> None:
        self._report.lost.append(loss)
        losses.add(self._location, [loss])

    def _sound_groups(self, file: DataFile) -> list[pa.Table]:
        """Return the undamaged row groups of a damaged file.

        If no page fails its checksum, the damage is in the footer, so no row group can be trusted.
        """
        groups = []
        checksum_failed = False
        with suppress(OSError, pa.ArrowException, ValueError), self._table.open(file) as parquet:
            for index in range(parquet.num_row_groups):
                try:
                    groups.append(self._table.conform(parquet.read_row_group(index)).cast(self._table.schema))
                except OSError as error:
                    checksum_failed |= "checksum" in str(error).lower()
        return groups if checksum_failed else []

    def _set_aside(self, name: str) -> None:
        path = f"{self._table.name}/{name}"
        self._location.move(path, f"{self._aside}/{name}")
        if name in self._entries:
            self._report.done.append(f"Set {path} aside, in {self._aside}.")
        else:
            self._report.done.append(f"{path} is missing.")


def _file_of_action(action: dict[str, str]) -> DataFile | None:
    """Return the file that an `add` action of the log describes, or None if the action is malformed."""
    try:
        stats = json.loads(action["stats"])
        first_ms = to_ms(datetime.fromisoformat(stats["minValues"]["time"]))
        last_ms = to_ms(datetime.fromisoformat(stats["maxValues"]["time"]))
        name = action["path"]
        size = int(action["size"])
        if file := datafiles.from_name(name, size):
            return file
        return DataFile(name=name, size=size, rows=stats["numRecords"], first_ms=first_ms, last_ms=last_ms)
    except (ValueError, KeyError, TypeError):
        return None

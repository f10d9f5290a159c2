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
from lanescope_collector.store.formats import FORMAT, MARKER, read_format, write_format
from lanescope_collector.store.location import Location, locate
from lanescope_collector.store.losses import Loss
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import Table, to_ms
from lanescope_collector.wording import count


class Repaired(Struct):
    done: list[str] = []
    lost: list[Loss] = []


def repair(address: str | os.PathLike[str]) -> tuple[Store, Repaired]:
    """The derived tables are left empty if anything was changed."""
    report = Repaired()
    _mend_marker(locate(address), report)
    store = Store(address)
    with store.storage_errors():
        with store.location.lock("derive"):
            for table in (table for table in store.tables.values() if not table.layout.derived):
                with table.locked():
                    _Mending(table, report).run()
            if report.done or health.check(store):
                store.reset_derived()
                report.done.append("The derived tables are made again.")
        store.upgrade()
        store.publish()
    return store, report


def _mend_marker(location: Location, report: Repaired) -> None:
    with suppress(Damaged):
        if read_format(location) or not location.listing("spans/_delta_log"):
            return
    write_format(location, FORMAT if location.listing("nodes/_delta_log") else 1)
    report.done.append(f"Wrote {MARKER} again.")


class _Mending:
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
            sizes = {
                file.size
                for file in intact.values()
                if file and file.name not in {each.name for each in listed}
            }
            damaged = {
                file.name: file for file in listed if not intact.get(file.name) and file.size not in sizes
            }
            self._new_log()
        for name in (name for name, file in intact.items() if file is None and name not in damaged):
            # Under a sound log it was never committed, so nothing that was acknowledged is lost with it.
            if not log_is_sound:
                known = datafiles.from_name(name, 0)
                damaged[name] = known or DataFile(name, 0, -1, 0, 0)
            else:
                self._set_aside(name)
        if log_is_sound and damaged:
            table.snapshot()
            table.commit([], list(damaged.values()))
        live = {file.name for file in table.snapshot()[1]}
        waiting = sorted(
            (file for file in intact.values() if file and file.name not in live), key=lambda file: -file.rows
        )
        taken = sum(map(self._take, waiting))
        if taken and log_is_sound:
            self._report.done.append(
                f"Took back {count(taken, 'row')} of {table.name} from files that were in no commit."
            )
        for file in damaged.values():
            self._recover(file)
        for accused in self._location.listing(f"{table.name}/_damaged"):
            self._location.delete(f"{table.name}/_damaged/{accused.base_name}")

    def _listed(self, replaced: dict[str, float]) -> tuple[list[DataFile], bool]:
        """The files that should be live, and whether the log can be trusted."""
        table = self._table
        with suppress(Damaged):
            files = table.snapshot()[1]
            complete = read_format(self._location) != FORMAT or not table.missing_columns()
            if complete and not (table.log_fault() or delta_log.faults(self._location, table.name)):
                return files, True
        added = (_stated(action) for action in delta_log.actions(self._location, table.name, "add"))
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

    def _take(self, file: DataFile, *, copy: bool = False) -> int:
        """Commit the rows that are not stored yet, and return their number."""
        table = self._table
        live = self._table.snapshot()[1]
        if (missing := leftovers.missing_rows(table, file, live)) == file.rows and not copy:
            table.commit([file])
            return missing
        return self._add(list(rewrite.read_rows(table, [file]))) if missing else 0

    def _add(self, groups: list[pa.Table]) -> int:
        table = self._table
        live = self._table.snapshot()[1]
        new = (rows.take(pa.array(NewRows(table, rows).check(live), pa.int64())) for rows in groups)
        if file := table.write(rewrite.row_groups(new)):
            table.commit([file])
        return file.rows if file else 0

    def _recover(self, file: DataFile) -> None:
        """From the files that were merged into it, if they are still there, and from its own pages that are sound."""
        table = self._table
        found = 0
        for name in leftovers.merged_into(table, file.name):
            if name in self._entries and (source := leftovers.intact(table, self._entries[name])):
                found += self._take(source, copy=True)
        if found < file.rows:
            found += self._add(self._sound_groups(file))
        if found < file.rows or file.rows < 0:
            facts = (file.rows - found, file.first_ms, file.last_ms) if file.rows >= 0 else (None, None, None)
            self._report.lost.append(loss := Loss(table.name, file.name, *facts))
            losses.add(self._location, [loss])
        self._set_aside(file.name)
        self._report.done += [f"Recovered {count(found, 'row')} of it."] * bool(found)

    def _sound_groups(self, file: DataFile) -> list[pa.Table]:
        """None unless some page fails its checksum: otherwise the damage is in the footer, which says what pages mean."""
        groups = []
        located = False
        with suppress(OSError, pa.ArrowException, ValueError), self._table.open(file) as parquet:
            for index in range(parquet.num_row_groups):
                try:
                    groups.append(self._table.conform(parquet.read_row_group(index)).cast(self._table.schema))
                except OSError as error:
                    located |= "checksum" in str(error).lower()
        return groups if located else []

    def _set_aside(self, name: str) -> None:
        path = f"{self._table.name}/{name}"
        self._location.move(path, f"{self._aside}/{name}")
        self._report.done.append(
            f"Set {path} aside, in {self._aside}." if name in self._entries else f"{path} is missing."
        )


def _stated(action: dict[str, str]) -> DataFile | None:
    try:
        stats = json.loads(action["stats"])
        first, last = (
            to_ms(datetime.fromisoformat(stats[end]["time"])) for end in ("minValues", "maxValues")
        )
        return datafiles.from_name(action["path"], int(action["size"])) or DataFile(
            action["path"], int(action["size"]), stats["numRecords"], first, last
        )
    except (ValueError, KeyError, TypeError):
        return None

"""What a store holds, and whether all of it can be read."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from lanescope_collector.store import delta_log, leftovers
from lanescope_collector.store.datafiles import Damaged, DataFile
from lanescope_collector.store.formats import FORMAT
from lanescope_collector.store.schema import TABLES
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import Table, from_ms
from lanescope_collector.wording import count


def describe(store: Store) -> dict[str, Any]:
    with store.storage_errors():
        version, files = store.spans.snapshot()
    return {
        "store": store.location.uri,
        "format": store.format,
        "version": version,
        "spans": sum(file.rows for file in files),
        "files": len(files),
        "bytes": sum(file.size for file in files),
        "first": from_ms(min(file.first_ms for file in files)) if files else None,
        "last": from_ms(max(file.last_ms for file in files)) if files else None,
    }


class Damage(Struct, frozen=True):
    """What is known to be wrong, by table. Each fault names its file."""

    faults: dict[str, list[str]] = {}
    files: dict[
        str, list[DataFile]
    ] = {}  # Those that can be trusted. A table whose log cannot be read has none.
    versions: dict[str, int] = {}

    @property
    def of_sources(self) -> list[str]:
        return [fault for each in TABLES if not each.derived for fault in self.faults.get(each.name, ())]

    @property
    def of_derived(self) -> list[str]:
        return [fault for each in TABLES if each.derived for fault in self.faults.get(each.name, ())]


def look(store: Store) -> Damage:
    """Moves every table to its newest commit. It is quick, and does not read every byte of a large store."""
    damage = Damage({}, {}, {})
    # Derived tables first: they must not be newer than the spans that they are read with.
    for name, table in reversed(store.tables.items()):
        for _ in range(2):  # A file can be replaced and deleted between the two steps.
            try:
                with table.hold_snapshot():
                    (damage.versions[name], files) = table.snapshot()
                    faults = table.file_faults()
                    log = table.log_fault()
            except Damaged as error:
                damage.versions[name] = -1
                files = []
                faults = {}
                log = error.problem
            if not (faults or log):
                break
        damage.files[name] = [file for file in files if file not in faults]
        if faults or log:
            damage.faults[name] = [*filter(None, [log]), *faults.values()]
    return damage


def scrub(table: Table, files: Iterable[DataFile]) -> None:
    """Read every byte of these files, and make any damage known."""
    for file in files:
        if table.inspector.examine(file) and file in table.snapshot()[1]:
            table.inspector.mark_suspect(file)


def check(store: Store) -> list[str]:
    """Read every file against its checksum, and look for lost commits and orphaned files."""
    with store.storage_errors():
        problems = [fault for faults in look(store).faults.values() for fault in faults]
        for table in store.readable_tables():
            problems += delta_log.faults(store.location, table.name)
            problems += filter(None, map(table.inspector.examine, table.snapshot()[1]))
            if store.format == FORMAT and table.missing_columns():
                problems.append(
                    f"{store.location.uri}/{table.name}/_delta_log states other columns than it should"
                )
            # With no lock on object storage, a young file may be about to be committed.
            for name, rows in (
                () if table.layout.derived else leftovers.orphans(table, 0 if store.location.local else 60)
            ):
                problems += [
                    f"{store.location.uri}/{table.name}/{name} is in no commit, and alone holds {count(rows, 'row')}"
                ] * bool(rows)
    return list(dict.fromkeys(problems))

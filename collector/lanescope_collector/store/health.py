"""What a store holds, and whether all of it can be read."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from lanescope_collector.store import delta_log, leftovers
from lanescope_collector.store.datafiles import Damaged, DataFile
from lanescope_collector.store.schema import FORMAT, TABLES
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
    # These are the files that can be trusted. A table whose log cannot be read has none.
    files: dict[str, list[DataFile]] = {}
    versions: dict[str, int] = {}

    @property
    def of_sources(self) -> list[str]:
        """Return the faults of the tables that cannot be derived again."""
        return self._faults_of(derived=False)

    @property
    def of_derived(self) -> list[str]:
        """Return the faults of the derived tables."""
        return self._faults_of(derived=True)

    def _faults_of(self, *, derived: bool) -> list[str]:
        found: list[str] = []
        for layout in TABLES:
            if layout.derived == derived:
                found += self.faults.get(layout.name, ())
        return found


def quick_check(store: Store) -> Damage:
    """Move every table to its newest commit, and return the damage that a quick, partial check finds."""
    damage = Damage(faults={}, files={}, versions={})
    # Derived tables first: they must not be newer than the spans that they are read with.
    for name, table in reversed(store.tables.items()):
        for _ in range(2):  # A file can be replaced and deleted between the two steps.
            try:
                with table.hold_snapshot():
                    (damage.versions[name], files) = table.snapshot()
                    faults = table.file_faults()
                    log_fault = table.log_fault()
            except Damaged as error:
                damage.versions[name] = -1
                files = []
                faults = {}
                log_fault = error.problem
            if not (faults or log_fault):
                break
        damage.files[name] = [file for file in files if file not in faults]
        problems = list(faults.values())
        if log_fault:
            problems.insert(0, log_fault)
        if problems:
            damage.faults[name] = problems
    return damage


def scrub(table: Table, files: Iterable[DataFile]) -> None:
    """Read every byte of these files, and make any damage known."""
    for file in files:
        if table.inspector.examine(file) and file in table.snapshot()[1]:
            table.inspector.mark_suspect(file)


def check(store: Store) -> list[str]:
    """Read every file against its checksum, and look for lost commits and orphaned files."""
    with store.storage_errors():
        problems = [fault for faults in quick_check(store).faults.values() for fault in faults]
        for table in store.readable_tables():
            problems += delta_log.faults(store.location, table.name)
            problems += filter(None, map(table.inspector.examine, table.snapshot()[1]))
            if store.format == FORMAT and table.missing_columns():
                problems.append(
                    f"{store.location.uri}/{table.name}/_delta_log states other columns than it should"
                )
            if table.layout.derived:
                continue
            # With no lock on object storage, a young file may be about to be committed.
            min_age_seconds = 0 if store.location.local else 60
            for name, rows in leftovers.orphans(table, min_age_seconds):
                if rows:
                    path = f"{store.location.uri}/{table.name}/{name}"
                    problems.append(f"{path} is in no commit, and alone holds {count(rows, 'row')}")
    return list(dict.fromkeys(problems))

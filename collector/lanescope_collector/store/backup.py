"""Copies a store as it was at one moment, while its writers go on."""

import shutil
from pathlib import Path

from lanescope.errors import LanescopeError
from lanescope_collector.store import health, losses, pruned
from lanescope_collector.store.datafiles import Damaged, DataFile, is_intact
from lanescope_collector.store.location import PROJECTS
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import Table

_SETTINGS = ("models.toml", PROJECTS, pruned.NAME, losses.NAME)


def back_up(store: Store, folder: Path) -> Store:
    """Make a new store in `folder` with all that cannot be derived. A backup that fails leaves nothing there."""
    with store.storage_errors():
        if folder.exists() and any(folder.iterdir()):
            raise LanescopeError("file_exists", f"{folder} is not empty. Name a new folder.")
        if faults := health.quick_check(store).of_sources:
            raise Damaged(faults[0])
        sources = [table for table in store.tables.values() if not table.layout.derived]
        # A call's items are stored before its span and are pruned under this lock, so the spans are listed first.
        # Their files stay for an hour after a merge replaces them.
        with store.spans.locked():
            listed = [(table, table.snapshot()[1]) for table in sources]
        draft = folder.absolute().with_name(f".{folder.name}.partial")
        shutil.rmtree(draft, ignore_errors=True)
        try:
            copy = Store(draft, create=True)
            for table, files in listed:
                _copy_table(table, files, copy.tables[table.name])
            for name in _SETTINGS:
                if content := store.location.read(name):
                    copy.location.replace(name, content)
            draft.replace(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return Store(folder, create=True)


def _copy_table(source: Table, files: list[DataFile], target: Table) -> None:
    for file in files:
        draft = target.location.draft(target.name)
        with (
            source.location.filesystem.open_input_stream(source.path(file)) as stream,
            draft.open("wb") as sink,
        ):
            shutil.copyfileobj(stream, sink)
        target.location.keep(draft, f"{target.name}/{file.name}")
        if not is_intact(target.location.filesystem, target.path(file), file):
            raise Damaged(f"{source.path(file)} is damaged")
    with target.locked():
        target.snapshot()
        target.commit(files)

"""Steps from one format to the next. Each only adds, and is safe to repeat, so a kill at any point does no harm."""

from collections.abc import Callable

from lanescope_collector.store.location import Location
from lanescope_collector.store.schema import TABLES
from lanescope_collector.store.table import Table


def add_tables_and_columns(location: Location) -> None:
    """Create any missing tables and columns. Existing files read as null in the new columns."""
    for layout in TABLES:
        table = Table(location, layout, create=True)
        table.add_missing_columns()
        table.sync_log()


# The key is the format that a step leads to. Derived rows are not migrated: the deriver sees that they are of older rules.
MIGRATIONS: dict[int, Callable[[Location], None]] = {2: add_tables_and_columns, 3: add_tables_and_columns}

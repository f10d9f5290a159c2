"""What upkeep tells the collector's monitoring."""

from msgspec import Struct


class TaskFailed(Struct):
    """A round of work raised, and will be tried again."""


class DiskUsage(Struct):
    """The store's free space and its number of span files, after a round of merging."""

    free_bytes: float | None  # None where there is no limit.
    live_files: int


class DamageFound(Struct):
    """The result of a check for damage. `faults` is empty if there is none, and `root` is the store's location."""

    faults: list[str]
    root: str


UpkeepEvent = TaskFailed | DiskUsage | DamageFound

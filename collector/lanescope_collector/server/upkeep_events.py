"""What upkeep tells the collector's monitoring."""

from msgspec import Struct


class TaskFailed(Struct):
    """A round of work raised, and will be tried again."""


class DiskUsage(Struct):
    free_bytes: float | None  # None where there is no limit.
    live_files: int


class DamageFound(Struct):
    faults: list[str]
    root: str


UpkeepEvent = TaskFailed | DiskUsage | DamageFound

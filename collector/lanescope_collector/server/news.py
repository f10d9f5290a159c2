"""What upkeep tells the collector's monitoring."""

from msgspec import Struct


class Failed(Struct):
    """A round of work raised, and will be tried again."""


class Stock(Struct):
    free_bytes: float | None  # None where there is no limit.
    live_files: int


class Faults(Struct):
    faults: list[str]
    root: str


News = Failed | Stock | Faults

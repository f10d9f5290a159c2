"""What upkeep tells the collector's monitoring, in a form that can cross from one process to another."""

from msgspec import Struct

from lanescope_collector.server.call_metrics import Change


class Failed(Struct, tag=True):
    """A round of work raised, and will be tried again."""


class Stock(Struct, tag=True):
    free_bytes: float | None  # None where there is no limit.
    live_files: int


class Faults(Struct, tag=True):
    faults: list[str]
    root: str


class Counted(Struct, tag=True):
    changes: list[Change]


News = Failed | Stock | Faults | Counted

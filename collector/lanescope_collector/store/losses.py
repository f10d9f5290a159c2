"""The record of what repairs could not bring back, so that figures from those times never look complete."""

import msgspec
from msgspec import Struct

from lanescope_collector.store.location import Location
from lanescope_collector.store.table import from_ms
from lanescope_collector.wording import count

NAME = "damaged/losses.json"
_MAX_SHOWN = 3


class Loss(Struct, frozen=True):
    table: str
    file: str
    rows: int | None  # None if neither the log nor the name says.
    first_ms: int | None
    last_ms: int | None

    def in_words(self) -> str:
        if self.rows is None or self.first_ms is None or self.last_ms is None:
            return f"What {self.table}/{self.file} held is gone, and how much that was is not known."
        when = " to ".join(f"{from_ms(end):%Y-%m-%d %H:%M:%S}" for end in (self.first_ms, self.last_ms))
        if self.table == "spans":
            return f"Gone: {count(self.rows, 'span')} from {when} UTC."
        return f"Gone: {count(self.rows, 'item')} first sent from {when} UTC. The calls that held them keep their totals."


class _Record(Struct):
    losses: list[Loss]
    format: int = 1


def read(location: Location) -> list[Loss]:
    try:
        return msgspec.json.decode(location.read(NAME) or b'{"losses": []}', type=_Record).losses
    except (msgspec.DecodeError, UnicodeError):
        return [Loss("damaged", "losses.json", None, None, None)]


def add(location: Location, losses: list[Loss]) -> None:
    """Add these losses to the record, without repeating any."""
    if losses:
        distinct = list(dict.fromkeys([*read(location), *losses]))
        location.replace(NAME, msgspec.json.encode(_Record(distinct)))


def note(location: Location) -> str | None:
    """Return the warning that users see if a repair has lost data."""
    losses = read(location)
    if not losses:
        return None
    details = " ".join(loss.in_words() for loss in losses[:_MAX_SHOWN])
    if len(losses) > _MAX_SHOWN:
        details += f" And {len(losses) - _MAX_SHOWN} more."
    return f"This store was repaired, and figures leave out what it lost. {details} Delete its damaged folder to dismiss this."

"""Slow answers about a large store, which upkeep works out ahead: findings, replays and rankings.

Unlike a rollup, they can be a few minutes old, and whoever shows one must then say so. Only the dashboard does.
"""

import time
import zlib
from collections.abc import Callable
from datetime import datetime
from importlib.metadata import version
from typing import Any, TypeVar

import msgspec
import pyarrow as pa
from msgspec import Struct

from lanescope.selection.digests import digest
from lanescope_collector import arrow_bytes
from lanescope_collector.store.datafiles import fingerprint
from lanescope_collector.store.freshness import rules_number
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.store import LAST_REMOVAL, PREPARED
from lanescope_collector.store.table import from_ms

T = TypeVar("T")
MIN_SPANS = 50_000  # A smaller store is quick enough, and its user expects a change to show at once.
MAX_AGE_MS = 15 * 60_000
_RELEASE = version("lanescope")


class Saved(Struct, frozen=True):
    rules: str  # A digest of the release, the views, the prices and the last removal.
    files: int  # The fingerprint of those that the answers came from.
    made_ms: int
    answers: dict[str, bytes]


class Prepared:
    """With nothing `saved`, it works every answer out when it is asked."""

    def __init__(self, saved: Saved | None = None, *, current: bool = True) -> None:
        self._answers = saved.answers if saved else {}
        self.as_of: datetime | None = None if current or not saved else from_ms(saved.made_ms)

    def answer(self, question: object, kind: type[T], work: Callable[[], T]) -> T:
        if (known := self._answers.get(_key(question))) is None:
            return work()
        return msgspec.msgpack.decode(known, type=kind, dec_hook=lambda _, data: arrow_bytes.from_bytes(data))


class Preparing(Prepared):
    """Keeps what it works out."""

    def __init__(self, reader: Reader) -> None:
        self._reader, rules = reader, _rules(reader)
        reader.refresh()
        self._saved = Saved(rules, _files(reader), _now_ms(), {})
        super().__init__(self._saved)

    def answer(self, question: object, kind: type[T], work: Callable[[], T]) -> T:
        if (key := _key(question)) not in self._answers:
            self._answers[key] = msgspec.msgpack.encode(work(), enc_hook=_plain)
        return super().answer(question, kind, work)

    def save(self) -> None:
        location = self._reader.store.location
        location.replace(PREPARED, zlib.compress(msgspec.msgpack.encode(self._saved)), durable=False)
        if _rules(self._reader) != self._saved.rules:  # They may tell of spans that have just been removed.
            location.delete(PREPARED)


def load(reader: Reader) -> Prepared | None:
    """Those that stand for the reader's snapshot, if any do."""
    if not is_large(reader) or reader.damage.faults or (saved := _read(reader)) is None:
        return None
    current = saved.files == _files(reader)
    usable = saved.rules == _rules(reader) and (current or _is_young(saved))
    return Prepared(saved, current=current) if usable else None


def stamp(reader: Reader) -> object:
    """Changes when `load` might give something else for the same snapshot."""
    if not is_large(reader):
        return None
    saved = _read(reader)
    return saved and (saved.made_ms, _is_young(saved))


def is_large(reader: Reader) -> bool:
    return bool(reader.snapshot and sum(file.rows for file in reader.snapshot.files["spans"]) >= MIN_SPANS)


def _read(reader: Reader) -> Saved | None:
    try:
        return msgspec.msgpack.decode(
            zlib.decompress(reader.store.location.read(PREPARED) or b""), type=Saved
        )
    except (OSError, zlib.error, msgspec.DecodeError):
        return None


def _is_young(saved: Saved) -> bool:
    return 0 <= _now_ms() - saved.made_ms < MAX_AGE_MS


def _rules(reader: Reader) -> str:
    assert reader.snapshot
    rules, removal = rules_number(reader.store.models()), reader.store.location.read(LAST_REMOVAL)
    return digest([_RELEASE, reader.snapshot.views, rules, removal])


def _files(reader: Reader) -> int:
    assert reader.snapshot
    return fingerprint(file for files in reader.snapshot.files.values() for file in files)


def _now_ms() -> int:
    return time.time_ns() // 10**6


def _key(question: object) -> str:
    return digest(repr(question))


def _plain(value: Any) -> Any:
    return (
        arrow_bytes.to_bytes(value) if isinstance(value, pa.Table) else value.item()
    )  # Or it is NumPy's number.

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
from lanescope_collector.store.store import PREPARED
from lanescope_collector.store.table import from_ms

T = TypeVar("T")
MIN_SPANS = 50_000  # A smaller store is quick enough, and its user expects a change to show at once.
MAX_AGE_MS = 15 * 60_000


class Saved(Struct, frozen=True):
    rules: str  # A digest of the release, the views and the prices.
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
        self._location = reader.store.location
        self._saved = Saved(_rules(reader), _files(reader), _now_ms(), {})
        super().__init__(self._saved)

    def answer(self, question: object, kind: type[T], work: Callable[[], T]) -> T:
        if (key := _key(question)) not in self._answers:
            self._answers[key] = msgspec.msgpack.encode(work(), enc_hook=_plain)
        return super().answer(question, kind, work)

    def save(self) -> None:
        self._location.replace(PREPARED, zlib.compress(msgspec.msgpack.encode(self._saved)), durable=False)


def load(reader: Reader) -> Prepared | None:
    """Those that stand for the reader's snapshot, if any do."""
    if not is_large(reader) or reader.damage.faults:
        return None
    try:
        saved = msgspec.msgpack.decode(
            zlib.decompress(reader.store.location.read(PREPARED) or b""), type=Saved
        )
    except (OSError, zlib.error, msgspec.DecodeError):
        return None
    current = saved.files == _files(reader)
    usable = saved.rules == _rules(reader) and (current or 0 <= _now_ms() - saved.made_ms < MAX_AGE_MS)
    return Prepared(saved, current=current) if usable else None


def is_large(reader: Reader) -> bool:
    return bool(reader.snapshot and sum(file.rows for file in reader.snapshot.files["spans"]) >= MIN_SPANS)


def _rules(reader: Reader) -> str:
    assert reader.snapshot
    return digest([version("lanescope"), reader.snapshot.views, str(rules_number(reader.store.models()))])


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

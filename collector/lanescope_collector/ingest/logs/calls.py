"""What a log format is, and what its reader gives."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct

from lanescope.prompts.digests import utf8
from lanescope.prompts.itemizer import Itemizer
from lanescope.prompts.tree import Node
from lanescope.providers.usage import Usage
from lanescope.telemetry.records import CallRecord
from lanescope.telemetry.summaries import describe_usage

Line = dict[str, Any]
# A log says when an answer came, and the line before it says when the request went. Past this, that line is too old.
LONGEST_WAIT_NS = 15 * 60 * 10**9


class LoggedCall(Struct, kw_only=True):
    key: str  # The same wherever and whenever this call is logged again.
    start_ns: int
    end_ns: int
    record: CallRecord
    tip: Node | None  # The prompt's last item.
    revision: int = 0  # Of two accounts of one call, the higher is the fuller.
    copy_of: tuple[str, ...] = ()  # If a call with one of these keys is known, this one only repeats it.
    settings: int | None = None  # Differs between calls whose settings void each other's cache.
    version: str | None = None  # The agent's.


class UnknownLine(Exception):
    """A line of a type that the reader has not been taught."""


class LogReader(Protocol):
    def read(self, line: Line) -> None: ...

    def take(self) -> Iterable[LoggedCall]:
        """The calls that are new, or better known, since the last time."""


class LogFormat(Struct, frozen=True, kw_only=True):
    service: str
    title: str
    # Asked of a file's first lines in turn. If two formats claim one line, the first by module name has it.
    recognises: Callable[[Line], bool]
    reader: Callable[[Itemizer], LogReader]
    # The usual ones, given the home and the environment.
    folders: Callable[[Path, Mapping[str, str]], list[Path]]


def call_record(usage: Usage, **names: Any) -> CallRecord:
    fields: dict[str, Any] = {key: label(value) for key, value in names.items()}
    record = CallRecord(**fields)
    describe_usage(record, usage)
    return record


def label(value: Any) -> str | None:
    return utf8(value[:512]).decode(errors="replace") or None if isinstance(value, str) else None


def folder_name(path: Any) -> str | None:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1] if isinstance(path, str) else None


def moment(value: Any) -> int:
    """Nanoseconds, from ISO 8601 or Unix milliseconds. 0 if it is neither."""
    try:
        if isinstance(value, int | float):
            return int(value) * 10**6
        parsed = datetime.fromisoformat(value)
        return round((parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp() * 1000) * 10**6
    except (TypeError, ValueError, OverflowError):
        return 0


def sent_at(asked_ns: int, answered_ns: int) -> int:
    return asked_ns if 0 <= answered_ns - asked_ns <= LONGEST_WAIT_NS else answered_ns


def hex_id(*parts: object) -> str:
    return hashlib.sha256(utf8(repr(parts))).hexdigest()[:32]

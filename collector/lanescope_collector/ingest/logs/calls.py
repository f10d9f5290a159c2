"""The contract that a log format implements, and helpers that the formats share."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Protocol

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.prompts.digests import utf8
from lanescope.prompts.itemizer import Itemizer
from lanescope.prompts.tree import Node
from lanescope.providers.usage import Usage
from lanescope.telemetry.records import CallRecord
from lanescope.telemetry.summaries import describe_usage

# Raise this when the readers learn to take more from a log. Each log is then read again, and replaces its stored calls.
READERS_RELEASE = 1
Line = dict[str, Any]
NS_PER_MS = 10**6
MAX_LABEL_LENGTH = 512
# A line that is more than this much older than an answer does not show when the request was sent.
LONGEST_WAIT_NS = 15 * 60 * 10**9
# Readers do not validate lines, so a missing or mistyped field raises one of these.
BAD_FIELD_ERRORS = (
    AttributeError,
    KeyError,
    TypeError,
    ValueError,
    IndexError,
    OverflowError,
    RecursionError,
    LanescopeError,
)


class LoggedCall(Struct, kw_only=True):
    """One model call, as a log describes it."""

    key: str  # Identifies the call in every log that repeats it. Its hash is stored, so it must not change.
    start_ns: int
    end_ns: int
    record: CallRecord
    tip: Node | None  # The prompt's last item.
    revision: int = 0  # A fuller account of the same call has a higher revision.
    copy_of: tuple[str, ...] = ()  # If a call with one of these keys is known, this one only repeats it.
    settings: int | None = None  # A hash of the settings that invalidate the cache when they change.
    version: str | None = None  # The agent's version.
    folder: str | None = None  # The agent's working folder. Only the name of its project is stored.


class UnknownLine(Exception):
    """A reader raises this for a line whose type it does not know."""


class LogReader(Protocol):
    """Reads the lines of one log in order, and collects its calls."""

    def read(self, line: Line) -> None: ...

    def take(self) -> Iterable[LoggedCall]:
        """Return the calls that are new, or have more detail, since the last `take`."""


class LogFormat(Struct, frozen=True, kw_only=True):
    """Describes how to find, recognise and read one agent's logs."""

    service: str
    title: str
    # This is called on each of a file's first lines. If two formats accept a line, the first by module name wins.
    recognises: Callable[[Line], bool]
    # It is given the log's path too, if there is one, since a log can continue another.
    reader: Callable[[Itemizer, Path | None], LogReader]
    # This returns the agent's usual log folders, given the home folder and the environment variables.
    folders: Callable[[Path, Mapping[str, str]], list[Path]]


def call_record(usage: Usage, **names: Any) -> CallRecord:
    """Return the record of a call from its usage and its labels, such as `model` and `conversation`."""
    fields: dict[str, Any] = {key: label(value) for key, value in names.items()}
    record = CallRecord(**fields)
    describe_usage(record, usage)
    return record


def label(value: Any) -> str | None:
    """Return a log's value as short, valid UTF-8 text, or None if it is empty or not text."""
    if not isinstance(value, str) or not value:
        return None
    return utf8(value[:MAX_LABEL_LENGTH]).decode(errors="replace")


def timestamp_ns(value: Any) -> int:
    """Return Unix nanoseconds for ISO 8601 text or Unix milliseconds, and 0 for anything else."""
    try:
        if isinstance(value, int | float):
            return int(value) * NS_PER_MS
        parsed = datetime.fromisoformat(value)
        if parsed.tzinfo is None:
            parsed = parsed.replace(tzinfo=UTC)
        return round(parsed.timestamp() * 1000) * NS_PER_MS
    except (TypeError, ValueError, OverflowError):
        return 0


def sent_at(asked_ns: int, answered_ns: int) -> int:
    """Estimate when a request was sent: at the time of the line before its answer, unless that is implausible."""
    return asked_ns if 0 <= answered_ns - asked_ns <= LONGEST_WAIT_NS else answered_ns


def hex_id(*parts: object) -> str:
    """Return a stable id of 32 hex digits. It hashes the `repr` of the parts, so their types matter."""
    return hashlib.sha256(utf8(repr(parts))).hexdigest()[:32]

"""The span that every reader produces, whatever format it read, and helpers to read its fields."""

import base64
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from lanescope.prompts.items import Caching
from lanescope.prompts.tree import Node
from lanescope.providers.overflows import is_overflow
from lanescope.providers.usage import Usage
from lanescope.telemetry.records import CallRecord

Attributes = dict[str, Any]
TRACE_ID_BYTES = 16
SPAN_ID_BYTES = 8
ROLE_BY_EVENT = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
DETAILS_EVENT = "gen_ai.client.inference.operation.details"
MONOCLE_USAGE_EVENT = "metadata"
READ_EVENTS = (*ROLE_BY_EVENT, DETAILS_EVENT, MONOCLE_USAGE_EVENT)


class Malformed(ValueError):
    """Says what is wrong with a record. It never quotes the record, which may hold a prompt."""


class ModelCall(Struct):
    """One call to a model, in the same form whichever source described it."""

    dialect: str | None  # None for our own spans.
    record: CallRecord
    tip: Node | None = None  # The prompt's last item, if its items are known.
    caching: Caching = Caching()
    gap: str | None = None  # What was lost on the way: `attributes_dropped` or `content_cut`.
    local: bool = False  # The server was on the caller's own machine or network.
    revision: int | None = None  # From a log. Of two spans for one call, the higher is kept.
    gateway_id: str | None = None  # The same in each span that a gateway logs for one request.
    passes: tuple[Usage, ...] = ()  # Work that the provider billed on top of it.


class Event(Struct, gc=False):
    name: str
    attributes: Attributes


class Span(Struct, gc=False):
    trace_id: str
    span_id: str
    parent_span_id: str | None
    name: str
    start_ns: int
    end_ns: int
    attributes: Attributes
    resource: Attributes
    failed: bool = False
    trace_state: str = ""
    dropped_attributes: int = 0
    exception: str | None = None  # The result of `classify_failure`.
    events: Sequence[Event] = ()  # Only those in READ_EVENTS.
    call: ModelCall | None = None  # Given by a reader that knows the call already.


def classify_failure(status_message: Any, exceptions: Iterable[Attributes]) -> str | None:
    """Return `context_overflow`, the last exception's class, or None. Messages can quote a prompt, so none is kept."""
    # Read every event first, so that a malformed one is noticed whatever the status says.
    exceptions = list(exceptions)
    if is_overflow(status_message):
        return "context_overflow"
    last_type = None
    for exception in exceptions:
        exception_type = exception.get("exception.type")
        if is_overflow(exception.get("exception.message")) or is_overflow(exception_type):
            return "context_overflow"
        if exception_type:
            last_type = exception_type
    return str(last_type) if last_type else None


def read_id(value: object, size: int, what: str) -> str:
    """Return an id as lower-case hex. It may be base64, or hex with or without 0x and leading zeros."""
    if not isinstance(value, str) or not value:
        raise Malformed(f"a span has no {what}")
    try:
        if value.endswith("="):
            is_url_safe = "-" in value or "_" in value
            raw = base64.b64decode(value, altchars=b"-_" if is_url_safe else None, validate=True)
        else:
            raw = bytes.fromhex(value.lower().removeprefix("0x").zfill(2 * size))
    except ValueError:
        raw = b""
    return checked_id(raw, size, what)


def checked_id(raw: bytes, size: int, what: str) -> str:
    if len(raw) != size or not any(raw):
        raise Malformed(f"a span's {what} is missing, zero or not {size} bytes long")
    return raw.hex()


def read_parent(value: object) -> str | None:
    try:
        return read_id(value, SPAN_ID_BYTES, "parent id")
    except Malformed:
        return None


def read_time(value: Any, scale: int = 1) -> int:
    """Return a time in nanoseconds, from a number or its text in units of `scale` nanoseconds."""
    try:
        if isinstance(value, str) and not value.isdigit():
            value = float(value)
        return int(value or 0) * scale
    except (TypeError, ValueError, OverflowError):
        raise Malformed("a span's time is not a number") from None


def clean(value: Any) -> Any:
    """Make a JSON value storable: replace lone surrogates, which UTF-8 cannot hold, and drop nested lists."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    if isinstance(value, list):
        return [clean(item) for item in value if not isinstance(item, list)]
    return value

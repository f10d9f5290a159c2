"""A span as every reader hands it on, whatever shape it came in."""

import base64
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from lanescope.prompts.items import Caching
from lanescope.prompts.tree import Node
from lanescope.providers.reports import is_overflow
from lanescope.telemetry.records import CallRecord

Attributes = dict[str, Any]


class Malformed(ValueError):
    """Says what is wrong with a record. It never quotes the record, which may hold a prompt."""


class ModelCall(Struct):
    """One call to a model, in the same form whoever told of it."""

    dialect: str | None  # None for our own spans.
    record: CallRecord
    tip: Node | None = None  # The prompt's last item, if its items are known.
    caching: Caching = Caching()
    gap: str | None = None  # What was lost on the way: `attributes_dropped` or `content_cut`.
    local: bool = False  # The server was on the caller's own machine or network.
    revision: int | None = None  # From a log. Of two spans for one call, the higher is kept.
    gateway_id: str | None = None  # The same in each span that a gateway logs for one request.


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
    exception: str | None = None  # What `failure` made of the status and the exception events.
    call: ModelCall | None = None  # Given by a reader that knows the call already.


def failure(status_message: Any, exceptions: Iterable[Attributes]) -> str | None:
    """`context_overflow`, or an exception's class. The words themselves can quote a prompt, and go no further."""
    found = None
    for each in [{"exception.message": status_message}, *exceptions]:
        if is_overflow(each.get("exception.message")) or is_overflow(each.get("exception.type")):
            return "context_overflow"
        found = each.get("exception.type") or found
    return str(found) if found else None


def read_id(value: object, size: int, what: str) -> str:
    """Lower-case hex, from hex in either case, with or without 0x and leading zeros, or from base64."""
    if not isinstance(value, str) or not value:
        raise Malformed(f"a span has no {what}")
    try:
        if value.endswith("="):
            raw = base64.b64decode(
                value, altchars=b"-_" if "-" in value or "_" in value else None, validate=True
            )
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
        return read_id(value, 8, "parent id")
    except Malformed:
        return None


def read_time(value: Any, scale: int = 1) -> int:
    try:
        return int(float(value) if isinstance(value, str) and not value.isdigit() else value or 0) * scale
    except (TypeError, ValueError, OverflowError):
        raise Malformed("a span's time is not a number") from None


def clean(value: Any) -> Any:
    """JSON can spell half a surrogate pair, which UTF-8 cannot hold."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    return [clean(item) for item in value if not isinstance(item, list)] if isinstance(value, list) else value

"""Rejects spans with impossible values, since one such span could break every sum that it is part of."""

from lanescope.telemetry import records
from lanescope.telemetry.records import AllocationRecord, CallRecord, Record, ScoreRecord, SpendRecord
from lanescope_collector.ingest.spans import Attributes

MAX_NS = 7_258_118_400 * 10**9  # The year 2200. Later times overflow once anything is added to them.
MAX_TOKENS = 2**40
_VERSION = records.PREFIX + "schema_version"
_TOKEN_SUFFIXES = ("_tokens", "_reserve", "_cap", "_capacity", "_window")
_TOKEN_FIELDS: dict[object, list[str]] = {
    kind: [name for name in kind.__struct_fields__ if name.endswith(_TOKEN_SUFFIXES)]
    for kind in (AllocationRecord, CallRecord)
}
_REQUIRED_FIELDS: dict[object, tuple[str, ...]] = {
    ScoreRecord: ("call_id", "score_name", "score"),
    SpendRecord: ("scope", "account", "outcome", "unit"),
}


def version_problem(attributes: Attributes) -> str | None:
    version = attributes.get(_VERSION, records.SCHEMA_VERSION)
    if isinstance(version, int | float) and version > records.SCHEMA_VERSION:
        return f"a span has schema version {version:g}, from a newer lanescope. Upgrade the collector"
    return None


def record_problem(record: Record | None) -> str | None:
    """Return why a record cannot be stored, or None if it can."""
    required = _REQUIRED_FIELDS.get(type(record), ())
    if isinstance(record, SpendRecord) and record.outcome == "limit_changed":
        # A limit that was removed has no unit.
        required = ("scope", "account")
    for name in required:
        if getattr(record, name) is None:
            return f"a span's {name} is missing or unreadable"
    for name in _TOKEN_FIELDS.get(type(record), ()):
        value = getattr(record, name)
        if not value:
            continue
        largest = max(value) if type(value) is list else value
        if largest >= MAX_TOKENS:
            return f"a span's {name} is implausibly large"
    if isinstance(record, AllocationRecord):
        capacity = record.input_capacity or MAX_TOKENS
        if (record.selected_tokens or 0) > capacity:
            return "a span's selected_tokens is more than its input_capacity"
    return None

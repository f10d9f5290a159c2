"""Formats codes, numbers and times for people to read."""

import math
from datetime import datetime

from lanescope_collector.local_time import local, zone_name

UNKNOWN = "–"
_ZERO_USD = 1e-12  # Less than this is only the rounding of a sum.
KINDS = {
    "unseen": "Unseen",
    "tool_schema": "Tool schemas",
    "system": "System prompt",
    "compaction": "Summaries",
    "user": "User messages",
    "assistant": "Assistant text",
    "thinking": "Thinking",
    "tool_call": "Tool calls",
    "tool_result": "Tool results",
    "media": "Images and files",
    "other": "Other content",
    "output": "Answers",
}
CAUSES = {
    "cold": "Nothing was cached yet",
    "compacted": "The history was compacted",
    "model_changed": "The model changed",
    "expired": "The cache had expired",
    "below_minimum": "Too short to cache",
    "not_requested": "No breakpoint was set",
    "settings_changed": "A setting changed",
    "dropped_by_allocator": "The allocator cut an item",
    "reordered": "Items changed order",
    "item_changed": "An item changed",
    "write_pending": "The earlier call was still running",
    "breakpoint_behind": "The breakpoint was too far back",
    "unexplained": "Unexplained",
}
REASONS = {
    "total_budget": "The window was full",
    "lane_budget": "The lane was full",
    "optional_item_limit": "Too many optional items",
    "item_too_large": "Too large for one item",
    "history_gap": "Older than the cut",
    "below_min_utility": "Too little utility",
    "duplicate": "A repeat",
    "overlap": "It overlaps another",
    "rejected": "Rejected by the application",
    "preflight_repair": "Removed to fit the route",
}
UNSEEN = (
    "Unseen input is what the provider counted and no item accounts for: "
    "mostly the system prompt and tool schemas, which logs omit."
)


def usd(value: float | None) -> str:
    """Format dollars to the cent or, below ten cents, to two significant digits."""
    if value is None or math.isnan(value):
        return UNKNOWN
    if value <= -_ZERO_USD:
        return f"−{usd(-value)}"
    if value >= 0.1 or value < _ZERO_USD:
        return f"${abs(value):,.2f}"
    magnitude = math.floor(math.log10(value))
    decimals = 1 - magnitude
    return f"${value:.{decimals}f}"


def share(value: float | None) -> str:
    """Format a fraction as a percentage, without rounding it to 0% or 100%."""
    if value is None or math.isnan(value):
        return UNKNOWN
    if 0 < value < 0.0005:
        return "<0.1%"
    if 0.9995 <= value < 1:
        return ">99.9%"
    return f"{value:.1%}"


def number(value: float | None, sign: str = "") -> str:
    """Format a number as an integer or, below 10, to two significant digits. A `sign` of "+" shows the sign."""
    if value is None or math.isnan(value):
        return UNKNOWN
    if abs(value) >= 10 or value == round(value):
        return f"{value:{sign},.0f}"
    return f"{value:{sign}.2g}"


def moment(time: datetime) -> str:
    time = local(time)
    return f"{time.day} {time:%b %H:%M %Z}"


def timestamp(time: datetime) -> str:
    return f"{local(time):%Y-%m-%d %H:%M:%S %Z}"


def period(first: datetime, last: datetime) -> str:
    """Format a range of time to the minute, with its zone."""
    return f"{local(first):%d %b %Y %H:%M} to {local(last):%d %b %Y %H:%M} {zone_name()}"


def count(number: float, noun: str) -> str:
    """Format a number with its noun, as in "1 call" or "1,200 calls"."""
    ending = "" if number == 1 else "s"
    return f"{number:,.0f} {noun}{ending}"


def dates(first: datetime, last: datetime) -> str:
    first = local(first)
    last = local(last)
    if first.date() == last.date():
        return f"on {first.day} {first:%b %Y}"
    start = f"{first.day} {first:%b}"
    if first.year != last.year:
        start += f" {first.year}"
    return f"from {start} to {last.day} {last:%b %Y}"


def duration(seconds: int) -> str:
    """Format a duration in the largest unit that divides it exactly."""
    if seconds % 3600 == 0:
        return count(seconds // 3600, "hour")
    if seconds % 60 == 0:
        return count(seconds // 60, "minute")
    return count(seconds, "second")


def amount(value: float | None, unit: str) -> str:
    """Format a figure whose unit is `usd`, `share`, `tokens`, or `error`, which is in tokens and has a sign."""
    if unit == "usd":
        return usd(value)
    if unit == "share":
        return share(value)
    if value is None:
        return UNKNOWN
    return f"{number(value, '+' if unit == 'error' else '')} tokens"

"""Codes and numbers as a reader would say them."""

import math
from datetime import datetime

UNKNOWN = "–"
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
    if value is None or math.isnan(value):
        return UNKNOWN
    if abs(value) >= 0.1 or abs(value) < 1e-12:
        return f"${value:,.2f}"
    return f"${value:.{1 - math.floor(math.log10(abs(value)))}f}"  # Two digits, however small.


def share(value: float | None) -> str:
    """Only none is 0%, and only all is 100%."""
    if value is None or math.isnan(value):
        return UNKNOWN
    return "<0.1%" if 0 < value < 0.0005 else ">99.9%" if 0.9995 <= value < 1 else f"{value:.1%}"


def number(value: float | None, sign: str = "") -> str:
    if value is None or math.isnan(value):
        return UNKNOWN
    return f"{value:{sign},.0f}" if abs(value) >= 10 or value == round(value) else f"{value:{sign}.2g}"


def moment(time: datetime) -> str:
    return f"{time.day} {time:%b %H:%M}"


def count(number: float, noun: str) -> str:
    return f"{number:,.0f} {noun}{'' if number == 1 else 's'}"


def dates(first: datetime, last: datetime) -> str:
    if first.date() == last.date():
        return f"on {first.day} {first:%b %Y}"
    return f"from {first.day} {first:%b}{f' {first.year}' * (first.year != last.year)} to {last.day} {last:%b %Y}"


def duration(seconds: int) -> str:
    size, unit = next(
        each for each in ((3600, "hour"), (60, "minute"), (1, "second")) if seconds % each[0] == 0
    )
    return count(seconds // size, unit)

"""Defines the one cost formula, for decimals in the ledger, floats in replay, and SQL expressions in the views.

The `larger` argument is the `max` function for whichever of those types is in use.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Counts(NamedTuple):
    """The quantities that a call is billed for."""

    input: Any  # Cache reads and writes included.
    output: Any = 0
    read: Any = 0
    written: Any = 0  # One-hour writes included.
    written_1h: Any = 0
    searches: Any = 0


class Rates(NamedTuple):
    """US dollars for a million tokens, and for a thousand searches."""

    input: Any
    output: Any
    cache_read: Any
    cache_write: Any
    cache_write_1h: Any
    web_search: Any


def bands(counts: Counts, rates: Rates, larger: Callable[[Any, Any], Any] = max) -> list[tuple[Any, Any]]:
    """Return the input as (tokens, rate) pairs, from the start of the prompt to its end."""
    return [
        (counts.read, rates.cache_read),
        (counts.written_1h, rates.cache_write_1h),
        (larger(counts.written - counts.written_1h, 0), rates.cache_write),
        (larger(counts.input - counts.read - counts.written, 0), rates.input),
    ]


def input_cost(counts: Counts, rates: Rates, larger: Callable[[Any, Any], Any] = max) -> Any:
    """Return the dollars that a call's input costs."""
    read, written_1h, written, uncached = (tokens * rate for tokens, rate in bands(counts, rates, larger))
    return (read + written_1h + written + uncached) / 1_000_000


def cost(counts: Counts, rates: Rates, larger: Callable[[Any, Any], Any] = max) -> Any:
    """Return the dollars that a whole call costs: its input, its output and its web searches."""
    output = counts.output * rates.output / 1_000_000
    searches = counts.searches * rates.web_search / 1000
    return input_cost(counts, rates, larger) + output + searches

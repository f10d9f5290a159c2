"""The one cost formula. It takes decimals for the ledger, floats for items and replay, and SQL for the views."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Counts(NamedTuple):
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
    """The input's tokens at each rate, from the start of the prompt to its end."""
    return [
        (counts.read, rates.cache_read),
        (counts.written_1h, rates.cache_write_1h),
        (larger(counts.written - counts.written_1h, 0), rates.cache_write),
        (larger(counts.input - counts.read - counts.written, 0), rates.input),
    ]


def input_cost(counts: Counts, rates: Rates, larger: Callable[[Any, Any], Any] = max) -> Any:
    read, long, short, fresh = (tokens * rate for tokens, rate in bands(counts, rates, larger))
    return (read + long + short + fresh) / 1_000_000


def cost(counts: Counts, rates: Rates, larger: Callable[[Any, Any], Any] = max) -> Any:
    output = counts.output * rates.output / 1_000_000
    return input_cost(counts, rates, larger) + output + counts.searches * rates.web_search / 1000

"""A recorded call, with all that replay needs of it."""

from typing import Any

import pyarrow as pa
from msgspec import Struct

from lanescope.models.cost import Rates
from lanescope.prompts.items import Caching
from lanescope_collector.store.caching import read_caching


class Call(Struct, eq=False):
    id: str
    allocation_id: str | None
    service: str
    provider: str | None
    model: str | None
    answered: str | None  # The model that answered or, if that is not known, the one asked for.
    conversation: str | None
    task: str | None
    tenant: str | None
    thread: int | None
    prompt_node: int | None
    start_ns: int
    duration_ns: int
    input_tokens: int
    output_tokens: int | None
    output_truncated: bool | None
    read_tokens: int | None
    written_tokens: int | None
    written_1h_tokens: int | None
    input_cost_usd: float | None
    accumulated: bool | None
    simulated: bool
    counted: bool  # It is in the scope. The rest of its conversation is replayed only to warm the cache.
    caching: Caching
    rates: Rates | None

    def is_cut_at(self, cap: int) -> bool:
        """An answer that was cut wanted more than it got."""
        return (self.output_tokens or 0) + bool(self.output_truncated) > cap

    def is_refused_at(self, cap: int) -> bool:
        """A provider wants the output cap to be above the thinking budget."""
        return cap <= (self.caching.thinking_budget or 0)


def read_calls(rows: pa.Table) -> list[Call]:
    """From replay_calls.sql."""
    plain, calls = Call.__struct_fields__.index("caching"), []
    for row in zip(*(column.to_pylist() for column in rows.columns), strict=True):
        caching, settings, *prices = row[plain:]
        rates = None if prices[0] is None else Rates._make(prices)
        fields: tuple[Any, ...] = (*row[:plain], read_caching(caching, settings), rates)
        calls.append(Call(*fields))
    return calls

"""A call as the deriver works on it."""

from typing import Any

import pyarrow as pa
from msgspec import Struct

from lanescope.models.cost import Counts, Rates
from lanescope.models.prices import all_rates
from lanescope.models.rules import Models
from lanescope.prompts.items import Caching
from lanescope.prompts.tree import Node
from lanescope_collector.store.caching import read_caching
from lanescope_collector.store.schema import PRICES


class Observed(Struct, eq=False):
    call_id: str
    trace_id: str
    allocation_id: str | None
    start_ns: int
    duration_ns: int
    service: str
    policy_release: str | None
    provider: str | None
    model: str | None
    response_model: str | None
    price_model: str | None
    price_factor: float | None
    conversation: str | None
    dialect: str
    error: str | None
    prompt_node: int | None
    caching: str | None
    settings_sha256: str | None
    input_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    cache_write_1h_tokens: int | None
    accumulated: bool | None
    simulated: bool
    provider_miss_reason: str | None
    # As they are stored, for a call from outside the chunk.
    thread: int | None = None
    inferred_conversation: str | None = None
    unseen_tokens: int | None = None
    # Filled in here.
    rates: Rates | None = None
    tip: Node | None = None

    @property
    def time_ms(self) -> int:
        return self.start_ns // 10**6

    @property
    def known_conversation(self) -> str | None:
        return self.conversation or self.inferred_conversation

    def counts(self) -> Counts:
        cached = (self.cache_read_tokens, self.cache_write_tokens, self.cache_write_1h_tokens)
        return Counts(self.input_tokens or 0, 0, *(count or 0 for count in cached))

    def asked(self) -> Caching:
        return read_caching(self.caching, self.settings_sha256)


_FIELDS = Observed.__struct_fields__
STORED_COLUMNS = [*_FIELDS[: _FIELDS.index("rates")], *PRICES]


def observe(rows: pa.Table, models: Models) -> list[Observed]:
    names = [name for name in _FIELDS if name in rows.schema.names]
    calls = [Observed(*row) for row in _tuples(rows, names)]
    for call, listed in zip(calls, _tuples(rows, list(PRICES)), strict=True):
        if call.response_model in models.prices:
            call.price_model = call.response_model
        call.rates = rates_of(models, call.price_model or call.model, call.price_factor, listed)
    return calls


def rates_of(models: Models, name: str | None, factor: float | None, listed: tuple[Any, ...]) -> Rates | None:
    """A price in models.toml comes before the list price, as in the views."""
    if own := models.prices.get(name or ""):
        *tokens, search = map(float, all_rates(own))
        return Rates._make([*(rate * (factor or 1) for rate in tokens), search])
    if listed[0] is None:
        return None
    rates = Rates._make(listed)
    return rates._replace(cache_write_1h=rates.cache_write, web_search=0) if listed[-1] is None else rates


def _tuples(rows: pa.Table, names: list[str]) -> "zip[tuple[Any, ...]]":
    return zip(*(rows[name].to_pylist() for name in names), strict=True)

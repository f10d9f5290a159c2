"""A row of the derived table of calls, as Python works on it."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import repeat
from typing import Any

import msgspec
import pyarrow as pa
from msgspec import Struct

from lanescope.models.cost import Counts, Rates
from lanescope.models.prices import all_rates
from lanescope.models.rules import Models
from lanescope.prompts.items import Caching
from lanescope.prompts.tree import Node
from lanescope_collector.store.schema import CALLS, PRICES


class UnsentPrompt(Struct, eq=False):
    """A prompt that a call would have had without its policy, or under one that was in shadow."""

    node: int
    caching: Caching
    tip: Node | None = None  # Its last item, once that has been loaded.


class StoredCall(Struct, eq=False):
    """One model call. Each field before `caching` is the column of that name, or None if it was not read."""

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
    inferred_conversation: str | None
    parent_conversation: str | None
    thread: int | None
    task: str | None
    tenant: str | None
    error: str | None
    prompt_node: int | None
    input_tokens: int | None
    unseen_tokens: int | None
    output_tokens: int | None
    output_truncated: bool | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    cache_write_1h_tokens: int | None
    input_cost_usd: float | None
    accumulated: bool | None
    simulated: bool
    provider_miss_reason: str | None
    caching: Caching = Caching()
    rates: Rates | None = None
    tip: Node | None = None  # The prompt's last item, once that has been loaded.
    unsent: dict[str, UnsentPrompt] = {}  # By the names in UNSENT_SIDES.

    @property
    def key(self) -> str:
        """Return a unique key. Another instrumentation's span id need only be unique within its trace."""
        return self.trace_id + self.call_id

    @property
    def time_ms(self) -> int:
        return self.start_ns // 10**6

    @property
    def known_conversation(self) -> str | None:
        return self.conversation or self.inferred_conversation

    @property
    def answered(self) -> str | None:
        """Return the model that answered or, if that is not known, the one that was asked for."""
        return self.response_model or self.model

    def counts(self) -> Counts:
        return Counts(
            input=self.input_tokens or 0,
            output=0,
            read=self.cache_read_tokens or 0,
            written=self.cache_write_tokens or 0,
            written_1h=self.cache_write_1h_tokens or 0,
        )

    def is_cut_at(self, cap: int) -> bool:
        """Return whether this output cap would have truncated the answer."""
        needed = self.output_tokens or 0
        if self.output_truncated:
            needed += 1  # A truncated answer needed more than it got.
        return needed > cap

    def is_refused_at(self, cap: int) -> bool:
        """Return whether the provider would refuse this output cap, which must be above the thinking budget."""
        return cap <= (self.caching.thinking_budget or 0)


_PLAIN_FIELDS = StoredCall.__struct_fields__[: StoredCall.__struct_fields__.index("caching")]
STORED_COLUMNS = [
    *(name for name in _PLAIN_FIELDS if name in CALLS.names),
    "caching",
    "settings_sha256",
    *PRICES,
]
UNSENT_SIDES = ("given", "shadow")
UNSENT_COLUMNS = [f"{side}_{part}" for side in UNSENT_SIDES for part in ("node", "caching")]


def read_calls(rows: pa.Table, models: Models) -> list[StoredCall]:
    calls = [StoredCall(*row) for row in _tuples(rows, _PLAIN_FIELDS)]
    extras = _tuples(rows, ("caching", "settings_sha256", *PRICES))
    for call, (caching, settings, *listed) in zip(calls, extras, strict=True):
        if call.response_model in models.prices:
            call.price_model = call.response_model
        call.rates = rates_of(models, call.price_model or call.model, call.price_factor, tuple(listed))
        call.caching = _read_caching(caching, None if caching else settings)
    for side in UNSENT_SIDES:
        prompts = _tuples(rows, (f"{side}_node", f"{side}_caching"))
        for call, (node, caching) in zip(calls, prompts, strict=True):
            if node is not None:
                call.unsent[side] = UnsentPrompt(node, _read_caching(caching, None))
    return calls


def rates_of(models: Models, name: str | None, factor: float | None, listed: tuple[Any, ...]) -> Rates | None:
    """Return a model's rates. A price in models.toml comes before the list price, as in the views."""
    if own_price := models.prices.get(name or ""):
        *token_rates, search_rate = map(float, all_rates(own_price))
        scaled_rates = [rate * (factor or 1) for rate in token_rates]
        return Rates._make([*scaled_rates, search_rate])
    if listed[0] is None:
        return None
    rates = Rates._make(listed)
    if rates.web_search is None:  # Format 1 did not store the last two prices.
        return rates._replace(cache_write_1h=rates.cache_write, web_search=0)
    return rates


@lru_cache(maxsize=4096)
def _read_caching(text: str | None, settings: str | None) -> Caching:
    """Decode a call's caching settings. A call that is known only by its candidates has just their hash."""
    return msgspec.json.decode(text, type=Caching) if text else Caching(settings=hash(settings))


def _tuples(rows: pa.Table, names: Iterable[str]) -> "zip[tuple[Any, ...]]":
    given = set(rows.schema.names)
    columns = (rows[name].to_pylist() if name in given else repeat(None, len(rows)) for name in names)
    return zip(*columns, strict=True)

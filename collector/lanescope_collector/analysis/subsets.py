"""Named sets of requests, such as `starved:evidence`. Findings, charts and links all refer to them by name."""

from typing import Any, NamedTuple

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope_collector.analysis.queries import Scope, Sql, conditions, render
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.views import literal

_LOST = "(offered_tokens - selected_tokens)"
CONDITIONS = {
    # A small loss, or one in a nearly full window, is ordinary.
    "stranding": Sql(
        "stranded_tokens > 0 AND 4 * remaining_tokens >= input_capacity"
        " AND 5 * stranded_tokens >= least(offered_tokens, input_capacity)"
    ),
    "oversized": Sql(f"oversized_tokens > 0 AND 2 * oversized_tokens >= {_LOST}"),
    "repeating": Sql(f"repeated_tokens > 0 AND 8 * repeated_tokens >= selected_tokens AND {_LOST} > 0"),
    "unread": Sql("cache_read_tokens = 0 AND input_tokens >= 2048"),
    "uncounted": Sql("(input_tokens IS NULL AND error IS NULL)"),
    "output_out": Sql("(output_truncated OR output_use > 1)"),
    "safety_out": Sql(
        "(token_error > safety_reserve OR (error = 'context_overflow' AND allocation_id IS NOT NULL))"
    ),
}


class Rows(NamedTuple):
    """{0} and {1} stand for the parts that follow the subset's name."""

    view: str
    condition: str
    description: str


_SUBSETS = {
    "all": ("allocations", "TRUE", "all requests"),
    "calls": ("calls", "TRUE", "a model was called"),
    "foreign": ("calls", "allocation_id IS NULL", "calls with no allocation"),
    "no_detail": ("allocations", "NOT replayable", "the detail was lost"),
    "any_starved": ("allocations", "starved", "a lane starved"),
    "failed": ("allocations", "error IS NOT NULL", "the allocation failed"),
    "overflowed": ("allocations", "coalesce(error_candidate, error) = {0}", "{0} did not fit"),
    "overflowed_any": ("allocations", "error_candidate IS NOT NULL", "a required candidate did not fit"),
    "starved": ("lane_usage", "lane = {0} AND starved", "the {0} lane starved"),
    "stranded": ("lane_usage", "lane = {0} AND " + CONDITIONS["stranding"], "the {0} lane stranded capacity"),
    "oversized": ("lane_usage", "lane = {0} AND " + CONDITIONS["oversized"], "an item was too big for the {0} lane"),
    "repeating": ("lane_usage", "lane = {0} AND " + CONDITIONS["repeating"], "repeats filled the {0} lane"),
    "dropped": ("drop_totals", "lane = {0} AND reason = {1}", "the {0} lane had a {1} drop"),
    "window_full": ("drop_totals", "reason = 'total_budget'", "a candidate was dropped for the total budget"),
    "candidate": ("decisions", "candidate_id = {0}", "{0} was offered"),
    "candidate_dropped": ("drops", "candidate_id = {0}", "{0} was dropped"),
    "error_over": ("calls", "model = {0} AND token_error > CAST({1} AS DOUBLE)", "{0} counted over {1} more than predicted"),
    "error_under": ("calls", "model = {0} AND token_error < CAST({1} AS DOUBLE)", "the error on {0} was below {1}"),
    "error_between": ("calls", "token_error BETWEEN CAST({0} AS DOUBLE) AND CAST({1} AS DOUBLE)", "the error was {0} to {1}"),
    "truncated_input": ("calls", "model = {0} AND suspected_truncation", "{0} counted far too little"),
    "output_out": ("calls", CONDITIONS["output_out"], "the output reserve ran out"),
    "protocol_out": ("calls", "token_error > 0", "the protocol reserve ran out"),
    "safety_out": ("calls", CONDITIONS["safety_out"], "the safety reserve ran out"),
    **{
        f"{name}_use": ("calls", f"{name}_use BETWEEN CAST({{0}} AS DOUBLE) AND CAST({{1}} AS DOUBLE)",
                        f"the {name} reserve's use was in that bin")
        for name in ("output", "protocol", "safety")
    },
    "lane_stranded": ("lane_usage", "lane = {0} AND stranded_tokens > 0", "the {0} lane dropped while the window had room"),
    "missed": ("cache_misses", "TRUE", "the cache missed"),
    "prefix": ("calls", "starts_with(stable_prefix_sha256, {0})", "the stable prefix was {0}"),
    "miss": ("cache_misses", "cause = {0}", "the cache missed: {0}"),
    "model_miss": ("cache_misses", "model = {0} AND cause = {1}", "the cache of {0} missed: {1}"),
    "blamed": ("cache_misses", "candidate_id = {0}", "{0} broke the cached prefix"),
    "history_cut": (
        "cache_misses", "candidate_role = 'history' AND cause = 'dropped_by_allocator'", "cutting history cost the cache"
    ),
    "history_changed": (
        "cache_misses", "candidate_role = 'history' AND cause <> 'dropped_by_allocator'", "an earlier turn changed"
    ),
    "refused": ("spend", "scope = {0} AND outcome = 'refused'", "a {0} budget refused the call"),
}  # fmt: skip
_WITH_MODEL = {"calls", "_call_parts", "cache_reuse", "cache_misses", "spend"}


class Subset(Struct, frozen=True):
    view: str
    condition: Sql
    description: str

    @classmethod
    def named(cls, name: str, own: Rows | None = None) -> "Subset":
        kind, _, rest = name.partition(":")
        if not own and kind not in _SUBSETS:
            raise LanescopeError("invalid_query", f"there is no set of requests named {kind!r}.")
        view, condition, description = own or _SUBSETS[kind]
        parts = (
            list(rest.rpartition(":")[::2]) if "{1}" in condition else [rest]
        )  # Only the first may hold a colon.
        return cls(view, Sql(condition.format(*map(literal, parts))), description.format(*parts))

    def query(self, name: str, scope: Scope, **values: object) -> str:
        within = conditions(scope)["calls" if self.view in _WITH_MODEL else "requests"]
        fallback = Sql("call_id" if self.view in _WITH_MODEL - {"spend"} else "NULL")
        return render(
            name,
            scope,
            view=Sql(self.view),
            within=within,
            condition=self.condition,
            fallback_id=fallback,
            **values,
        )

    def summary(self, reader: Reader, scope: Scope) -> dict[str, Any]:
        return reader.rows(self.query("subset_summary", scope))[0]

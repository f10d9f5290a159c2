"""Named sets of requests, such as `starved:evidence`. Findings, charts and links all refer to them by name."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope_collector.analysis.queries import Scope, Sql, conditions, render
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.views import literal
from lanescope_collector.wording import CAUSES, REASONS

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
    # The proxy sends a request whatever the error, and so does a Budgeter with `fail_open`.
    "unfitted": Sql(
        "error IS NOT NULL AND NOT shadow AND (adapter_release LIKE 'wire-%'"
        " OR allocation_id IN (SELECT allocation_id FROM _spans WHERE kind = 'call'))"
    ),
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
    "all": ("allocations", "TRUE", "a request was allocated"),
    "calls": ("calls", "TRUE", "a model was called"),
    "foreign": ("calls", "allocation_id IS NULL", "a call had no allocation"),
    "no_detail": ("allocations", "NOT replayable", "the detail was lost"),
    "any_starved": ("allocations", "starved", "a lane starved"),
    "failed": ("allocations", "error IS NOT NULL", "the allocation failed"),
    "overflowed": ("allocations", "coalesce(error_candidate, error) = {0}", "{0} did not fit"),
    "overflowed_any": ("allocations", "error_candidate IS NOT NULL", "a required candidate did not fit"),
    "starved": ("lane_usage", "lane = {0} AND starved", "the {0} lane starved"),
    "stranded": ("lane_usage", "lane = {0} AND " + CONDITIONS["stranding"], "the {0} lane stranded capacity"),
    "oversized": ("lane_usage", "lane = {0} AND " + CONDITIONS["oversized"], "an item was too big for the {0} lane"),
    "repeating": ("lane_usage", "lane = {0} AND " + CONDITIONS["repeating"], "repeats filled the {0} lane"),
    "dropped": ("drop_totals", "lane = {0} AND reason = {1}", "the {0} lane dropped something: {1}"),
    "window_full": ("drop_totals", "reason = 'total_budget'", "a candidate was dropped for the total budget"),
    "candidate": ("decisions", "candidate_id = {0}", "{0} was offered"),
    "candidate_dropped": ("drops", "candidate_id = {0}", "{0} was dropped"),
    "in_lane": ("drops", "lane = {0}", "it was in the {0} lane"),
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
    "prefix": ("calls", "starts_with(stable_prefix_sha256, {0}) AND stable_prefix_tokens > 0", "the stable prefix was {0}"),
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
    # The rows that a chart's marks count. Several on one view can be combined.
    "any_refused": ("spend", "outcome = 'refused'", "a budget refused the call"),
    "overshot": ("spend", "overshoot", "the call cost more than was held"),
    "settled": ("spend", "scope = {0} AND unit = {1} AND outcome = 'settled'", "a {0} budget was charged"),
    "account": ("spend", "scope = {1} AND account = {0} AND outcome <> 'unmetered'", "the {1} {0} was asked to pay"),
    "counted": ("calls", "input_tokens IS NOT NULL", "the input was reported"),
    "too_long": ("calls", "error = 'context_overflow'", "the provider refused the prompt as too long"),
    "cache_known": ("calls", "cache_read_tokens IS NOT NULL AND input_tokens IS NOT NULL", "cache reads were reported"),
    "prefix_known": ("calls", "prefix_hit_tokens IS NOT NULL", "the stable prefix and the cache reads are known"),
    "compared": ("cache_reuse", "cache_read_tokens IS NOT NULL AND input_tokens IS NOT NULL", "items and cache reads are known"),
    "role": ("cache_misses", "candidate_role = {0}", "it was a {0} item"),
    "measured": ("calls", "token_error IS NOT NULL", "the input was predicted and reported"),
    "exact": ("calls", "NOT coalesce(estimated, FALSE)", "the prediction was not an estimate"),
    "estimate": ("calls", "estimated", "the prediction was an estimate"),
    "uncut": ("calls", "NOT suspected_truncation", "the server did not cut the prompt"),
    "provider": ("calls", "coalesce(provider, '') = {0}", "the provider was {0}"),
    "counter": ("calls", "coalesce(counter_release, '') = {0}", "the counter was {0}"),
    "adapter": ("calls", "coalesce(adapter_release, '') = {0}", "the adapter was {0}"),
    "error_from": ("calls", "token_error >= CAST({0} AS DOUBLE)", "the error was {0} tokens or more"),
    "error_below": ("calls", "token_error < CAST({0} AS DOUBLE)", "the error was under {0} tokens"),
    **{
        f"{name}_{end}": ("calls", condition.replace("USE", f"100 * {name}_use"), f"the {name} reserve's use {words}")
        for name in ("output", "protocol", "safety")
        for end, condition, words in (
            ("known", "USE IS NOT NULL", "is known"),
            ("from", "USE >= CAST({0} AS DOUBLE)", "was {0}% or more"),
            ("below", "USE < CAST({0} AS DOUBLE)", "was under {0}%"),
        )
    },
}  # fmt: skip
_OF_LANES = ("lane_usage", "drop_totals", "drops")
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
        return cls(
            view, Sql(condition.format(*map(literal, parts))), description.format(*map(_in_words, parts))
        )

    @classmethod
    def all_of(cls, subsets: Sequence["Subset"]) -> "Subset":
        if len({each.view for each in subsets}) > 1:
            raise LanescopeError(
                "invalid_query", "these sets of requests are of different kinds, and cannot be combined."
            )
        condition = Sql(" AND ".join(f"({each.condition})" for each in subsets))
        return cls(subsets[0].view, condition, ", and ".join(each.description for each in subsets))

    @property
    def of_calls(self) -> bool:
        return self.view in _WITH_MODEL - {"spend"}

    def query(self, name: str, scope: Scope, **values: object) -> str:
        within = conditions(scope)["calls" if self.view in _WITH_MODEL else "requests"]
        fallback = Sql("call_id" if self.of_calls else "CAST(NULL AS VARCHAR)")
        # The public views hold only what happened, and the scope may ask for the shadow.
        views = {"calls": conditions(scope)["shown_calls"]} | {each: f"_{each}" for each in _OF_LANES}
        return render(
            name,
            scope,
            view=Sql(views.get(self.view, self.view)),
            within=within,
            condition=self.condition,
            fallback_id=fallback,
            **values,
        )

    def summary(self, reader: Reader, scope: Scope) -> dict[str, Any]:
        return reader.rows(self.query("subset_summary", scope))[0]


def _in_words(part: str) -> str:
    words = CAUSES.get(part) or REASONS.get(part)
    return words[0].lower() + words[1:] if words else part or "not named"

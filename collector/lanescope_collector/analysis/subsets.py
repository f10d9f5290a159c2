"""A subset is a named set of requests, such as `starved:evidence`.

Findings, charts and URLs all refer to subsets by these names.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope_collector.analysis.queries import Scope, Sql, conditions, render
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.views import literal
from lanescope_collector.wording import CAUSES, REASONS

_LOST_TOKENS = "(offered_tokens - selected_tokens)"
# Subsets, findings and the queries in sql/ share these conditions.
CONDITIONS = {
    # A small loss, or one in a nearly full window, is ordinary.
    "stranding": Sql(
        "stranded_tokens > 0 AND 4 * remaining_tokens >= input_capacity"
        " AND 5 * stranded_tokens >= least(offered_tokens, input_capacity)"
    ),
    "oversized": Sql(f"oversized_tokens > 0 AND 2 * oversized_tokens >= {_LOST_TOKENS}"),
    "repeating": Sql(
        f"repeated_tokens > 0 AND 8 * repeated_tokens >= selected_tokens AND {_LOST_TOKENS} > 0"
    ),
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


class SubsetDefinition(NamedTuple):
    """This defines a subset as the rows of a view that meet a condition.

    In the condition and the description, {0} and {1} stand for the arguments that follow the subset's
    name, as in `dropped:LANE:REASON`.
    """

    view: str
    condition: str
    description: str


def _reserve_subsets(reserve: str) -> dict[str, SubsetDefinition]:
    """Return the subsets that select calls by how much of a reserve they used."""
    share = f"{reserve}_use"
    percent = f"100 * {share}"
    subject = f"the {reserve} reserve's use"
    return {
        f"{reserve}_use": SubsetDefinition(
            "calls",
            share + " BETWEEN CAST({0} AS DOUBLE) AND CAST({1} AS DOUBLE)",
            subject + " was in that bin",
        ),
        f"{reserve}_known": SubsetDefinition("calls", percent + " IS NOT NULL", subject + " is known"),
        f"{reserve}_from": SubsetDefinition(
            "calls", percent + " >= CAST({0} AS DOUBLE)", subject + " was {0}% or more"
        ),
        f"{reserve}_below": SubsetDefinition(
            "calls", percent + " < CAST({0} AS DOUBLE)", subject + " was under {0}%"
        ),
    }


_SUBSETS = {
    "all": SubsetDefinition("allocations", "TRUE", "a request was allocated"),
    "calls": SubsetDefinition("calls", "TRUE", "a model was called"),
    "foreign": SubsetDefinition("calls", "allocation_id IS NULL", "a call had no allocation"),
    "no_detail": SubsetDefinition("allocations", "NOT replayable", "the detail was lost"),
    "any_starved": SubsetDefinition("allocations", "starved", "a lane starved"),
    "failed": SubsetDefinition("allocations", "error IS NOT NULL", "the allocation failed"),
    "overflowed": SubsetDefinition(
        "allocations", "coalesce(error_candidate, error) = {0}", "{0} did not fit"
    ),
    "overflowed_any": SubsetDefinition(
        "allocations", "error_candidate IS NOT NULL", "a required candidate did not fit"
    ),
    "starved": SubsetDefinition("lane_usage", "lane = {0} AND starved", "the {0} lane starved"),
    "stranded": SubsetDefinition(
        "lane_usage", "lane = {0} AND " + CONDITIONS["stranding"], "the {0} lane stranded capacity"
    ),
    "oversized": SubsetDefinition(
        "lane_usage", "lane = {0} AND " + CONDITIONS["oversized"], "an item was too big for the {0} lane"
    ),
    "repeating": SubsetDefinition(
        "lane_usage", "lane = {0} AND " + CONDITIONS["repeating"], "repeats filled the {0} lane"
    ),
    "dropped": SubsetDefinition(
        "drop_totals", "lane = {0} AND reason = {1}", "the {0} lane dropped something: {1}"
    ),
    "window_full": SubsetDefinition(
        "drop_totals", "reason = 'total_budget'", "a candidate was dropped for the total budget"
    ),
    "candidate": SubsetDefinition("decisions", "candidate_id = {0}", "{0} was offered"),
    "candidate_dropped": SubsetDefinition("drops", "candidate_id = {0}", "{0} was dropped"),
    "in_lane": SubsetDefinition("drops", "lane = {0}", "the candidate was in the {0} lane"),
    "error_over": SubsetDefinition(
        "calls",
        "model = {0} AND token_error > CAST({1} AS DOUBLE)",
        "{0} counted over {1} tokens more than predicted",
    ),
    "error_under": SubsetDefinition(
        "calls", "model = {0} AND token_error < CAST({1} AS DOUBLE)", "the error on {0} was below {1}"
    ),
    "error_between": SubsetDefinition(
        "calls", "token_error BETWEEN CAST({0} AS DOUBLE) AND CAST({1} AS DOUBLE)", "the error was {0} to {1}"
    ),
    "truncated_input": SubsetDefinition(
        "calls", "model = {0} AND suspected_truncation", "{0} reported far fewer input tokens than predicted"
    ),
    "output_out": SubsetDefinition("calls", CONDITIONS["output_out"], "the output reserve ran out"),
    "protocol_out": SubsetDefinition("calls", "protocol_use > 1", "the protocol reserve ran out"),
    "safety_out": SubsetDefinition("calls", CONDITIONS["safety_out"], "the safety reserve ran out"),
    "lane_stranded": SubsetDefinition(
        "lane_usage", "lane = {0} AND stranded_tokens > 0", "the {0} lane dropped while the window had room"
    ),
    "missed": SubsetDefinition("cache_misses", "TRUE", "the cache missed"),
    "prefix": SubsetDefinition(
        "calls",
        "starts_with(stable_prefix_sha256, {0}) AND stable_prefix_tokens > 0",
        "the stable prefix was {0}",
    ),
    "miss": SubsetDefinition("cache_misses", "cause = {0}", "the cache missed: {0}"),
    "model_miss": SubsetDefinition(
        "cache_misses", "{0} IN (model, service) AND cause = {1}", "the cache of {0} missed: {1}"
    ),
    "blamed": SubsetDefinition("cache_misses", "candidate_id = {0}", "{0} broke the cached prefix"),
    "history_cut": SubsetDefinition(
        "cache_misses",
        "candidate_role = 'history' AND cause = 'dropped_by_allocator'",
        "cutting the history caused a cache miss",
    ),
    "history_changed": SubsetDefinition(
        "cache_misses",
        "candidate_role = 'history' AND cause <> 'dropped_by_allocator'",
        "an earlier turn changed",
    ),
    "refused": SubsetDefinition(
        "spend", "scope = {0} AND outcome = 'refused'", "a {0} budget refused the call"
    ),
    # The subsets below select the rows behind a chart's marks. Those on the same view can be combined.
    "any_refused": SubsetDefinition("spend", "outcome = 'refused'", "a budget refused the call"),
    "overshot": SubsetDefinition("spend", "overshoot", "the call cost more than the budget had reserved"),
    "settled": SubsetDefinition(
        "spend", "scope = {0} AND unit = {1} AND outcome = 'settled'", "a {0} budget was charged"
    ),
    "account": SubsetDefinition(
        "spend",
        "scope = {1} AND account = {0} AND outcome <> 'unmetered'",
        "the {1} {0} was checked against its budget",
    ),
    "counted": SubsetDefinition("calls", "input_tokens IS NOT NULL", "the input was reported"),
    "too_long": SubsetDefinition(
        "calls", "error = 'context_overflow'", "the provider refused the prompt as too long"
    ),
    "cache_known": SubsetDefinition(
        "calls", "cache_read_tokens IS NOT NULL AND input_tokens IS NOT NULL", "cache reads were reported"
    ),
    "prefix_known": SubsetDefinition(
        "calls", "prefix_hit_tokens IS NOT NULL", "the stable prefix and the cache reads are known"
    ),
    "compared": SubsetDefinition(
        "cache_reuse",
        "cache_read_tokens IS NOT NULL AND input_tokens IS NOT NULL",
        "items and cache reads are known",
    ),
    "role": SubsetDefinition("cache_misses", "candidate_role = {0}", "a {0} item caused the cache miss"),
    "measured": SubsetDefinition("calls", "token_error IS NOT NULL", "the input was predicted and reported"),
    "exact": SubsetDefinition(
        "calls", "NOT coalesce(estimated, FALSE)", "the prediction was not an estimate"
    ),
    "estimate": SubsetDefinition("calls", "estimated", "the prediction was an estimate"),
    "uncut": SubsetDefinition("calls", "NOT suspected_truncation", "the server did not cut the prompt"),
    "provider": SubsetDefinition("calls", "coalesce(provider, '') = {0}", "the provider was {0}"),
    "counter": SubsetDefinition("calls", "coalesce(counter_release, '') = {0}", "the counter was {0}"),
    "adapter": SubsetDefinition("calls", "coalesce(adapter_release, '') = {0}", "the adapter was {0}"),
    "error_from": SubsetDefinition(
        "calls", "token_error >= CAST({0} AS DOUBLE)", "the error was {0} tokens or more"
    ),
    "error_below": SubsetDefinition(
        "calls", "token_error < CAST({0} AS DOUBLE)", "the error was under {0} tokens"
    ),
    **_reserve_subsets("output"),
    **_reserve_subsets("protocol"),
    **_reserve_subsets("safety"),
}
_LANE_VIEWS = ("lane_usage", "drop_totals", "drops")
_VIEWS_WITH_MODEL = {"calls", "_call_parts", "cache_reuse", "cache_misses", "spend"}


class Subset(Struct, frozen=True):
    """A subset is a `Rows` definition with its arguments filled in, ready to query."""

    view: str
    condition: Sql
    description: str

    @classmethod
    def named(cls, name: str, own: SubsetDefinition | None = None) -> "Subset":
        """Return the subset with this name. If `own` is given, it replaces the built-in definition."""
        kind, _, rest = name.partition(":")
        if not own and kind not in _SUBSETS:
            raise LanescopeError("invalid_query", f"there is no set of requests named {kind!r}.")
        view, condition, description = own or _SUBSETS[kind]
        if "{1}" in condition:
            # Only the first argument may contain a colon.
            first, _, second = rest.rpartition(":")
            arguments = [first, second]
        else:
            arguments = [rest]
        quoted = [literal(argument) for argument in arguments]
        words = [_in_words(argument) for argument in arguments]
        return cls(
            view=view, condition=Sql(condition.format(*quoted)), description=description.format(*words)
        )

    @classmethod
    def all_of(cls, subsets: Sequence["Subset"]) -> "Subset":
        """Return the intersection of subsets that are on the same view."""
        if len({subset.view for subset in subsets}) > 1:
            raise LanescopeError(
                "invalid_query", "these sets of requests are of different kinds, and cannot be combined."
            )
        condition = Sql(" AND ".join(f"({subset.condition})" for subset in subsets))
        description = ", and ".join(subset.description for subset in subsets)
        return cls(view=subsets[0].view, condition=condition, description=description)

    @property
    def of_calls(self) -> bool:
        """Return whether each row of the view belongs to a call."""
        return self.view in _VIEWS_WITH_MODEL - {"spend"}

    def query(self, name: str, scope: Scope, **values: object) -> str:
        """Return the query in sql/NAME.sql, narrowed to this subset's rows in the scope."""
        scope_sql = conditions(scope)
        within = scope_sql["calls"] if self.view in _VIEWS_WITH_MODEL else scope_sql["requests"]
        fallback = Sql("call_id" if self.of_calls else "CAST(NULL AS VARCHAR)")
        # The public views hold only what happened, and the scope may ask for the shadow.
        view = self.view
        if view == "calls":
            view = scope_sql["shown_calls"]
        elif view in _LANE_VIEWS:
            view = f"_{view}"
        return render(
            name,
            scope,
            view=Sql(view),
            within=within,
            condition=self.condition,
            fallback_id=fallback,
            **values,
        )

    def summary(self, reader: Reader, scope: Scope) -> dict[str, Any]:
        return reader.rows(self.query("subset_summary", scope))[0]


def _in_words(argument: str) -> str:
    """Return an argument as it reads in the middle of a sentence."""
    words = CAUSES.get(argument) or REASONS.get(argument)
    if words:
        return words[0].lower() + words[1:]
    return argument or "not named"

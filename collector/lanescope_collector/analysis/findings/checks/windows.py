"""Checks for prompts that exceed the model's input limit, or come close to it."""

from collections.abc import Iterator

from msgspec.structs import replace

from lanescope_collector.analysis.findings.finding import Finding, report
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.queries import Scope, Sql, render
from lanescope_collector.analysis.subsets import SubsetDefinition
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.store.views import literal
from lanescope_collector.wording import count, usd

CONTEXT_OVERFLOW = Kind(
    name="context_overflow",
    severity="critical",
    subject="model",
    when="The provider refuses a prompt for its size",
    subset=SubsetDefinition(
        "calls", "model = {0} AND error = 'context_overflow'", "{0} refused the prompt as too long"
    ),
    chart=Chart("Prompts refused as too long", ("overflows",), by="model"),
)
WINDOW_NEARLY_FULL = Kind(
    name="window_nearly_full",
    severity="info",
    subject="model",
    when="At least three calls that lanescope did not fit use 90% of the model's input limit",
    subset=SubsetDefinition(
        "calls",
        "model = {0} AND input_tokens >= CAST({1} AS BIGINT) AND allocation_id IS NULL",
        "a prompt to {0} had {1} tokens or more",
    ),
    chart=Chart("Mean input", ("input",), by="model"),
)
KINDS = (CONTEXT_OVERFLOW, WINDOW_NEARLY_FULL)
NEARLY_FULL_SHARE = 0.9
MIN_CALLS = 3
_SHRINK_REMEDY = "Compact the history or clear old tool results sooner, and cap the size of each result."


def check(traffic: Traffic) -> Iterator[Finding]:
    models = traffic.reader.store.models()
    for (service, model), rows in traffic.calls.groupby(["service", "model"]):
        scope = replace(traffic.scope, services=(str(service),))
        model = str(model)
        provider = rows["provider"].fillna("").iloc[0]
        limit = models.limits_of(provider, model).input_limit
        refused = int(rows["overflows"].sum())
        if refused:
            yield _overflow(
                traffic, scope, model, refused=refused, calls=int(rows["calls"].sum()), limit=limit
            )
        # An accepted prompt above the limit shows that this account has a larger limit, so it is no finding.
        elif limit and NEARLY_FULL_SHARE * limit <= rows["peak_input_tokens"].max() <= limit:
            yield from _nearly_full(traffic, scope, model, limit)


def _overflow(
    traffic: Traffic, scope: Scope, model: str, *, refused: int, calls: int, limit: int | None
) -> Finding:
    (affected,) = traffic.reader.rows(render("overflowed_conversations", scope, model=model))
    message = f"{model} refused {count(refused, 'prompt')} as too long."
    if limit:
        message += f" Its usual limit is {limit:,} tokens."
    if affected["cost_usd"]:
        message += f" The {count(affected['conversations'], 'affected conversation')} cost {usd(affected['cost_usd'])}."
    return report(
        traffic,
        scope,
        CONTEXT_OVERFLOW,
        model,
        message=message,
        remedy=f"{_SHRINK_REMEDY} A refused prompt fails again until it is shortened, so do not retry it unchanged.",
        evidence={"refused": refused, "input_limit": limit, "conversations": affected["conversations"]},
        share=refused / calls,
        cost_usd=affected["cost_usd"] or 0.0,
    )


def _nearly_full(traffic: Traffic, scope: Scope, model: str, limit: int) -> Iterator[Finding]:
    threshold = round(NEARLY_FULL_SHARE * limit)
    condition = Sql(f"model = {literal(model)} AND input_tokens >= {threshold} AND allocation_id IS NULL")
    (totals,) = traffic.reader.rows(render("call_totals", scope, condition=condition))
    if totals["calls"] >= MIN_CALLS:
        yield report(
            traffic,
            scope,
            WINDOW_NEARLY_FULL,
            model,
            subset=f"{WINDOW_NEARLY_FULL.name}:{model}:{threshold}",
            message=f"{count(totals['calls'], 'call')} to {model} used over {NEARLY_FULL_SHARE:.0%} of its input limit "
            f"of {limit:,} tokens. The largest left {count(limit - totals['peak_input_tokens'], 'token')} free, "
            "so one large tool result could overflow the window.",
            remedy=_SHRINK_REMEDY,
            evidence={"input_limit": limit, "peak_input_tokens": totals["peak_input_tokens"]},
            cost_usd=totals["cost_usd"],
        )

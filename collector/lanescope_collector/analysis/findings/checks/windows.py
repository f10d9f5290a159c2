"""Prompts that reach the model's limit, or nearly."""

from collections.abc import Iterator

from msgspec.structs import replace

from lanescope_collector.analysis.findings.finding import Finding, report
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.queries import Scope, Sql, render
from lanescope_collector.analysis.subsets import Rows
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.store.views import literal
from lanescope_collector.wording import count, usd

CONTEXT_OVERFLOW = Kind(
    name="context_overflow",
    severity="critical",
    subject="model",
    when="The provider refuses a prompt for its size",
    subset=Rows("calls", "model = {0} AND error = 'context_overflow'", "{0} refused the prompt as too long"),
    chart=Chart("Prompts refused as too long", ("overflows",), "model"),
)
WINDOW_NEARLY_FULL = Kind(
    name="window_nearly_full",
    severity="info",
    subject="model",
    when="Three calls that no allocator fitted use nine tenths of the model's input limit",
    subset=Rows(
        "calls",
        "model = {0} AND input_tokens >= CAST({1} AS BIGINT) AND allocation_id IS NULL",
        "a prompt to {0} had {1} tokens or more",
    ),
    chart=Chart("Mean input", ("input",), "model"),
)
KINDS = (CONTEXT_OVERFLOW, WINDOW_NEARLY_FULL)
NEARLY = 0.9
MIN_CALLS = 3
_SHRINK = "Compact the history or clear old tool results sooner, and cap the size of each result."


def check(traffic: Traffic) -> Iterator[Finding]:
    models = traffic.reader.store.models()
    for (service, model), rows in traffic.calls.groupby(["service", "model"]):
        scope = replace(traffic.scope, services=(str(service),))
        model = str(model)
        limit = models.limits_of(rows["provider"].fillna("").iloc[0], model).input_limit
        if overflows := int(rows["overflows"].sum()):
            yield _overflow(traffic, scope, model, overflows, int(rows["calls"].sum()), limit)
        # A prompt above the limit shows that this account has a larger one.
        elif limit and NEARLY * limit <= rows["peak_input_tokens"].max() <= limit:
            yield from _nearly_full(traffic, scope, model, limit)


def _overflow(
    traffic: Traffic, scope: Scope, model: str, refused: int, calls: int, limit: int | None
) -> Finding:
    (hit,) = traffic.reader.rows(render("overflowed_conversations", scope, model=model))
    message = f"{model} refused {count(refused, 'prompt')} as too long."
    if limit:
        message += f" Its usual limit is {limit:,} tokens."
    if hit["cost_usd"]:
        message += f" The {count(hit['conversations'], 'conversation')} in which that happened cost {usd(hit['cost_usd'])}."
    return report(
        traffic,
        scope,
        CONTEXT_OVERFLOW,
        model,
        message=message,
        remedy=f"{_SHRINK} A refused prompt fails again until it is shortened, so do not retry it as it is.",
        evidence={"refused": refused, "input_limit": limit, "conversations": hit["conversations"]},
        share=refused / calls,
        cost_usd=hit["cost_usd"] or 0.0,
    )


def _nearly_full(traffic: Traffic, scope: Scope, model: str, limit: int) -> Iterator[Finding]:
    near = round(NEARLY * limit)
    condition = Sql(f"model = {literal(model)} AND input_tokens >= {near} AND allocation_id IS NULL")
    (full,) = traffic.reader.rows(render("call_totals", scope, condition=condition))
    if full["calls"] >= MIN_CALLS:
        yield report(
            traffic,
            scope,
            WINDOW_NEARLY_FULL,
            model,
            subset=f"{WINDOW_NEARLY_FULL.name}:{model}:{near}",
            message=f"{full['calls']:,} calls to {model} used over {NEARLY:.0%} of its {limit:,} tokens. The largest left "
            f"{limit - full['peak_input_tokens']:,}, so one large tool result could overflow it.",
            remedy=_SHRINK,
            evidence={"input_limit": limit, "peak_input_tokens": full["peak_input_tokens"]},
            cost_usd=full["cost_usd"],
        )

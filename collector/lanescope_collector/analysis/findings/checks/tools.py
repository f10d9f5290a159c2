"""Tools that take much of the bill: by their results, or by schemas that are never used."""

from collections.abc import Iterator

import pandas as pd
from msgspec.structs import replace

from lanescope_collector.analysis.findings.finding import Finding, report
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.subsets import Rows
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import count, usd

HEAVY_TOOL = Kind(
    name="heavy_tool",
    severity="info",
    subject="tool",
    when="One tool's results take a fifth of a service's bill",
    subset=Rows("_call_parts", "kind = 'tool_result' AND tool = {0}", "the prompt held results of {0}"),
    chart=Chart("Cost", ("cost",)),
)
UNUSED_TOOLS = Kind(
    name="unused_tools",
    severity="info",
    subject="service",
    when="Schemas of tools that no history shows a call to take a fiftieth of the bill",
    subset=Rows("calls", "service = {0} AND item_count IS NOT NULL", "a prompt of {0} was recorded"),
    chart=Chart("Cost", ("cost",)),
)
KINDS = (HEAVY_TOOL, UNUSED_TOOLS)
HEAVY_SHARE = 0.2
UNUSED_SHARE = 0.02
MIN_CALLS = 20


def check(traffic: Traffic) -> Iterator[Finding]:
    for service, parts in traffic.parts.groupby("service"):
        # With no prices, tokens stand in for the bill.
        measure = "cost_usd" if parts["cost_usd"].sum() else "tokens"
        parts = parts.assign(share=parts[measure] / parts[measure].sum())
        results = parts[
            (parts["kind"] == "tool_result") & parts["tool"].notna() & (parts["calls"] >= MIN_CALLS)
        ]
        for tool, rows in results[results["share"] >= HEAVY_SHARE].groupby("tool"):
            yield _heavy(traffic, str(service), str(tool), rows)
        # A call shows only in the next prompt. Without any history, a tool that is used looks like one that is not.
        if parts["kind"].isin(["tool_call", "assistant"]).any():
            schemas = parts[(parts["kind"] == "tool_schema") & (parts["calls"] >= MIN_CALLS)]
            idle = schemas[~schemas["tool"].isin(parts.loc[parts["kind"] == "tool_call", "tool"])]
            if idle["share"].sum() >= UNUSED_SHARE:
                yield _unused(traffic, str(service), idle.sort_values("tokens", ascending=False))


def _part_of_bill(rows: pd.DataFrame) -> str:
    share = rows["share"].sum()
    dollars = rows["cost_usd"].sum()
    return f"{usd(dollars)}, {share:.0%} of the bill" if dollars else f"{share:.0%} of the tokens"


def _heavy(traffic: Traffic, service: str, tool: str, rows: pd.DataFrame) -> Finding:
    carried = int(rows["tokens"].sum() / rows["calls"].sum())
    return report(
        traffic,
        replace(traffic.scope, services=(service,)),
        HEAVY_TOOL,
        tool,
        message=f"Results of {tool} took {_part_of_bill(rows)}. Each is sent again on every later call, "
        f"and a call that has any carries {carried:,} tokens of them on average.",
        remedy=f"Have {tool} return less, such as a range of lines or the first matches. Leave wide exploring to a "
        "subagent, and clear or compact the history between tasks. The Cost page shows the dearest results.",
        evidence={"sent_tokens": int(rows["tokens"].sum()), "tokens_a_call": carried},
        share=rows["share"].sum(),
        hits=int(rows["calls"].sum()),
        cost_usd=rows["cost_usd"].sum(min_count=1),
    )


def _unused(traffic: Traffic, service: str, idle: pd.DataFrame) -> Finding:
    names = list(idle["tool"].fillna("unnamed"))
    listed = ", ".join(names[:5]) + f" and {len(names) - 5} more" * (len(names) > 5)
    return report(
        traffic,
        replace(traffic.scope, services=(service,)),
        UNUSED_TOOLS,
        service,
        message=f"The schemas of {count(len(names), 'tool')} took {_part_of_bill(idle)}, and no history shows a call "
        f"to them: {listed}.",
        remedy="Leave them out, or mark them defer_loading. A tool whose call ends the run, such as a final answer, "
        "never shows in a history, so keep that one.",
        evidence={"tools": names[:100], "sent_tokens": int(idle["tokens"].sum())},
        share=idle["share"].sum(),
        cost_usd=idle["cost_usd"].sum(min_count=1),
    )

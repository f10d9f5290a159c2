"""Checks for tools that take much of the bill, through large results or through schemas that are never used."""

from collections.abc import Iterator

import pandas as pd
from msgspec.structs import replace

from lanescope_collector.analysis.findings.finding import Finding, report
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.subsets import SubsetDefinition
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import count, usd

HEAVY_TOOL = Kind(
    name="heavy_tool",
    severity="info",
    subject="tool",
    when="One tool's results take at least 20% of a service's bill",
    subset=SubsetDefinition(
        "_call_parts", "kind = 'tool_result' AND tool = {0}", "the prompt held results of {0}"
    ),
    chart=Chart("Cost", ("cost",)),
)
UNUSED_TOOLS = Kind(
    name="unused_tools",
    dollars="lost",
    severity="info",
    subject="service",
    when="The schemas of tools that are never called take at least 2% of a service's bill",
    subset=SubsetDefinition(
        "calls", "service = {0} AND item_count IS NOT NULL", "a prompt of {0} was recorded"
    ),
    chart=Chart("Cost", ("cost",)),
)
KINDS = (HEAVY_TOOL, UNUSED_TOOLS)
HEAVY_SHARE = 0.2
UNUSED_SHARE = 0.02
# A tool is judged only if its results or its schema were sent in this many calls.
MIN_CALLS = 20
MAX_TOOLS_IN_MESSAGE = 5
MAX_TOOLS_IN_EVIDENCE = 100


def check(traffic: Traffic) -> Iterator[Finding]:
    for service, parts in traffic.parts.groupby("service"):
        # With no prices, tokens stand in for the bill.
        measure = "cost_usd" if parts["cost_usd"].sum() else "tokens"
        parts = parts.assign(share=parts[measure] / parts[measure].sum())
        often_sent = parts[parts["calls"] >= MIN_CALLS]

        results = often_sent[(often_sent["kind"] == "tool_result") & often_sent["tool"].notna()]
        for tool, rows in results[results["share"] >= HEAVY_SHARE].groupby("tool"):
            yield _heavy(traffic, str(service), str(tool), rows)

        # A tool call shows only in the history of the next prompt. Without any history, every tool would look unused.
        has_history = parts["kind"].isin(["tool_call", "assistant"]).any()
        if not has_history:
            continue
        called_tools = parts.loc[parts["kind"] == "tool_call", "tool"]
        schemas = often_sent[often_sent["kind"] == "tool_schema"]
        unused_schemas = schemas[~schemas["tool"].isin(called_tools)]
        if unused_schemas["share"].sum() >= UNUSED_SHARE:
            yield _unused(traffic, str(service), unused_schemas.sort_values("tokens", ascending=False))


def _part_of_bill(rows: pd.DataFrame) -> str:
    share = rows["share"].sum()
    dollars = rows["cost_usd"].sum()
    return f"{usd(dollars)}, {share:.0%} of the bill" if dollars else f"{share:.0%} of the tokens"


def _heavy(traffic: Traffic, service: str, tool: str, rows: pd.DataFrame) -> Finding:
    tokens_per_call = int(rows["tokens"].sum() / rows["calls"].sum())
    return report(
        traffic,
        replace(traffic.scope, services=(service,)),
        HEAVY_TOOL,
        tool,
        message=f"Results of {tool} took {_part_of_bill(rows)}. Each result is resent on every later call. "
        f"In the calls that contain them, they take {count(tokens_per_call, 'token')} on average.",
        remedy=f"Have {tool} return less, such as a range of lines or the first matches. Leave broad searches to a "
        "subagent, and clear or compact the history between tasks. The Cost page shows the most expensive results.",
        evidence={"sent_tokens": int(rows["tokens"].sum()), "tokens_a_call": tokens_per_call},
        share=rows["share"].sum(),
        hits=int(rows["calls"].sum()),
        cost_usd=rows["cost_usd"].sum(min_count=1),
    )


def _unused(traffic: Traffic, service: str, unused_schemas: pd.DataFrame) -> Finding:
    names = list(unused_schemas["tool"].fillna("unnamed"))
    listed = ", ".join(names[:MAX_TOOLS_IN_MESSAGE])
    if len(names) > MAX_TOOLS_IN_MESSAGE:
        listed += f" and {len(names) - MAX_TOOLS_IN_MESSAGE} more"
    return report(
        traffic,
        replace(traffic.scope, services=(service,)),
        UNUSED_TOOLS,
        service,
        message=f"Sending {count(len(names), 'unused tool schema')} took {_part_of_bill(unused_schemas)}. "
        f"No recorded history contains a call to {listed}.",
        remedy="Leave unused tools out, or mark them defer_loading. Keep a tool whose call ends the run, "
        "such as a final answer: its calls never appear in a history.",
        evidence={"tools": names[:MAX_TOOLS_IN_EVIDENCE], "sent_tokens": int(unused_schemas["tokens"].sum())},
        share=unused_schemas["share"].sum(),
        cost_usd=unused_schemas["cost_usd"].sum(min_count=1),
    )

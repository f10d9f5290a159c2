"""Checks for a coding agent whose instructions, skills and tool schemas take much of its bill."""

from collections.abc import Iterator

import pandas as pd
from msgspec.structs import replace

from lanescope_collector.analysis.findings.finding import Finding, report
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.subsets import SubsetDefinition
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.whatif.setting_advice import agents_in
from lanescope_collector.wording import count, share, usd

LARGE_FIXED_START = Kind(
    name="large_fixed_start",
    severity="info",
    subject="agent",
    when="Instructions, skills, tool schemas and unseen input average 20,000 tokens a call, and take at least 10% of the bill",
    subset=SubsetDefinition("calls", "service = {0}", "the call was made by {0}"),
    chart=Chart("Cost", ("cost",)),
)
KINDS = (LARGE_FIXED_START,)
MIN_SHARE = 0.1
MIN_TOKENS = 20_000
MIN_CALLS = 20
MAX_NAMED_PARTS = 4
# What the parts of a start are called, by their kind or by the name that a log gives them.
_PARTS = {
    "unseen": "what the log omits, mostly the system prompt and tool schemas",
    "tool_schema": "tool schemas",
    "system": "instructions",
    "skills": "skills",
    "agents": "the list of subagents",
    "deferred_tools": "the list of deferred tools",
    "mcp_instructions": "MCP servers' instructions",
    "memory_files": "memory files",
}
_WHERE_TO_LOOK = {
    "claude-code": "Run `/context` in Claude Code to see what fills it. Shorten CLAUDE.md, and turn off the MCP servers, "
    "plugins and skills that a project does not need.",
    "codex": "Shorten AGENTS.md, and turn off the MCP servers and skills that a project does not need. `/mcp` lists the servers.",
    "pi": "Shorten AGENTS.md, and remove the extensions and skills that a project does not need.",
}


def check(traffic: Traffic) -> Iterator[Finding]:
    for service in agents_in(traffic):
        parts = traffic.parts[traffic.parts["service"] == service]
        start = parts[parts["kind"].isin(["unseen", "system", "tool_schema"])]
        calls = traffic.calls.loc[traffic.calls["service"] == service, "calls"].sum()
        start_usd = start["cost_usd"].sum()
        bill_usd = parts["cost_usd"].sum()
        tokens_per_call = round(start["tokens"].sum() / calls)
        # With no items at all, the whole prompt is unseen, and its start cannot be told from the rest.
        has_items = (parts["kind"] == "user").any()
        is_large = tokens_per_call >= MIN_TOKENS and start_usd > MIN_SHARE * bill_usd
        if has_items and is_large and calls >= MIN_CALLS:
            yield report(
                traffic,
                replace(traffic.scope, services=(service,)),
                LARGE_FIXED_START,
                service,
                message=f"Each call begins with {count(tokens_per_call, 'token')} before the conversation, on average. "
                f"Over {count(calls, 'call')} that took {usd(start_usd)}, {share(start_usd / bill_usd)} of the bill: "
                f"{_largest_parts(start)}.",
                remedy=_WHERE_TO_LOOK[service],
                evidence={"tokens_a_call": tokens_per_call},
                share=start_usd / bill_usd,
                cost_usd=start_usd,
            )


def _largest_parts(start: pd.DataFrame) -> str:
    is_named = (start["kind"] == "system") & start["tool"].isin(list(_PARTS))
    dollars = start.groupby(start["tool"].where(is_named, start["kind"]))["cost_usd"].sum()
    return "; ".join(
        f"{usd(cost)} for {_PARTS[str(name)]}" for name, cost in dollars.nlargest(MAX_NAMED_PARTS).items()
    )

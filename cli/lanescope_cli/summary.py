"""What `run` prints at the end. It goes to stderr, since stdout is the program's."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from datetime import datetime

from opentelemetry.sdk.trace import ReadableSpan

from lanescope import LanescopeError, Policy
from lanescope.telemetry.records import CallRecord
from lanescope_cli.output import say, show
from lanescope_collector import analysis, connect, wording
from lanescope_collector.analysis.spending import costs
from lanescope_collector.analysis.traffic import Traffic

MAX_TOOLS_SHOWN = 5


class Delivered:
    """Tracks which calls of this run reached the store or the collector, where other runs may also be writing."""

    def __init__(self) -> None:
        self.traces: set[str] = set()
        # A server pass, which is extra work that the provider billed within a call, does not count as a call.
        self.calls = 0
        self.services: set[str] = set()

    def add(self, spans: Sequence[ReadableSpan]) -> None:
        for span in spans:
            self.traces.add(f"{span.context.trace_id:032x}")
            if span.name == CallRecord.span_name:
                attributes = span.attributes or {}
                if "lanescope.server_pass" not in attributes:
                    self.calls += 1
                self.services.add(str(span.resource.attributes["service.name"]))


def print_summary(store: str, delivered: Delivered, since: datetime, shadowed: Policy | None) -> None:
    """Print the run's cost by kind and by tool, what the shadow policy would have done, and the findings."""
    reader = connect(store)
    scope = analysis.Scope(
        since=since, services=tuple(sorted(delivered.services)), traces=tuple(delivered.traces)
    )
    traffic = Traffic(reader, scope)
    parts = traffic.parts
    by_kind = costs.split_parts(parts, "kind")
    is_priced = by_kind["cost_usd"].notna().any()
    total = f"{wording.count(delivered.calls, 'call')}, {by_kind['input_tokens'].sum():,.0f} input tokens"
    if is_priced:
        total += f", {wording.usd(by_kind['cost_usd'].sum())}"
    with redirect_stdout(sys.stderr):
        say(f"\nlanescope: {total}.")
        cost_columns = ["cost_usd", "share"] if is_priced else []
        by_tool = costs.split_parts(parts, "tool").dropna(subset="tool").head(MAX_TOOLS_SHOWN)
        for by, rows in (("kind", by_kind), ("tool", by_tool)):
            if not rows.empty:
                say()
                show(costs.as_records(rows), "table", [by, "input_tokens", *cost_columns], readable=True)
        say()
        for line in costs.caveats(traffic):
            say(line)
        if shadowed:
            say(_describe_shadow(traffic, shadowed))
        findings = analysis.doctor(reader, scope)
        for finding in findings:
            say(f"{finding.severity.upper()} {finding.kind}: {finding.message} {finding.remedy}")
        command = f"lanescope dashboard --store {shlex.quote(store)}"
        say(f"{wording.count(len(findings), 'finding')}. For more, run: {command}")


def _describe_shadow(traffic: Traffic, policy: Policy) -> str:
    opening = f"{policy.release} was in shadow, so every request was sent unchanged."
    try:
        result = analysis.replay(traffic.reader, policy, traffic.scope)
    except LanescopeError:
        return f"{opening} It applies to none of them."
    if not result.changed:
        return f"{opening} It would have cleared and dropped nothing."
    changes = f"It would have changed {result.changed:,} of {wording.count(result.replayed, 'request')}"
    cleared = wording.count(result.after["cleared"] or 0, "item")
    return " ".join([opening, f"{changes}, and cleared {cleared}.", *result.warnings(), *result.outcome()])

"""What `run` prints at the end. It goes to stderr, since stdout is the program's."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from datetime import datetime

from opentelemetry.sdk.trace import ReadableSpan

from lanescope.telemetry.records import CallRecord
from lanescope_cli.output import say, show
from lanescope_collector import analysis, connect, wording
from lanescope_collector.analysis.queries import render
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


def print_summary(store: str, delivered: Delivered, since: datetime) -> None:
    """Print the run's cost by kind and by tool, what each policy saved, and the findings."""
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
        if traffic.inventory["shadow"].any():
            say(_describe_shadow(traffic))
        for saving in analysis.savings(reader, scope):
            say(saving.in_words())
        findings = analysis.doctor(reader, scope)
        for finding in findings:
            say(f"{finding.severity.upper()} {finding.kind}: {finding.message} {finding.remedy}")
        command = f"lanescope dashboard --store {shlex.quote(store)}"
        say(f"{wording.count(len(findings), 'finding')}. For more, run: {command}")


def _describe_shadow(traffic: Traffic) -> str:
    (totals,) = traffic.reader.rows(render("shadow_totals", traffic.scope))
    opening = f"{totals['release']} was in shadow for {wording.count(totals['requests'], 'request')}."
    if not totals["changed"] and not totals["failures"]:
        return f"{opening} It would have cleared and dropped nothing."
    sentence = f"{opening} It would have changed {totals['changed']:,} of them."
    if totals["dropping"]:
        sentence += f" It would have dropped content from {totals['dropping']:,}."
    if totals["failures"]:
        sentence += f" It could not have fitted {totals['failures']:,}."
    return sentence

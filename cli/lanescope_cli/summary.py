"""What `run` prints at the end. It goes to stderr, since stdout is the program's."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from datetime import datetime

from lanescope_cli.output import say, show
from lanescope_collector import analysis, connect, wording
from lanescope_collector.analysis import costs
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.derived.deriver import Deriver

MOST_TOOLS = 5


def print_summary(store: str, services: Sequence[str], since: datetime) -> None:
    reader, scope = connect(store), analysis.Scope(since=since, services=tuple(services))
    Deriver(reader.store).catch_up()
    reader.refresh()
    traffic = Traffic(reader, scope)
    calls = traffic.calls
    cost = f", {wording.usd(calls['cost_usd'].sum())}" if calls["priced_calls"].sum() else ""
    with redirect_stdout(sys.stderr):
        say(
            f"\nlanescope: {wording.count(calls['calls'].sum(), 'call')}, {calls['input_tokens'].sum():,.0f} input tokens{cost}."
        )
        for by in ("kind", "tool"):
            if rows := [row for row in analysis.cost(reader, scope, by=by) if row[by]]:
                say()
                columns = [by, "input_tokens", *["cost_usd", "share"] * bool(cost)]
                show(rows[: MOST_TOOLS if by == "tool" else None], "table", columns, readable=True)
        say()
        for line in costs.caveats(traffic):
            say(line)
        findings = analysis.doctor(reader, scope)
        for finding in findings:
            say(f"{finding.severity.upper()} {finding.kind}: {finding.message} {finding.remedy}")
        say(
            f"{wording.count(len(findings), 'finding')}. For more, run: lanescope dashboard --store {shlex.quote(store)}"
        )

"""The queries behind the pages, for comparing two ways of running them."""

import math
import re

from lanescope_collector import analysis
from lanescope_collector.analysis import Scope
from lanescope_collector.analysis.inspection import explanation, requests
from lanescope_collector.analysis.queries import Sql, render
from lanescope_collector.analysis.recorded import latest_policy
from lanescope_collector.analysis.rollouts import status
from lanescope_collector.analysis.spending import budgets, conversations, costs
from lanescope_collector.analysis.traffic import Traffic, label_values
from lanescope_collector.analysis.trends import figures, periods


class Near(float):
    """Sums differ in their last digits with the order of adding."""

    def __eq__(self, other):
        return isinstance(other, float) and math.isclose(self, other, rel_tol=1e-9, abs_tol=1e-9)

    def __repr__(self):
        return f"{self:.4g}"


def comparable(rows):
    plain = [
        {key: Near(value) if isinstance(value, float) else value for key, value in row.items()}
        for row in rows
    ]
    return sorted(
        plain,
        key=lambda row: str([(key, value) for key, value in row.items() if not hasattr(value, "tzinfo")]),
    )


def dashboard_queries(reader, monkeypatch, scope=None):
    """One of each query that the pages and the analysis send."""
    sent = {}
    batches = reader.batches

    def noting(sql, *arguments):
        sent.setdefault(re.sub(r"\s+", " ", sql)[:150], sql)
        return batches(sql, *arguments)

    monkeypatch.setattr(reader, "batches", noting)
    traffic = Traffic(reader, scope)
    findings = analysis.doctor(reader, scope)
    for table in (figures.most_dropped, figures.prefixes, figures.prefix_breakers, budgets.refusals):
        table(traffic)
    budgets.run_steps(traffic, budgets.accounts(Traffic(reader), "run")["account"][0])
    found = analysis.explain(
        reader,
        requests.list_requests(traffic, ["all"]).rows.dropna(subset="policy_release")["trace_id"].iloc[0],
    )
    explanation.previous_in_conversation(reader, found)
    name = found.request["conversation"]
    requests.conversation_lanes(
        reader, conversations.extent(reader, found.request["service"], name) or Scope(), name
    )
    conversations.conversation(
        reader, conversations.extent(reader, "sim-coder", "sim-coder-1"), "sim-coder-1"
    )
    conversations.list_conversations(traffic, "sim-")
    for by in ("kind", "day"):
        costs.split(traffic, by)
    costs.most_expensive_files(traffic)
    traffic.frame("restarts")
    reader.rows(render("find_conversation", id="sim-coder-1"))
    latest_policy(traffic)
    requests.search(traffic, "article:1", ["any_starved"])
    coder = Scope(
        services=("sim-coder",), since=traffic.calls["time"].min(), until=traffic.calls["time"].max()
    )
    analysis.explain(
        reader, reader.rows("SELECT max(tool_call_id) AS id FROM items WHERE service = 'sim-coder'")[0]["id"]
    )
    analysis.explain(
        reader, requests.list_requests(Traffic(reader), ["dropped:conversation:history_gap"]).rows["id"][0]
    )
    reader.rows(render("last_active", coder))
    reader.rows(
        render(
            "subset_ids",
            view=Sql("calls"),
            within=Sql("TRUE"),
            condition=Sql("compacted"),
            fallback_id=Sql("call_id"),
        )
    )
    reader.rows(render("find_responses", responses=["r"], first=coder.since, last=coder.until))
    label_values(reader, "tenant")
    # The demo raises none of the findings that send these.
    reader.rows(render("growing_calls", Scope(), model="gpt-5-mini", lifetime_ns=10**11, minimum=1024))
    reader.rows(render("overflowed_conversations", Scope(), model="gpt-5-mini"))
    reader.rows(render("call_totals", Scope(), condition=Sql("input_tokens > 9000")))
    (day,) = reader.rows("SELECT min(time) AS since, max(time) AS until FROM calls WHERE NOT simulated")
    recorded = Scope(**day)
    analysis.compare(reader, "support-v1", "support-v2", recorded)
    periods.compare_at(reader, recorded.since + (recorded.until - recorded.since) / 2, recorded)
    analysis.scores_by_drops(reader, recorded)
    status.status(reader, status.trials(reader)[0])
    reader.rows(render("shadow_totals", Scope()))
    analysis.replay(reader, found.policy, Scope(releases=("support-v2",)))
    monkeypatch.undo()
    assert findings
    return list(sent.values())

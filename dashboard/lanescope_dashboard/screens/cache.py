"""The Cache page shows what the prompt cache served, what it could have served, and why it missed."""

from typing import Any

import pandas as pd
import streamlit as st

from lanescope_collector import wording
from lanescope_collector.analysis.findings.checks import cache_use, lifetimes, prefixes
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends import figures
from lanescope_dashboard import charts, links, tables, text, widgets

FINDINGS = tuple(kind.name for check in (cache_use, lifetimes, prefixes) for kind in check.KINDS)


def show(traffic: Traffic) -> None:
    if traffic.calls.empty:
        widgets.explain_no_calls(traffic)
        return
    lost = figures.lost_by_cause(traffic)
    text.lead(_sentence(traffic, lost))
    with widgets.worst_findings(traffic, FINDINGS):
        _details(traffic, lost)


def _details(traffic: Traffic, lost: pd.DataFrame) -> None:
    if traffic.cache.empty:
        widgets.metrics(traffic, ["token_hit_rate", "savings", "cost"])
        charts.over_time(traffic, "Token hit rate", ["token_hit_rate"], by="model")
        return
    widgets.metrics(traffic, ["lost_usd", "token_hit_rate", "reusable", "agreement"])
    left, right = st.columns(2, gap="medium")
    with left:
        _causes(lost)
    with right:
        charts.over_time(traffic, "Actual and reusable share of input", ["actual", "reusable"], height=300)
    st.markdown(
        "**Items that break the prefix**" + widgets.recent_note(traffic),
        help="Variable items are expected to change. A change in a stable item or in the history is worth fixing.",
    )
    since = traffic.recent.since
    tables.table(
        figures.prefix_breakers(traffic),
        key="breakers",
        opens=lambda row: links.target(
            "requests",
            subset=[f"blamed:{row['candidate_id']}", f"miss:{row['cause']}", f"role:{row['role']}"],
            of=row["service"],
            start=since,
        ),
    )
    if not traffic.calls["prefix_calls"].any():
        return
    st.markdown(
        "**Stable prefixes**" + widgets.recent_note(traffic),
        help="Requests with the same digest had the same prefix. That does not prove that the cache served it.",
    )
    tables.table(
        figures.prefixes(traffic).fillna({"model": ""}),
        key="prefixes",
        opens=lambda row: links.target(
            "requests", subset=f"prefix:{row['prefix']}", of=row["service"], on=row["model"], start=since
        ),
    )


def _sentence(traffic: Traffic, lost: pd.DataFrame) -> str:
    dates = widgets.date_range(traffic)
    rate = figures.reading(traffic, "token_hit_rate").value
    if rate is None:
        return f"No call reported its cache reads {dates}."
    served = f"The cache served {wording.share(rate)} of the input {dates}"
    if traffic.cache.empty:
        return f"{served}. The spans carry no messages, so the causes of misses are not known."
    if lost.empty:
        return f"{served}, and missed nothing that it could have served."
    worst = lost.iloc[0]
    cause = wording.CAUSES[worst["cause"]].lower()
    sentence = (
        f"The most expensive cause of cache misses {dates}: {cause}, in {wording.count(worst['calls'], 'call')}. "
        f"These misses lost {wording.count(worst['lost_tokens'], 'token')}"
    )
    if pd.notna(worst["lost_usd"]):
        total = lost.sum(numeric_only=True)
        sentence += f" and cost {_lost_dollars(worst)}. All misses together cost {_lost_dollars(total)}"
    return sentence + "."


def _lost_dollars(row: "pd.Series[Any]") -> str:
    dollars = wording.usd(row["lost_usd"])
    if row["unpriced_tokens"] > 0:
        return f"at least {dollars}"
    return dollars


def _causes(lost: pd.DataFrame) -> None:
    # Dollars size and label the bars only if every lost token has a price.
    all_priced = not lost["unpriced_tokens"].sum()
    texts = []
    clicks = []
    for _, row in lost.iterrows():
        texts.append(
            wording.usd(row["lost_usd"]) if all_priced else wording.count(row["lost_tokens"], "token")
        )
        clicks.append(charts.click_to_list([f"miss:{row['cause']}"], row["calls"]))
    chart = charts.bars(
        names=list(lost["cause"].map(wording.CAUSES)),
        values=list(lost["lost_usd" if all_priced else "lost_tokens"]),
        texts=texts,
        clicks=clicks,
        unit="dollars" if all_priced else "tokens",
    )
    hint = "Lost tokens are those that a call shared with an earlier call, but did not read from the cache."
    charts.draw("Cache losses by cause", chart, height=300, help=hint)

"""What the prompt cache served, what it could have, and what broke it."""

import streamlit as st

from lanescope_collector.analysis import figures
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import UNKNOWN
from lanescope_dashboard import charts, links, widgets


def show(traffic: Traffic) -> None:
    widgets.heading("Cache", traffic)
    if widgets.needs_allocator(traffic, "what was reusable, the cause of each miss, and the item to blame"):
        widgets.readings(traffic, ["token_hit_rate", "savings", "cost"])
        charts.over_time(traffic, "Token hit rate", [("token_hit_rate", "all")], by="model")
        return
    widgets.readings(traffic, ["token_hit_rate", "reusable", "prefix_hit_rate", "lost_usd"])
    left, right = st.columns([3, 2], gap="medium")
    with left:
        charts.over_time(
            traffic, "Actual against reusable", [("actual", "missed"), ("reusable", "missed")], height=300
        )
    with right:
        lost = figures.lost_by_cause(traffic)
        chart = charts.bars(
            list(lost["cause"]),
            list(lost["lost_tokens"]),
            [f"miss:{cause}" for cause in lost["cause"]],
            "tokens",
        )
        money = [
            "" if (text := widgets.amount(usd, "usd")) == UNKNOWN else f" · {text}"
            for usd in lost["lost_usd"]
        ]
        chart.update_traces(text=money, texttemplate="%{x:,.0f}%{text}")
        charts.draw(
            "Lost tokens and money by cause",
            chart,
            height=300,
            help="Tokens that the previous call also had, less the cache read.",
        )
    st.markdown(
        "**Items that break the prefix**" + widgets.recent_note(traffic),
        help="A variable item that changes is ordinary. A stable or history item that does is worth mending.",
    )
    if (row := widgets.table(figures.prefix_breakers(traffic), key="breakers", drop_empty=True)) is not None:
        links.go("requests", subset=f"blamed:{row['candidate_id']}", of=row["service"])
    st.markdown(
        "**Stable prefixes**" + widgets.recent_note(traffic),
        help="An equal digest is intent, never proof of a hit.",
    )
    if (row := widgets.table(figures.prefixes(traffic), key="prefixes")) is not None:
        links.go("requests", subset=f"prefix:{row['prefix']}", of=row["service"])

"""Where the dollars go: over time, and by kind, tool and item."""

from typing import Any

import pandas as pd
import plotly.graph_objects as go

from lanescope_collector import wording
from lanescope_collector.analysis.spending import costs
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends import figures
from lanescope_dashboard import charts, data, state, tables, text, widgets
from lanescope_dashboard.palette import KIND_COLOURS

MAX_SERIES = len(charts.SERIES_COLOURS)


def show(traffic: Traffic) -> None:
    widgets.heading("Cost", traffic)
    if traffic.calls.empty:
        return
    summary(traffic)
    over_time(traffic)
    treemap(traffic, height=460)
    by = state.choice(
        "Split by", "by", costs.SPLITS, "tool", style="segmented_control", format_func=str.capitalize
    )
    rows = costs.split(traffic, by)
    rows[by] = rows[by].map(wording.KINDS) if by == "kind" else rows[by].fillna(f"(no {by})")
    whole = "priced_calls" not in rows or bool((rows["priced_calls"] == rows["calls"]).all())
    tables.table(rows, hide=["priced_calls"] * whole)


def summary(traffic: Traffic) -> None:
    """The bill in a sentence, and what it leaves out."""
    calls = traffic.calls
    parts = traffic.parts
    measure = _measure(parts)
    when = widgets.when(traffic)
    total = (
        wording.usd(calls["cost_usd"].sum())
        if measure == "cost_usd"
        else f"{calls['input_tokens'].sum():,.0f} input tokens"
    )
    sentence = f"{wording.count(calls['calls'].sum(), 'call')} {'cost' if measure == 'cost_usd' else 'sent'} {total} {when}."
    seen = parts[~parts["kind"].isin(["unseen", "output", "other"])]
    if whole := seen[measure].sum() and parts[measure].sum():
        kinds = seen.groupby("kind")[measure].sum()
        sentence += f" {wording.KINDS[str(kinds.idxmax())]} took {kinds.max() / whole:.0%}"
        tools = seen[seen["kind"] == kinds.idxmax()].groupby("tool")[measure].sum()
        sentence += (
            f", and those of {tools.idxmax()} alone {tools.max() / whole:.0%}." if len(tools) > 1 else "."
        )
    elif len(parts) and "other" not in set(parts["kind"]):
        sentence += " Their spans carry no messages, so what filled them is not known."
    text.lead(sentence)
    widgets.caveats(traffic)


def over_time(traffic: Traffic, height: int = 260) -> None:
    by = "service" if traffic.calls["service"].nunique() > 1 else "model"
    rows = figures.breakdown(traffic, "cost", ["time", by]).fillna({by: ""})
    names = list(rows.groupby(by)["value"].sum().sort_values(ascending=False).index)
    series = {name or "no model": [name] for name in names}
    if len(names) > MAX_SERIES:
        series = dict(list(series.items())[: MAX_SERIES - 1]) | {
            f"{len(names) - MAX_SERIES + 1} others": names[MAX_SERIES - 1 :]
        }
    counts = traffic.calls.fillna({by: ""})
    figure = go.Figure()
    width = traffic.width_ns / 1e6
    for (name, members), colour in zip(series.items(), charts.SERIES_COLOURS, strict=False):
        own = rows[rows[by].isin(members)].groupby("time")["value"].sum()
        calls = counts[counts[by].isin(members)].groupby("time")["calls"].sum()
        within = {"of" if by == "service" else "on": members}
        figure.add_bar(
            x=own.index, y=own, name=charts.label(name), marker_color=colour, width=0.9 * width, offset=0,
            customdata=[charts.behind(["calls"], calls[time], **charts.during(traffic, time), **within) for time in own.index],
            hovertemplate=f"%{{x}}: $%{{y:,.6~f}}<br>{charts.ROWS}",
        )  # fmt: skip
    figure.update_layout(barmode="stack", showlegend=True, legend_traceorder="normal").update_yaxes(
        tickprefix="$"
    )
    charts.draw(f"Dollars for each {widgets.span_of(traffic.width)}, by {by}", figure, height=height)


def treemap(traffic: Traffic, height: int) -> None:
    measure = _measure(traffic.parts)
    parts = traffic.parts.groupby(["kind", "tool"], dropna=False)[[measure]].sum().reset_index()
    parts = parts[parts[measure] > 0]
    items = data.kept(("items", traffic.scope), lambda: costs.most_expensive_items(traffic))
    items = items.rename(columns={"tokens": "size", "sent_tokens": "tokens"})
    boxes: list[dict[str, Any]] = []

    def box(parent: str, label: str, value: float, kind: str, note: str = "") -> str:
        amount = wording.usd(value) if measure == "cost_usd" else f"{value:,.0f} tokens"
        row = {"ids": str(len(boxes)), "parents": parent, "labels": charts.label(label), "values": value}
        boxes.append(row | {"text": amount, "hovertext": charts.label(note), "colour": KIND_COLOURS[kind]})
        return str(len(boxes) - 1)

    for kind, of_kind in parts.groupby("kind"):
        kind = str(kind)
        top = box(
            "",
            wording.KINDS[kind],
            of_kind[measure].sum() * (1 + 1e-9),
            kind,
            "Mostly the system prompt and tool schemas" * (kind == "unseen"),
        )
        for part in of_kind.to_dict("records"):
            named = pd.notna(part["tool"])
            parent = box(top, part["tool"], part[measure], kind) if named else top
            own = items[
                (items["kind"] == kind) & (items["tool"] == part["tool"] if named else items["tool"].isna())
            ]
            for item in own[own[measure].cumsum() <= part[measure]].to_dict("records"):
                name = item["tool_call_id"] if pd.notna(item["tool_call_id"]) else f"{item['size']:,} tokens"
                note = f"{item['size']:,} tokens on {wording.count(item['calls'], 'call')} of {item['conversation']}"
                box(parent, name, item[measure] * (1 - 1e-9), kind, note)
    figure = go.Figure()
    if boxes:
        columns = {key: [each[key] for each in boxes] for key in boxes[0]}
        figure.add_treemap(
            marker={"colors": columns.pop("colour"), "pad": {"t": 24, "l": 3, "r": 3, "b": 3}},
            **columns, branchvalues="total", textinfo="label+text", textfont={"color": "white"},
            hovertemplate="%{label}: %{text}, %{percentRoot:.1%} of all<br>%{hovertext}<extra></extra>",
            root_color="rgba(0,0,0,0)", tiling={"pad": 2},
        )  # fmt: skip
        figure.update_layout(uniformtext={"minsize": 11, "mode": "hide"})
    title = f"{'Dollars' if measure == 'cost_usd' else 'Tokens'} by kind, tool and item"
    hint = f"Click a box to look inside. Only the {costs.DEAREST_ITEMS} dearest items have boxes of their own. {wording.UNSEEN}"
    charts.draw(title, figure, height=height, help=hint, clickable=False)


def _measure(parts: pd.DataFrame) -> str:
    return "cost_usd" if parts["cost_usd"].sum() else "tokens"

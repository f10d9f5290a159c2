"""The Cost page shows where the dollars go: over time, and by kind, tool and item."""

from typing import Any

import pandas as pd
import plotly.graph_objects as go
import streamlit as st
from msgspec import Struct

from lanescope_collector import naming, wording
from lanescope_collector.analysis.spending import costs
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends import figures
from lanescope_dashboard import charts, data, inputs, tables, text, widgets
from lanescope_dashboard.clocks import clock
from lanescope_dashboard.palette import KIND_COLOURS

MAX_SERIES = len(charts.SERIES_COLOURS)
MAX_LABEL_LENGTH = 40
# These kinds do not say what filled the prompt, so a summary never names one as the largest.
UNINFORMATIVE_KINDS = ["unseen", "output", "other"]
# Plotly draws no treemap if a box's children add up to more than it, even by a rounding error.
_ROUNDING_MARGIN = 1e-9


class _Box(Struct, frozen=True, kw_only=True):
    """One box of the treemap. Its id is its index in the list of boxes."""

    parent_id: str  # This is empty at the top level.
    label: str
    value: float
    kind: str
    note: str = ""


def show(traffic: Traffic) -> None:
    if traffic.calls.empty:
        widgets.explain_no_calls(traffic)
        return
    summary(traffic)
    over_time(traffic)
    treemap(traffic, height=460)
    if widgets.has_allocations(traffic):
        _lanes(traffic)
    by = inputs.choice(
        "Split by",
        name="by",
        options=[*costs.SPLITS[:2], "file", *costs.SPLITS[2:]],
        default="tool",
        style="segmented_control",
        format_func=str.capitalize,
        wrap=True,
    )
    if by == "file":
        files = data.cached(("files", traffic.scope), lambda: costs.most_expensive_files(traffic))
        tables.table(naming.named_files(files, data.names()), empty="No file tool was called in this range.")
        return
    rows = data.cached(("split", by, traffic.scope), lambda: costs.split(traffic, by)).copy()
    if by == "conversation":
        rows.insert(0, "title", naming.with_titles(rows, data.names())["title"])
    if by == "kind":
        rows[by] = rows[by].map(wording.KINDS)
    else:
        rows[by] = rows[by].fillna(f"(no {by})")
    all_priced = "priced_calls" not in rows or (rows["priced_calls"] == rows["calls"]).all()
    tables.table(rows, hide=["priced_calls"] if all_priced else [])


def _lanes(traffic: Traffic) -> None:
    st.markdown("**Input by lane**", help="The tokens that the allocator selected, by its own count.")
    tokens = traffic.lanes.groupby("lane")["selected_tokens"].sum().sort_values(ascending=False)
    tables.table(pd.DataFrame({"selected_tokens": tokens, "share": tokens / tokens.sum()}).reset_index())


def summary(traffic: Traffic) -> None:
    """Draw the bill as a sentence, with notes on what it leaves out."""
    calls = traffic.calls
    parts = traffic.parts
    measure = _measure(parts)
    if measure == "cost_usd":
        total = f"cost {wording.usd(calls['cost_usd'].sum())}"
    else:
        total = f"sent {wording.count(calls['input_tokens'].sum(), 'input token')}"
    sentence = f"{wording.count(calls['calls'].sum(), 'call')} {total} {widgets.date_range(traffic)}."
    known = parts[~parts["kind"].isin(UNINFORMATIVE_KINDS)]
    overall = parts[measure].sum()
    if overall and known[measure].sum():
        sentence += " " + _largest_kind_sentence(known, measure, overall)
    elif len(parts) and "other" not in set(parts["kind"]):
        sentence += " Their spans carry no messages, so the content of their prompts is not known."
    text.lead(sentence)
    widgets.caveats(traffic)


def _largest_kind_sentence(parts: pd.DataFrame, measure: str, overall: float) -> str:
    by_kind = parts.groupby("kind")[measure].sum()
    kind = str(by_kind.idxmax())
    sentence = f"{wording.KINDS[kind]} made up {wording.share(by_kind.max() / overall)} of the total"
    by_tool = parts[parts["kind"] == kind].groupby("tool")[measure].sum()
    if len(by_tool) > 1:
        sentence += f", and those of the tool {by_tool.idxmax()} alone made up {wording.share(by_tool.max() / overall)}"
    return sentence + "."


def over_time(traffic: Traffic, height: int = 260) -> None:
    """Draw the cost over time, stacked by service or, if there is only one, by model."""
    by = "service" if traffic.calls["service"].nunique() > 1 else "model"
    link_parameter = "of" if by == "service" else "on"
    cost_rows = figures.breakdown(traffic, "cost", ["time", by]).fillna({by: ""})
    call_rows = traffic.calls.fillna({by: ""})
    totals = cost_rows.groupby(by)["value"].sum().sort_values(ascending=False)
    series = _group_into_series(list(totals.index))
    bucket_ms = traffic.width_ns / charts.NS_PER_MS
    figure = go.Figure()
    for (label, names), colour in zip(series.items(), charts.SERIES_COLOURS, strict=False):
        dollars = cost_rows[cost_rows[by].isin(names)].groupby("time")["value"].sum()
        calls = call_rows[call_rows[by].isin(names)].groupby("time")["calls"].sum()
        clicks = charts.clicks_to_buckets(
            traffic,
            subsets=["calls"],
            starts=dollars.index,
            counts=calls.loc[dollars.index],
            **{link_parameter: names},
        )
        figure.add_bar(
            x=clock(dollars.index.to_series()),
            y=dollars,
            name=charts.escape_label(label),
            marker_color=colour,
            width=0.9 * bucket_ms,
            offset=0,
            customdata=clicks,
            hovertemplate=f"%{{x}}: $%{{y:,.6~f}}<br>{charts.HOVER_REQUESTS}",
        )
    figure.update_layout(barmode="stack", showlegend=True, legend_traceorder="normal")
    figure.update_yaxes(tickprefix="$")
    charts.draw(f"Cost per {widgets.describe_duration(traffic.width)}, by {by}", figure, height=height)


def _group_into_series(names: list[str]) -> dict[str, list[str]]:
    """Return each series' label and the names in it. If the colours run out, the last series holds the rest."""
    separate = names if len(names) <= MAX_SERIES else names[: MAX_SERIES - 1]
    series = {name or "no model": [name] for name in separate}
    if others := names[len(separate) :]:
        series[f"{len(others)} others"] = others
    return series


def treemap(traffic: Traffic, height: int) -> None:
    """Draw the cost as nested boxes: kinds, then tools, then the most expensive items."""
    measure = _measure(traffic.parts)
    boxes = _boxes(traffic, measure)
    if measure == "cost_usd":
        title = "Cost by kind, tool and item"
        amounts = [wording.usd(box.value) for box in boxes]
    else:
        title = "Tokens by kind, tool and item"
        amounts = [wording.count(box.value, "token") for box in boxes]
    figure = go.Figure()
    if boxes:
        figure.add_treemap(
            ids=[str(index) for index in range(len(boxes))],
            parents=[box.parent_id for box in boxes],
            labels=[charts.escape_label(box.label) for box in boxes],
            values=[box.value for box in boxes],
            text=amounts,
            hovertext=[charts.escape_label(box.note) for box in boxes],
            marker={
                "colors": [KIND_COLOURS[box.kind] for box in boxes],
                "pad": {"t": 24, "l": 3, "r": 3, "b": 3},
            },
            branchvalues="total",
            textinfo="label+text",
            textfont={"color": "white"},
            hovertemplate="%{label}: %{text}, %{percentRoot:.1%} of the total<br>%{hovertext}<extra></extra>",
            root_color="rgba(0,0,0,0)",
            tiling={"pad": 2},
        )
        figure.update_layout(uniformtext={"minsize": 11, "mode": "hide"})
    hint = (
        f"Click a box to look inside. Only the {costs.MAX_LISTED_ITEMS} most expensive items have their own boxes. "
        f"{wording.UNSEEN}"
    )
    charts.draw(title, figure, height=height, help=hint, clickable=False)


def _boxes(traffic: Traffic, measure: str) -> list[_Box]:
    parts = traffic.parts.groupby(["kind", "tool"], dropna=False)[[measure]].sum().reset_index()
    parts = parts[parts[measure] > 0]
    items = data.cached(("items", traffic.scope), lambda: costs.most_expensive_items(traffic))
    # In `parts`, the column `tokens` sums over all calls. The items' columns are renamed to match.
    items = items.rename(columns={"tokens": "size", "sent_tokens": "tokens"})
    items["name"] = pd.Series(naming.tool_call_names(items, data.names()), dtype=object)
    boxes: list[_Box] = []

    def add(box: _Box) -> str:
        """Add a box, and return its id."""
        boxes.append(box)
        return str(len(boxes) - 1)

    for group_key, kind_parts in parts.groupby("kind"):
        kind = str(group_key)
        total = kind_parts[measure].sum() * (1 + _ROUNDING_MARGIN)
        note = "Mostly the system prompt and tool schemas" if kind == "unseen" else ""
        kind_id = add(_Box(parent_id="", label=wording.KINDS[kind], value=total, kind=kind, note=note))
        kind_items = items[items["kind"] == kind]
        for part in kind_parts.to_dict("records"):
            if pd.notna(part["tool"]):
                parent_id = add(_Box(parent_id=kind_id, label=part["tool"], value=part[measure], kind=kind))
                part_items = kind_items[kind_items["tool"] == part["tool"]]
            else:
                parent_id = kind_id
                part_items = kind_items[kind_items["tool"].isna()]
            fits_in_parent = part_items[measure].cumsum() <= part[measure]
            for item in part_items[fits_in_parent].to_dict("records"):
                add(_item_box(item, measure, parent_id))
    return boxes


def _item_box(item: dict[Any, Any], measure: str, parent_id: str) -> _Box:
    size = f"{item['size']:,} tokens"
    name = item["name"] or size
    return _Box(
        parent_id=parent_id,
        # The end of a path says most about it.
        label=name if len(name) <= MAX_LABEL_LENGTH else f"…{name[-MAX_LABEL_LENGTH:]}",
        value=item[measure] * (1 - _ROUNDING_MARGIN),
        kind=item["kind"],
        note=f"{name}: {size} on {wording.count(item['calls'], 'call')} of {item['conversation']}",
    )


def _measure(parts: pd.DataFrame) -> str:
    """Return the column to compare by: dollars, or tokens if nothing has a price."""
    return "cost_usd" if parts["cost_usd"].sum() else "tokens"

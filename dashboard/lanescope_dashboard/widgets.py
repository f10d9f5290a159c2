"""Figures, tables and text, drawn the same way on every page. Stored text never passes through Markdown."""

from collections.abc import Sequence
from datetime import timedelta
from html import escape
from typing import Any

import pandas as pd
import streamlit as st

from lanescope.errors import LanescopeError
from lanescope_collector.analysis import costs, figures
from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.traffic import DETAIL_REQUESTS, Traffic, from_ns
from lanescope_collector.wording import UNKNOWN, count, usd
from lanescope_dashboard import data, links

_STYLE = """<style>
[data-testid="stMainBlockContainer"] { padding: 3rem 2.5rem 3rem; max-width: 1700px; }
[data-testid="stSidebarHeader"] { height: 2rem; margin-bottom: 0; }
[data-testid="stSidebarNavLink"] span { line-height: 1.7; }
[data-testid="stMetricValue"] { font-size: 1.7rem; }
textarea { font-family: "Source Code Pro", monospace !important; font-size: 0.8rem !important; }
.ls-text { margin: 0; white-space: pre-wrap; overflow-wrap: anywhere; }
.ls-lead { font-size: 1.1rem; }
.ls-quiet { opacity: 0.7; font-size: 0.875rem; }
.ls-tag { border-radius: 0.4rem; padding: 0.05rem 0.45rem; margin-right: 0.4rem; font-size: 0.8rem; font-weight: 600;
  background: rgba(128, 128, 128, 0.22); white-space: nowrap; }
.ls-critical { background: #B42318; color: white; }
.ls-warning { background: #F5C451; color: black; }
</style>"""
_UNITS = ((86_400, "day"), (3600, "hour"), (60, "minute"), (1, "second"))
_PERCENT = ("hit_rate", "coverage", "use", "share")
_LABELS = {
    "policy_release": "Release",
    "lost_usd": "Lost (USD)",
    "cost_usd": "Cost (USD)",
    "input_cost_usd": "Input cost (USD)",
    "number": "Call",
    "candidate_id": "Candidate",
    "time": "Time (UTC)",
    "turn": "Order",
}


def style() -> None:
    st.html(_STYLE)


def text(content: str, kind: str = "") -> None:
    st.html(f'<p class="ls-text {kind and "ls-" + kind}">{escape(content)}</p>')


def lead(sentence: str) -> None:
    """What the page found."""
    text(sentence, "lead")


def caveats(traffic: Traffic) -> None:
    if notes := costs.caveats(traffic):
        text(" ".join(notes), "quiet")


def span_of(width: timedelta) -> str:
    """Such as `day` or `3 hours`."""
    seconds = width.total_seconds()
    size, unit = next((each for each in _UNITS if seconds >= each[0]), _UNITS[-1])
    return unit if seconds == size else f"{seconds / size:g} {unit}s"


def problem(error: LanescopeError) -> None:
    st.error(error.code.replace("_", " ").capitalize())
    text(str(error))


def heading(title: str, traffic: Traffic) -> None:
    """The title, and what the reader must know about the data under it."""
    st.header(title, anchor=False)
    held = traffic.inventory
    if held.empty:
        st.info("There is no model traffic in this range and these filters.")
        return
    first, last = map(from_ns, traffic.extent)
    notes = [f"{first:%d %b %Y %H:%M} to {last:%d %b %Y %H:%M} UTC."]
    if simulated := sorted(set(held.loc[held["simulated"], "service"])):
        notes.append(f"Simulated data: {', '.join(simulated[:6])}.")
        if recorded := sorted(set(held["service"]) - set(simulated)):
            notes.append(f"Recorded: {', '.join(recorded[:6])}.")
    if held["sampled"].any():
        notes.append("Counts are of sampled traffic.")
    text(" ".join(notes), "quiet")


def needs_allocator(traffic: Traffic, adds: str) -> bool:
    """Says what the allocator would add, if the traffic has none of its spans."""
    if lacking := not (traffic.inventory["kind"] == "allocation").any():
        st.info(f"This traffic has no spans from lanescope's allocator. With it, you would also see {adds}.")
    return lacking


def amount(value: float | None, unit: str) -> str:
    if value is None or pd.isna(value):
        return UNKNOWN
    if unit == "usd":
        return usd(value)
    return {"share": f"{value:.1%}", "error": f"{value:+,.0f} tokens", "tokens": f"{value:,.0f} tokens"}[unit]


def readings(traffic: Traffic, names: Sequence[str]) -> None:
    earlier = figures.previous_period(traffic)
    previous = earlier and data.traffic(earlier.scope)
    for column, name in zip(st.columns(len(names)), names, strict=True):
        reading = figures.reading(traffic, name, previous)
        figure, change = reading.figure, reading.change
        delta = None
        if change is not None and figure.unit != "usd":
            delta = f"{100 * change:+.1f} pts" if figure.unit == "share" else f"{change:+,.0f}"
        with column.container(border=True, height="stretch", gap=None):
            st.metric(
                figure.label,
                amount(reading.value, figure.unit).replace("$", r"\$"),
                delta,
                delta_color=("off", "normal", "inverse")[figure.better],
                delta_description=delta and ("vs previous period" if previous else "2nd half vs 1st"),
                help=figure.definition,
            )
            if reading.value is None:
                st.caption("Not known")
            elif name == "token_error" and figures.only_estimates(traffic):
                st.caption("Of estimates, which are meant to be high")
            elif reading.coverage is not None and reading.coverage < 1:
                st.caption(
                    f"Rests on {min(reading.coverage, 0.999):.1%} of {'lost tokens' if name == 'lost_usd' else 'calls'}"
                )


def recent_note(traffic: Traffic) -> str:
    return f" (the latest {DETAIL_REQUESTS:,} requests or so)" if traffic.recent != traffic.scope else ""


def sample_note(traffic: Traffic) -> str:
    sampled, calls = len(traffic.sample), traffic.calls["calls"].sum()
    return f" (a sample of {sampled:,} of {calls:,} calls)" if sampled < calls else ""


def table(
    rows: pd.DataFrame | list[dict[str, Any]],
    *,
    key: str | None = None,
    hide: Sequence[str] = (),
    empty: str = "None.",
    drop_empty: bool = False,
    height: int | None = None,
) -> Any:
    """With a `key`, returns the row that was clicked. `drop_empty` hides the columns that hold nothing."""
    frame = pd.DataFrame(rows)
    if frame.empty:
        st.caption(empty)
        return None
    shown = [
        str(name) for name in frame if name not in hide and not (drop_empty and frame[name].isna().all())
    ]
    options: dict[str, Any] = {
        "column_config": {name: _column(name, frame[name]) for name in shown},
        "column_order": shown,
        "hide_index": True,
        "placeholder": UNKNOWN,
        "height": min(height, 38 + 35 * len(frame)) if height else "auto",
    }
    if key is None:
        st.dataframe(frame, **options)
        return None
    cells = st.dataframe(frame, key=key, on_select="rerun", selection_mode="single-cell", **options)[
        "selection"
    ]["cells"]
    return frame.iloc[cells[0][0]] if cells else None


def _column(name: str, values: "pd.Series[Any]") -> Any:
    label = _LABELS.get(name, name.replace("_", " ").capitalize())
    if pd.api.types.is_datetime64_any_dtype(values):
        return st.column_config.DatetimeColumn(label, format="YYYY-MM-DD HH:mm:ss", timezone="UTC")
    if pd.api.types.is_numeric_dtype(values) and not pd.api.types.is_bool_dtype(values):
        return st.column_config.NumberColumn(
            label, format="percent" if name in _PERCENT else "%.4f" if "usd" in name else "localized"
        )
    # The grid would size a mostly empty column to its empty cells.
    return st.column_config.Column(label, width="medium" if name == "error" else None)


def request_table(rows: pd.DataFrame, height: int | None = None) -> None:
    rows = rows.rename(columns=lambda name: name.removesuffix("_tokens").removesuffix("_candidates"))
    unused = [name for name in ("error", "simulated") if not rows[name].any()]
    clicked = table(rows, key="requests", hide=["id", *unused], height=height, empty="No requests match.")
    if clicked is not None:
        links.go("request", id=clicked["id"], at=clicked["time"])


def finding_summary(finding: Finding) -> None:
    tags = [
        (finding.severity, finding.severity),
        *[("ended", "")] * (not finding.ongoing),
        *[("simulated", "")] * finding.simulated,
    ]
    badges = "".join(f'<span class="ls-tag ls-{kind}">{label}</span>' for label, kind in tags)
    facts = [
        finding.service,
        finding.release and f"from {finding.release}",
        finding.since and f"since {finding.since:%d %b %H:%M}",
    ]
    facts += [
        count(finding.requests, "request"),
        amount(finding.cost_usd, "usd") if finding.cost_usd else None,
    ]
    st.html(
        f'<p class="ls-text">{badges}<b>{finding.kind.replace("_", " ").capitalize()}: {escape(finding.subject)}</b> '
        f"&nbsp;{escape(finding.message)}</p>"
        f'<p class="ls-text ls-quiet">{escape(" · ".join(str(fact) for fact in facts if fact))}</p>'
    )

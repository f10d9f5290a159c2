"""Headings, readings and findings, drawn the same way on every page."""

from collections.abc import Sequence
from datetime import timedelta
from html import escape

import streamlit as st

from lanescope_collector import wording
from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.spending import costs
from lanescope_collector.analysis.traffic import DETAIL_REQUESTS, Traffic, from_ns
from lanescope_collector.analysis.trends import figures
from lanescope_collector.wording import count, usd
from lanescope_dashboard import data
from lanescope_dashboard.text import text

_UNITS = ((86_400, "day"), (3600, "hour"), (60, "minute"), (1, "second"))


def when(traffic: Traffic) -> str:
    return wording.dates(*map(from_ns, traffic.extent))


def caveats(traffic: Traffic) -> None:
    if notes := costs.caveats(traffic):
        text(" ".join(notes), "quiet")


def span_of(width: timedelta) -> str:
    """Such as `day` or `3 hours`."""
    seconds = width.total_seconds()
    size, unit = next((each for each in _UNITS if seconds >= each[0]), _UNITS[-1])
    return unit if seconds == size else f"{seconds / size:g} {unit}s"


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
    if traffic.scope.shadow:
        notes.append("In shadow: nothing here was cleared or dropped in fact.")
    if held["sampled"].any():
        notes.append("Counts are of sampled traffic.")
    text(" ".join(notes), "quiet")


def needs_allocator(traffic: Traffic, adds: str) -> bool:
    """Says what the allocator would add, if the traffic has none of its spans."""
    if lacking := not (traffic.inventory["kind"] == "allocation").any():
        if traffic.hides_shadow:
            st.info(f"No policy was in force on this traffic. Turn on Shadow, in the sidebar, to see {adds}.")
        else:
            st.info(
                f"This traffic has no spans from lanescope's allocator. With it, you would also see {adds}."
            )
    return lacking


def amount(value: float | None, unit: str) -> str:
    if unit in ("usd", "share"):
        return usd(value) if unit == "usd" else wording.share(value)
    return wording.number(value, "+" * (unit == "error")) + " tokens" * (value is not None)


def readings(traffic: Traffic, names: Sequence[str]) -> None:
    earlier = figures.previous_period(traffic)
    previous = earlier and data.traffic(earlier.scope)
    for column, name in zip(st.columns(len(names)), names, strict=True):
        reading = figures.reading(traffic, name, previous)
        figure = reading.figure
        change = reading.change
        delta = None
        if change is not None and figure.unit != "usd":
            delta = f"{100 * change:+.1f} pts" if figure.unit == "share" else wording.number(change, "+")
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
                st.caption("Of estimates")
            elif reading.coverage is not None and reading.coverage < 1:
                st.caption(
                    f"Rests on {min(reading.coverage, 0.999):.1%} of {'lost tokens' if name == 'lost_usd' else 'calls'}"
                )


def recent_note(traffic: Traffic) -> str:
    return f" (the latest {DETAIL_REQUESTS:,} requests or so)" if traffic.recent != traffic.scope else ""


def sample_note(traffic: Traffic) -> str:
    sampled = len(traffic.sample)
    calls = traffic.calls["calls"].sum()
    return f" (a sample of {sampled:,} of {calls:,} calls)" if sampled < calls else ""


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

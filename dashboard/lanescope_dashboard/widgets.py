"""Headings, metrics and findings, drawn the same way on every page."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from html import escape
from typing import Literal

import streamlit as st

from lanescope_collector import wording
from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.spending import costs
from lanescope_collector.analysis.traffic import DETAIL_REQUESTS, Traffic
from lanescope_collector.analysis.trends import figures
from lanescope_collector.wording import count
from lanescope_dashboard import data, links
from lanescope_dashboard.text import lead, quiet

EMPTY = "There is no model traffic for this time range and these filters."
MAX_NAMED_SERVICES = 6
_UNIT_SECONDS = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}
# Streamlit's colouring of a change, for each value of `Figure.better`.
_DELTA_COLOURS: dict[int, Literal["normal", "inverse", "off"]] = {1: "normal", -1: "inverse", 0: "off"}


def date_range(traffic: Traffic) -> str:
    """Return the traffic's dates as a phrase for a sentence, such as "on 3 May 2026"."""
    return wording.dates(*traffic.dates) if traffic.dates else "in this range"


def caveats(traffic: Traffic) -> None:
    """Draw the notes on what the costs leave out or estimate."""
    if notes := costs.caveats(traffic):
        quiet(" ".join(notes))


def describe_duration(duration: timedelta) -> str:
    """Return a duration of a second or more as the words that follow "per", such as "day" or "3 hours"."""
    seconds = duration.total_seconds()
    unit = next(name for name, length in _UNIT_SECONDS.items() if seconds >= length)
    units = seconds / _UNIT_SECONDS[unit]
    return unit if units == 1 else f"{units:g} {unit}s"


def heading(title: str, traffic: Traffic) -> None:
    """Draw a page's title, and what the reader must know about the data on the page."""
    st.header(title, anchor=False)
    if traffic.dates is None:
        return
    inventory = traffic.inventory
    notes = [f"{wording.period(*traffic.dates)}."]
    simulated = sorted(set(inventory.loc[inventory["simulated"], "service"]))
    if simulated:
        notes.append(f"Simulated data: {', '.join(simulated[:MAX_NAMED_SERVICES])}.")
        recorded = sorted(set(inventory["service"]) - set(simulated))
        if recorded:
            notes.append(f"Recorded data: {', '.join(recorded[:MAX_NAMED_SERVICES])}.")
    if traffic.scope.shadow:
        notes.append("Shadow mode: nothing shown here was actually cleared or dropped.")
    if inventory["sampled"].any():
        notes.append("Counts cover only the sampled traffic.")
    quiet(" ".join(notes))


def has_allocations(traffic: Traffic) -> bool:
    return not traffic.requests.empty


def explain_no_calls(traffic: Traffic) -> None:
    """Say that there were requests, but that none led to a call."""
    requests = count(traffic.requests["requests"].sum(), "request")
    lead(f"{requests} and no model call {date_range(traffic)}.")


def explain_no_allocations(traffic: Traffic, *, missing: str) -> None:
    """Explain that the page cannot show what `missing` describes, because the traffic has no allocations."""
    if traffic.hides_shadow:
        st.info(f"No policy was enforced on this traffic. Turn on Shadow in the sidebar to see {missing}.")
    else:
        st.info(
            f"This traffic has no spans from lanescope's allocator. With it, you would also see {missing}."
        )


def metrics(traffic: Traffic, names: Sequence[str]) -> None:
    """Draw a row of tiles, each with the value of one named figure and its change."""
    previous = figures.previous_period(traffic)
    if previous:
        # The cached traffic for that scope keeps the tables that it has already read.
        previous = data.traffic(previous.scope)
    comparison = "vs previous period" if previous else "2nd half vs 1st"
    for column, name in zip(st.columns(len(names)), names, strict=True):
        reading = figures.reading(traffic, name, previous)
        figure = reading.figure
        delta = _format_change(reading)
        with column.container(border=True, height="stretch", gap=None):
            st.metric(
                label=figure.label,
                # Markdown would read a dollar sign as the start of a formula.
                value=wording.amount(reading.value, figure.unit).replace("$", r"\$"),
                delta=delta,
                delta_color=_DELTA_COLOURS[figure.better],
                delta_description=comparison if delta else None,
                help=figure.definition,
            )
            if caveat := _metric_caveat(traffic, name, reading):
                st.caption(caveat)


def _format_change(reading: figures.FigureValue) -> str | None:
    if reading.change is None or reading.figure.unit == "usd":
        return None
    if reading.figure.unit == "share":
        return f"{100 * reading.change:+.1f} pts"
    return wording.number(reading.change, "+")


def _metric_caveat(traffic: Traffic, name: str, reading: figures.FigureValue) -> str | None:
    if reading.value is None:
        return "Not known"
    if name == "token_error" and figures.only_estimates(traffic):
        return "Based on estimated counts"
    if reading.coverage is not None and reading.coverage < 1:
        basis = "lost tokens" if name == "lost_usd" else "calls"
        return f"Based on {wording.share(reading.coverage)} of {basis}"
    return None


def recent_note(traffic: Traffic) -> str:
    """Return a suffix for a title, if its table covers only the latest requests."""
    if traffic.recent == traffic.scope:
        return ""
    return f" (in about the latest {DETAIL_REQUESTS:,} requests)"


def sample_note(traffic: Traffic) -> str:
    """Return a suffix for a title, if its chart or table covers only a sample of the calls."""
    sampled = len(traffic.sample)
    calls = traffic.calls["calls"].sum()
    if sampled < calls:
        return f" (a sample of {sampled:,} of {calls:,} calls)"
    return ""


def finding_summary(finding: Finding) -> None:
    """Draw a finding's badges, title and message, above a line of facts."""
    badges = _badge(finding.severity, style=finding.severity)
    if not finding.ongoing:
        badges += _badge("ended")
    if finding.simulated:
        badges += _badge("simulated")

    facts = []
    if finding.service:
        facts.append(finding.service)
    if finding.release:
        facts.append(f"under {finding.release}")
    if finding.since:
        facts.append(f"since {wording.moment(finding.since)}")
    facts.append(count(finding.requests, "request"))
    if finding.dollars_in_words:
        facts.append(finding.dollars_in_words)
    if finding.began:
        facts.append(f"began earlier, on {wording.moment(finding.began)}")

    kind = finding.kind.replace("_", " ").capitalize()
    st.html(
        f'<p class="ls-text">{badges}<b>{kind}: {escape(finding.subject)}</b> '
        f"&nbsp;{escape(finding.message)}</p>"
        f'<p class="ls-text ls-quiet">{escape(" · ".join(facts))}</p>'
    )


def finding_card(finding: Finding) -> None:
    with st.container(border=True, horizontal=True, vertical_alignment="center"):
        with st.container(gap=None):
            finding_summary(finding)
        links.link(
            "finding",
            "Cause and fix",
            "arrow_forward",
            kind=finding.kind,
            subject=finding.subject,
            of=finding.service,
        )


@contextmanager
def worst_findings(traffic: Traffic, kinds: tuple[str, ...]) -> Iterator[None]:
    """Keep a place for the worst findings of these kinds, and fill it after the block, since they are slow."""
    slot = st.container(gap="small")
    yield
    with slot:
        findings = data.findings(traffic.scope, kinds)
        for finding in findings[:1]:
            finding_card(finding)
        more_findings(findings[1:])


def more_findings(findings: list[Finding]) -> None:
    if findings:
        kinds = dict.fromkeys(finding.kind.replace("_", " ") for finding in findings)
        with st.expander(f"{len(findings)} more: {', '.join(kinds)}"):
            for finding in findings:
                finding_card(finding)


def _badge(label: str, style: str = "") -> str:
    return f'<span class="ls-tag ls-{style}">{label}</span>'

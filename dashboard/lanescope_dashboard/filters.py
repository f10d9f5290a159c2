"""The time range and filters that all pages share. They live in the URL."""

from datetime import UTC, datetime, timedelta

import streamlit as st

from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.traffic import Traffic, from_ns
from lanescope_dashboard import data, links

RANGES = {"Last hour": 1, "Last 6 hours": 6, "Last day": 24, "Last week": 168, "Last 30 days": 720}
REFRESH_SECONDS = 10


def sidebar() -> Traffic:
    data.refresh()
    known = data.inventory()
    if known.empty:
        _watch()
        return data.traffic(Scope())
    first, last = from_ns(known["first_ns"].min()), from_ns(known["last_ns"].max())
    _take_grafana_range()
    with st.sidebar:
        hint = "Ranges end at the newest stored span. Times are UTC."
        chosen = st.selectbox(
            "Time range", ["All", *RANGES, "Custom"], key="range", bind="query-params", help=hint
        )
        since = last - timedelta(hours=RANGES[chosen]) if chosen in RANGES else None
        until = None
        if chosen == "Custom":
            since, until = (
                _moment("From", "since", first),
                _moment("To", "until", last + timedelta(minutes=1)),
            )
        picked = [
            tuple(
                st.multiselect(
                    label,
                    sorted(known[column].dropna().unique()),
                    key=label.lower(),
                    bind="query-params",
                    placeholder="All",
                )
            )
            for label, column in (("Service", "service"), ("Release", "policy_release"), ("Model", "model"))
        ]
        if st.toggle("Live refresh", key="live", bind="query-params"):
            _watch()
    return data.traffic(
        Scope(since=since, until=until, services=picked[0], releases=picked[1], models=picked[2])
    )


def _take_grafana_range() -> None:
    """Grafana's links carry their range as `from` and `to`, in milliseconds."""
    if (since := links.moment("from")) and (until := links.moment("to")):
        del st.query_params["from"], st.query_params["to"]
        ends = {"since": _minute(since), "until": _minute(until + timedelta(minutes=1))}
        # Neither follows the other here: the widgets read the URL only as it first arrived.
        st.session_state.update(range="Custom", **ends)
        st.query_params.update(range="Custom", **{key: f"{end:%Y-%m-%dT%H:%M}" for key, end in ends.items()})


def _moment(label: str, key: str, default: datetime) -> datetime:
    return st.datetime_input(
        label, _minute(default), min_value=datetime(1970, 1, 1), key=key, bind="query-params"
    ).replace(tzinfo=UTC)


def _minute(moment: datetime) -> datetime:
    return moment.replace(second=0, microsecond=0, tzinfo=None)


@st.fragment(run_every=REFRESH_SECONDS)
def _watch() -> None:
    if data.has_changed():
        st.rerun()

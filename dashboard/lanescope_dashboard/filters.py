"""The time range and filters that all pages share."""

from datetime import UTC, datetime, timedelta

import streamlit as st

from lanescope.errors import LanescopeError
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.traffic import Traffic, from_ns
from lanescope_collector.wording import count
from lanescope_dashboard import data, state
from lanescope_dashboard.text import quiet

RANGES = {"Last hour": 1, "Last 6 hours": 6, "Last day": 24, "Last week": 168, "Last 30 days": 720}
REFRESH_SECONDS = 10
MINUTE = timedelta(minutes=1)
_COLUMNS = {"service": "service", "release": "policy_release", "model": "model"}


def sidebar() -> Scope:
    if data.is_empty():
        _watch()
        return Scope()
    with st.sidebar:
        since, until = _range()
        for name, column in _COLUMNS.items():
            chosen = state.every(name)
            st.multiselect(
                name.capitalize(),
                sorted({*data.inventory()[column].dropna(), *chosen}),
                placeholder="All",
                **state.bound(name, chosen, lambda new, name=name: state.put(**{name: new, "page": None})),  # type: ignore[misc]
            )
        shadow = state.get("shadow") == "true"
        if shadow or data.inventory()["shadow"].any():
            st.toggle(
                "Shadow",
                help="Shows what policies in shadow would have done, and not what happened.",
                **state.bound(
                    "shadow", shadow, lambda new: state.put(shadow="true" if new else None, page=None)
                ),
            )
        live = state.get("live") == "true"
        st.toggle(
            "Live refresh", **state.bound("live", live, lambda new: state.put(live="true" if new else None))
        )
        if live:
            _watch()
    services, releases, models = (tuple(state.every(name)) for name in _COLUMNS)
    return Scope(since=since, until=until, services=services, releases=releases, models=models, shadow=shadow)


def checked(scope: Scope) -> Traffic:
    if scope.since and scope.until and scope.since >= scope.until:
        raise LanescopeError("invalid_range", "From is not before To. Change one of them in the sidebar.")
    traffic = data.traffic(scope)
    traffic.check_filters()
    return traffic


def drilled(traffic: Traffic) -> Traffic | None:
    """The part of the filtered traffic that a link names. None if they have nothing in common."""
    scope = traffic.scope
    start = state.instant("start")
    end = state.instant("end")
    since = max(filter(None, (scope.since, start)), default=None)
    until = min(filter(None, (scope.until, end)), default=None)
    narrowed = {}
    for key, name in (("services", "of"), ("models", "on")):
        linked = state.every(name)
        filtered = getattr(scope, key)
        narrowed[key] = (
            tuple(each for each in linked if each in filtered or not filtered) if linked else filtered
        )
        if linked and not narrowed[key]:
            return None
    return (
        None if since and until and since >= until else traffic.narrowed(since=since, until=until, **narrowed)
    )


def _range() -> tuple[datetime | None, datetime | None]:
    present, future = data.present()
    first = from_ns(present["first_ns"].min())
    last = from_ns(present["last_ns"].max())
    # Grafana's links carry their range as `from` and `to`.
    since = state.instant("since") or state.instant("from")
    until = state.instant("until") or state.instant("to")
    hint = "Ranges end at the newest stored span. Times are UTC."
    options = ["All", *RANGES, "Custom"]
    stale = ("since", "until", "from", "to", "page")
    chosen = state.choice(
        "Time range", "range", options, "Custom" if since or until else "All", clears=stale, help=hint
    )
    if chosen == "Custom":
        return _moment("From", "since", since or first), _moment(
            "To", "until", (until or last) + MINUTE * (not state.get("until"))
        )
    if future:
        quiet(f"Left out: {count(future, 'span')} dated in the future. A custom range can reach there.")
    return last - timedelta(hours=RANGES[chosen]) if chosen in RANGES else None, last + timedelta(
        milliseconds=1
    ) if future else None


def _moment(label: str, name: str, value: datetime) -> datetime:
    shown = min(value, state.LATEST).replace(second=0, microsecond=0, tzinfo=None)
    st.datetime_input(
        label,
        min_value=state.EARLIEST.replace(tzinfo=None),
        max_value=state.LATEST.replace(tzinfo=None),
        **state.bound(
            name,
            shown,
            lambda new: state.put(range="Custom", page=None, **{name: new and f"{new:%Y-%m-%dT%H:%M}"}),
        ),
    )
    return shown.replace(tzinfo=UTC)


@st.fragment(run_every=REFRESH_SECONDS)
def _watch() -> None:
    if data.has_changed():
        st.rerun()

"""The time range and filters that all pages share."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

import streamlit as st

from lanescope.errors import LanescopeError
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.traffic import Traffic, from_ns
from lanescope_collector.local_time import local, zone, zone_name
from lanescope_collector.wording import count
from lanescope_dashboard import data, inputs, state
from lanescope_dashboard.text import quiet

RANGE_HOURS = {"Last hour": 1, "Last 6 hours": 6, "Last day": 24, "Last week": 168, "Last 30 days": 720}
DAY = timedelta(days=1)
MINUTE = timedelta(minutes=1)
# Each filter's URL parameter, with the column of the inventory that holds its choices.
_FILTER_COLUMNS = {"service": "service", "release": "policy_release", "model": "model"}


def sidebar() -> Scope:
    """Draw the filters in the sidebar, and return the scope that they select."""
    if data.is_empty():
        return Scope()
    with st.sidebar:
        since, until = _time_range()
        for name, column in _FILTER_COLUMNS.items():
            _multiselect(name, list(data.inventory()[column].dropna()))
        for label in ("tenant", "task"):
            values = data.labels(label)
            if values or state.get_all(label):
                # Only the most frequent are listed, so any other can be typed.
                _multiselect(label, values, accept_new_options=True)
        shadow = state.get("shadow") == "true"
        if shadow or data.inventory()["shadow"].any():
            st.toggle(
                "Shadow",
                help="Show what policies in shadow mode would have done, instead of what happened.",
                **inputs.bind("shadow", shadow, lambda on: state.update(shadow=_flag(on), page=None)),
            )
        live = state.get("live") == "true"
        st.toggle("Live refresh", **inputs.bind("live", live, lambda on: state.update(live=_flag(on))))
    return Scope(
        since=since,
        until=until,
        services=tuple(state.get_all("service")),
        releases=tuple(state.get_all("release")),
        models=tuple(state.get_all("model")),
        tenants=tuple(state.get_all("tenant")),
        tasks=tuple(state.get_all("task")),
        shadow=shadow,
    )


def checked_traffic(scope: Scope) -> Traffic:
    """Return the traffic in a scope. Raise LanescopeError if its range or one of its filters is invalid."""
    if scope.since and scope.until and scope.since >= scope.until:
        raise LanescopeError("invalid_range", "From is not before To. Change one of them in the sidebar.")
    traffic = data.traffic(scope)
    traffic.check_filters()
    return traffic


def narrow_to_link(traffic: Traffic) -> Traffic | None:
    """Return the part of the traffic that the link to this page selects, or None if there is no such part.

    A link selects with the URL parameters `start`, `end`, `of` (services) and `on` (models).
    """
    scope = traffic.scope
    starts = [time for time in (scope.since, state.get_time("start")) if time]
    ends = [time for time in (scope.until, state.get_time("end")) if time]
    since = max(starts, default=None)
    until = min(ends, default=None)
    if since and until and since >= until:
        return None
    services = _intersect(state.get_all("of"), scope.services)
    models = _intersect(state.get_all("on"), scope.models)
    if services is None or models is None:
        return None
    return traffic.narrowed(since=since, until=until, services=services, models=models)


def _intersect(linked: Sequence[str], filtered: Sequence[str]) -> tuple[str, ...] | None:
    """Return the names that both lists allow, or None if there are none. An empty list allows every name."""
    if not linked:
        return tuple(filtered)
    if not filtered:
        return tuple(linked)
    common = tuple(name for name in linked if name in filtered)
    return common or None


def _flag(on: bool) -> str | None:
    """Return a toggle's value for the URL, where a toggle that is off has no parameter."""
    return "true" if on else None


def _multiselect(name: str, known: Sequence[str], *, accept_new_options: bool = False) -> None:
    def on_change(values: list[str]) -> None:
        state.update(**{name: values}, page=None)

    chosen = state.get_all(name)
    options = sorted({*known, *chosen})
    st.multiselect(
        name.capitalize(),
        options,
        placeholder="All",
        accept_new_options=accept_new_options,
        **inputs.bind(name, chosen, on_change, parameter="default"),
    )


def _time_range() -> tuple[datetime | None, datetime | None]:
    """Draw the choice of a time range, and return its start and end. None means that there is no limit."""
    inventory, future_spans = data.inventory_without_future()
    first = from_ns(inventory["first_ns"].min())
    last = from_ns(inventory["last_ns"].max())
    # Grafana's links carry their range as `from` and `to`.
    since = state.get_time("since") or state.get_time("from")
    until = state.get_time("until") or state.get_time("to")
    chosen = inputs.choice(
        "Time range",
        name="range",
        options=["All", *RANGE_HOURS, "Custom"],
        default="Custom" if since or until else "All",
        clears=("since", "until", "from", "to", "page"),
        help=f"Ranges end at the newest stored span. Times are in {zone_name()}.",
    )
    if chosen == "Custom":
        until = until or last
        if not state.get("until"):
            # The input drops the seconds, which would leave out the last spans.
            until += MINUTE
        return _time_input("From", "since", since or first), _time_input("To", "until", until)

    start = None
    end = None
    if chosen in RANGE_HOURS:
        start = last - timedelta(hours=RANGE_HOURS[chosen])
    if future_spans:
        quiet(f"Left out: {count(future_spans, 'span')} dated in the future. Use a custom range to see them.")
        end = last + timedelta(milliseconds=1)
    return start, end


def _time_input(label: str, name: str, value: datetime) -> datetime:
    """Draw an input for the URL parameter `name`, and return the time that it shows, to the minute."""

    def on_change(time: datetime | None) -> None:
        formatted = f"{time.replace(tzinfo=zone()).astimezone(UTC):%Y-%m-%dT%H:%M}" if time else None
        state.update(range="Custom", page=None, **{name: formatted})

    shown = local(min(value, state.LATEST)).replace(second=0, microsecond=0, tzinfo=None)
    st.datetime_input(
        label,
        min_value=state.EARLIEST.replace(tzinfo=None) - DAY,
        max_value=state.LATEST.replace(tzinfo=None) + DAY,
        **inputs.bind(name, shown, on_change),
    )
    return shown.replace(tzinfo=zone()).astimezone(UTC)

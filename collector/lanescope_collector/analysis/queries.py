"""This module loads the queries in sql/, and narrows them to a scope."""

from datetime import datetime
from functools import cache
from importlib.resources import files
from string import Template
from typing import Any

from msgspec import Struct

from lanescope_collector.store.reader import RangeQuery
from lanescope_collector.store.views import SUPERSEDED, id_set, literal

# A query that begins with this line is given only the files near its range. Any other is given them all.
RANGE_QUERY_MARKER = "-- Reads only rows near its range.\n"


class Sql(str):
    """An Sql string is code that lanescope wrote, so `render` inserts it without quoting it."""


class Scope(Struct, frozen=True, kw_only=True):
    """A scope says which traffic to look at. The default is all of it."""

    since: datetime | None = None
    until: datetime | None = None
    services: tuple[str, ...] = ()
    releases: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    tenants: tuple[str, ...] = ()
    tasks: tuple[str, ...] = ()
    traces: tuple[str, ...] = ()
    # If true, show what policies in shadow would have done, in place of what happened.
    shadow: bool = False


def conditions(scope: Scope) -> dict[str, Sql]:
    """Return the SQL fragments that narrow a query to the scope, by the name of their placeholder.

    - `$calls` is the condition for views that have a model column.
    - `$requests` is the condition for views that reach a model only through their calls.
    - `$any_requests` is like `$requests`, but also matches requests that ran only in shadow.
    - `$shown_calls` is the view to read calls from.
    """
    call_terms = _common_terms(scope)
    request_terms = _common_terms(scope)
    if scope.models:
        model_term = _model_term(scope.models)
        call_terms.append(model_term)
        request_terms.append(_requests_of_models(model_term))

    shown = f"NOT superseded AND coalesce(shadow, FALSE) = {literal(scope.shadow)}"
    if scope.shadow:
        call_terms.append(
            "allocation_id IN (SELECT span_id FROM _spans WHERE kind = 'allocation' AND shadow)"
        )
        shown_or_shadowed = shown
        calls_view = "calls"
    else:
        shown_or_shadowed = "NOT superseded"
        calls_view = "_live_calls"
    return {
        "any_requests": Sql(" AND ".join([*request_terms, shown_or_shadowed])),
        "shown_calls": Sql(calls_view),
        "calls": Sql(" AND ".join(call_terms) or "TRUE"),
        "requests": Sql(" AND ".join([*request_terms, shown])),
    }


def _common_terms(scope: Scope) -> list[str]:
    """Return the conditions that apply to calls and to requests alike."""
    terms = []
    if scope.since:
        terms.append(f"time >= {literal(scope.since)}")
    if scope.until:
        terms.append(f"time < {literal(scope.until)}")
    if scope.services:
        terms.append(f"service IN ({literal(scope.services)})")
    if scope.releases:
        terms.append(f"policy_release IN ({literal(scope.releases)})")
    if scope.tenants:
        terms.append(f"tenant IN ({literal(scope.tenants)})")
    if scope.tasks:
        terms.append(f"task IN ({literal(scope.tasks)})")
    if scope.traces:
        terms.append(f"trace_id IN {id_set(scope.traces)}")
    return terms


def _model_term(models: tuple[str, ...]) -> str:
    # The empty name stands for calls with no model.
    column = "coalesce(model, '')" if "" in models else "model"
    return f"{column} IN ({literal(models)})"


def _requests_of_models(model_term: str) -> str:
    """Return a condition for the requests that belong to the models in `model_term`."""
    calls = "FROM _spans WHERE kind IN ('call', 'spend')"
    of_these = f"{calls} AND {model_term}"
    of_others = f"{calls} AND NOT ({model_term}) AND allocation_id IS NOT NULL"
    # A request that made no call, as when it failed, belongs to the models that its service calls.
    return (
        f"service IN (SELECT service {of_these}) AND "
        f"(allocation_id IN (SELECT allocation_id {of_these}) OR allocation_id NOT IN (SELECT allocation_id {of_others}))"
    )


@cache
def _template(name: str) -> Template:
    return Template(files(__package__).joinpath(f"sql/{name}.sql").read_text(encoding="utf-8"))


def placeholders_in(name: str) -> list[str]:
    """Return the names of the `$placeholders` in sql/NAME.sql."""
    return _template(name).get_identifiers()


def render(name: str, scope: Scope | None = None, /, **values: Any) -> str:
    """Return the query in sql/NAME.sql, with its placeholders filled from `scope` and `values`.

    The query's time range is given by the values `first` and `last`, or else by the scope.
    """
    scope = scope or Scope()
    quoted = {key: value if isinstance(value, Sql) else literal(value) for key, value in values.items()}
    text = _template(name).substitute({**conditions(scope), "superseded": SUPERSEDED, **quoted})
    if not text.startswith(RANGE_QUERY_MARKER):
        return text
    query = RangeQuery(text)
    query.since = values.get("first", scope.since)
    query.until = values.get("last", scope.until)
    return query

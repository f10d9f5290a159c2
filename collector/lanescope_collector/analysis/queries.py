"""Loads the queries in sql/, and narrows them to the traffic that is being looked at."""

from datetime import datetime
from functools import cache
from importlib.resources import files
from string import Template
from typing import Any

from msgspec import Struct

from lanescope_collector.store.reader import RangeQuery
from lanescope_collector.store.views import SUPERSEDED, literal, many

# A query that begins with this line is given only the files near its range. Any other is given them all.
NEAR = "-- Reads only rows near its range.\n"


class Sql(str):
    """A fragment that lanescope wrote. Any other value is quoted."""


class Scope(Struct, frozen=True, kw_only=True):
    """Which traffic to look at. The default is all of it."""

    since: datetime | None = None
    until: datetime | None = None
    services: tuple[str, ...] = ()
    releases: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    traces: tuple[str, ...] = ()
    shadow: bool = False  # What policies in shadow would have done, in place of what happened.


def conditions(scope: Scope) -> dict[str, Sql]:
    """`$calls` is for views that have a model; `$requests` is for those that only reach one through calls.

    `$any_requests` also takes in those that were only shadowed. `$shown_calls` is the view of calls to read.
    """
    terms = [f"time >= {literal(scope.since)}"] if scope.since else []
    terms += [f"time < {literal(scope.until)}"] if scope.until else []
    for column, values in (("service", scope.services), ("policy_release", scope.releases)):
        terms += [f"{column} IN ({literal(values)})"] if values else []
    if scope.traces:
        terms.append(f"trace_id IN {many(scope.traces)}")
    # The empty name stands for calls with no model.
    named = "coalesce(model, '')" if "" in scope.models else "model"
    model = f"{named} IN ({literal(scope.models)})"
    # A request that failed or was refused made no call. It belongs to the models that its service calls.
    by_call = (
        f"allocation_id IN (SELECT allocation_id FROM _spans WHERE kind IN ('call', 'spend') AND {model} UNION ALL "
        "SELECT span_id FROM _spans WHERE kind = 'allocation' AND error IS NOT NULL "
        f"AND service IN (SELECT service FROM _spans WHERE kind = 'call' AND {model}))"
    )
    final = f"NOT superseded AND coalesce(shadow, FALSE) = {literal(scope.shadow)}"
    requests = [*terms, *[by_call] * bool(scope.models)]
    calls = [*terms, *[model] * bool(scope.models)]
    if scope.shadow:
        calls.append("allocation_id IN (SELECT span_id FROM _spans WHERE kind = 'allocation' AND shadow)")
    return {
        "any_requests": Sql(" AND ".join([*requests, final if scope.shadow else "NOT superseded"])),
        "shown_calls": Sql("calls" if scope.shadow else "_live_calls"),
        "calls": Sql(" AND ".join(calls) or "TRUE"),
        "requests": Sql(" AND ".join([*requests, final])),
    }


@cache
def _template(name: str) -> Template:
    return Template(files(__package__).joinpath(f"sql/{name}.sql").read_text(encoding="utf-8"))


def names_in(name: str) -> list[str]:
    return _template(name).get_identifiers()


def render(name: str, scope: Scope | None = None, /, **values: Any) -> str:
    """A query's range is `first` to `last` if it is given them, or else its scope's."""
    scope = scope or Scope()
    quoted = {key: value if isinstance(value, Sql) else literal(value) for key, value in values.items()}
    text = _template(name).substitute({**conditions(scope), "superseded": SUPERSEDED, **quoted})
    if not text.startswith(NEAR):
        return text
    query = RangeQuery(text)
    query.since = values.get("first", scope.since)
    query.until = values.get("last", scope.until)
    return query

"""Loads the queries in sql/, and narrows them to the traffic that is being looked at."""

from datetime import datetime
from functools import cache
from importlib.resources import files
from string import Template
from typing import Any

from msgspec import Struct

from lanescope_collector.store.reader import RangeQuery
from lanescope_collector.store.views import SUPERSEDED, literal, many

# These join their range to rows from any other time, such as a score that came days later.
_FAR_REACHING = {"refusals", "release_scores", "replay_threads", "run_steps", "scores_by_drops"}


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


def conditions(scope: Scope) -> dict[str, Sql]:
    """`$calls` is for views that have a model; `$requests` is for those that only reach one through calls."""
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
    return {
        "calls": Sql(" AND ".join(terms + [model] * bool(scope.models)) or "TRUE"),
        "requests": Sql(" AND ".join([*terms, "NOT superseded"] + [by_call] * bool(scope.models))),
    }


@cache
def _template(name: str) -> Template:
    return Template(files(__package__).joinpath(f"sql/{name}.sql").read_text(encoding="utf-8"))


def names_in(name: str) -> list[str]:
    return _template(name).get_identifiers()


def render(name: str, scope: Scope | None = None, /, **values: Any) -> str:
    """A query reads only spans near its scope or, if it is given them, near `first` to `last`."""
    scope = scope or Scope()
    quoted = {key: value if isinstance(value, Sql) else literal(value) for key, value in values.items()}
    query = RangeQuery(_template(name).substitute({**conditions(scope), "superseded": SUPERSEDED, **quoted}))
    query.since, query.until = values.get("first", scope.since), values.get("last", scope.until)
    query.only_calls = name in _FAR_REACHING
    return query

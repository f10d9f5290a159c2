"""Loads the queries in sql/. Only the collector's own DuckDB runs them."""

from importlib.resources import files
from string import Template
from typing import Any

from lanescope_collector.store.reader import RangeQuery
from lanescope_collector.store.table import from_ms
from lanescope_collector.store.views import id_set, literal


def render(
    name: str, during: tuple[int, int] | None = None, columns: list[str] | None = None, **values: Any
) -> RangeQuery:
    """Return the query sql/NAME.sql with its values filled in.

    `during` gives $first and $last, in milliseconds, and the query then reads only the files near them.
    """
    ends = {}
    if during:
        first_ms, last_ms = during
        ends = {"first": from_ms(first_ms), "last": from_ms(last_ms)}
    quoted = {key: literal(value) for key, value in (values | ends).items() if key != "ids"}
    quoted["ids"] = id_set(values.get("ids", ()))
    template = Template(files(__package__).joinpath(f"sql/{name}.sql").read_text(encoding="utf-8"))
    query = RangeQuery(template.substitute(quoted, columns=", ".join(columns or ())))
    query.since = ends.get("first")
    query.until = ends.get("last")
    return query

"""The view definitions, as every engine and STORE/views.sql get them."""

from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from string import Template

from lanescope.models.cost import Rates
from lanescope.models.prices import all_rates
from lanescope.models.rules import Models
from lanescope.vocabulary import LANES, REASONS, TRUSTS
from lanescope_collector.store import formulas, schema

PUBLIC = (
    "spans", "allocations", "lane_usage", "drop_totals", "decisions", "drops",
    "calls", "cache_reuse", "cache_misses", "items", "conversations", "spend", "scores",
    "savings", "shadow_drops", "shadow_lane_usage",
)  # fmt: skip
SUPERSEDED = "span_id IN (SELECT supersedes FROM _spans WHERE kind = 'allocation' AND supersedes IS NOT NULL) AS superseded"
# A filter on `calls` cannot reach the joins that resolve them, so a reader bounds those with these variables.
_NEARBY = """SELECT * FROM _spans WHERE time BETWEEN
    coalesce(getvariable('since'), '-infinity'::TIMESTAMPTZ) AND coalesce(getvariable('until'), 'infinity'::TIMESTAMPTZ)"""
_FOLDER_OF_INIT_FILE = (
    r"SELECT nullif(regexp_extract(try(decode(content)), '\x00--?init\x00([^\x00]+)/views\.sql\x00', 1), '') "
    "FROM read_blob('/proc/self/cmdlin[e]')"
)
RESOLVING = ("_reported_calls", "_sightings", "_resolved_calls", "_current_calls")
_PRIVATE = (
    "_priced_calls",
    "_call_parts",
    "_lane_usage",
    "_drop_totals",
    "_drops",
    "_budget_events",
    "_sessions",
)


def literal(value: object) -> str:
    """Return a value as SQL. Every value in a query goes through here, which prevents SQL injection."""
    if value is None or isinstance(value, bool):
        return {None: "NULL", True: "TRUE", False: "FALSE"}[value]
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, datetime):
        moment = value.replace(tzinfo=value.tzinfo or UTC).astimezone(UTC)
        return f"CAST('{moment.isoformat(' ', 'milliseconds')}' AS TIMESTAMPTZ)"
    if isinstance(value, list | tuple):
        return ", ".join(map(literal, value))
    # A NUL would end the query's text, so it is written as a call.
    return "'" + str(value).replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def id_set(ids: Iterable[str]) -> str:
    """Return the operand of IN for ids with no comma. It is one string, since DuckDB plans long lists slowly."""
    return f"(SELECT unnest(string_split({literal(','.join(ids))}, ',')))"


def source(name: str) -> str:
    return files(__package__).joinpath(f"views/{name}.sql").read_text(encoding="utf-8")


def definitions(models: Models, *, from_spans: bool) -> dict[str, str]:
    """Return each view's query, in dependency order. The engine supplies the tables, as _NAME.

    Calls come from the derived table, or else are resolved `from_spans` on each reading, which is far slower.
    """
    return {"_prices": prices(models), **_fixed_definitions(from_spans)}


@cache
def _fixed_definitions(from_spans: bool) -> dict[str, str]:
    names = {
        "lanes": f"[{literal(LANES)}]",
        "reasons": f"[{literal(REASONS)}]",
        "trusts": f"[{literal(TRUSTS)}]",
        "resolved_columns": ", ".join(f"r.{name}" for name in schema.RESOLVED.names),
        "itemised_columns": ", ".join(f"d.{name}" for name in schema.ITEMISED.names),
        "superseded": SUPERSEDED,
        "shadow": "coalesce(shadow, FALSE) AS shadow",
        **formulas.FORMULAS,
    }
    queries = {}
    if from_spans:
        queries["_nearby"] = _NEARBY
        view_names = list(RESOLVING)
    else:
        queries["_current_calls"] = "SELECT * FROM _calls"
        view_names = []
    view_names += [*_PRIVATE, *PUBLIC, "_live_calls"]
    for name in view_names:
        template = Template(source(name))
        if "lane" in template.get_identifiers():
            queries[name] = "\nUNION ALL\n".join(template.substitute(names, lane=lane) for lane in LANES)
        else:
            queries[name] = template.substitute(names)
    return queries


def prices(models: Models) -> str:
    """Return a query of the prices in models.toml."""
    # VALUES needs at least one row, so there is a blank one, which the WHERE clause removes.
    zero_rates = [0.0] * len(Rates._fields)
    rows = [("", *zero_rates)]
    for model, price in models.prices.items():
        rows.append((model, *map(float, all_rates(price))))
    values = ", ".join(f"({literal(row)})" for row in rows)
    rates = ", ".join(f"CAST({name} AS DOUBLE) AS {name}" for name in Rates._fields)
    return f"SELECT model, {rates} FROM (VALUES {values}) AS t(model, {', '.join(Rates._fields)}) WHERE model <> ''"


def script(root: str, models: Models) -> str:
    """Return the text of STORE/views.sql."""
    lines = [
        "-- Written by lanescope. Use it with: duckdb -init views.sql",
        "-- It shows the store as it is when this file is read. Read it again to see newer spans.",
        "-- A copy of the store must read its own files, so the folder comes from the command line where it is there.",
        f"SET VARIABLE store = coalesce(({_FOLDER_OF_INIT_FILE}), {literal(root)});",
        "SET file_search_path = getvariable('store');",
        "SET TimeZone = 'UTC';",
    ]
    for table in (layout.name for layout in schema.TABLES):
        listing = f"SELECT string_split(trim(content, chr(10)), chr(10)) FROM read_text('{table}.files')"
        # The empty file brings the columns that files of an older format lack.
        lines.append(f"SET VARIABLE {table}_files = list_prepend('{table}.empty.parquet', ({listing}));")
        scan = f"read_parquet(getvariable('{table}_files'), hive_partitioning = false, union_by_name = true)"
        lines.append(f"CREATE OR REPLACE VIEW _{table} AS SELECT * FROM {scan};")
    for name, query in definitions(models, from_spans=True).items():
        lines.append(f"\nCREATE OR REPLACE VIEW {name} AS\n{query.strip()};")
    return "\n".join(lines) + "\n"

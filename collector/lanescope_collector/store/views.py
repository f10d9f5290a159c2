"""The view definitions, as every engine and STORE/views.sql get them."""

from datetime import UTC, datetime
from importlib.resources import files
from string import Template

from lanescope.vocabulary import LANES, REASONS, TRUSTS
from lanescope_collector.store.models import Models

PUBLIC = (
    "spans", "allocations", "lane_usage", "drop_totals", "decisions", "drops",
    "calls", "cache_reuse", "cache_misses", "spend", "scores",
)  # fmt: skip


def literal(value: object) -> str:
    """A value as SQL. Every value that reaches a query goes through here, so text stays text."""
    if value is None or isinstance(value, bool):
        return {None: "NULL", True: "TRUE", False: "FALSE"}[value]
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, datetime):
        moment = value.replace(tzinfo=value.tzinfo or UTC).astimezone(UTC)
        return f"CAST('{moment.isoformat(' ', 'milliseconds')}' AS TIMESTAMPTZ)"
    if isinstance(value, list | tuple):
        return ", ".join(map(literal, value))
    return "'" + str(value).replace("\0", "").replace("'", "''") + "'"


def source(name: str) -> str:
    return files(__package__).joinpath(f"views/{name}.sql").read_text(encoding="utf-8")


def definitions(models: Models) -> dict[str, str]:
    """Each view's query, after those that it reads. The engine supplies _spans and _cache_calls."""
    names = {
        "lanes": f"[{literal(LANES)}]",
        "reasons": f"[{literal(REASONS)}]",
        "trusts": f"[{literal(TRUSTS)}]",
    }
    queries = {"_prices": prices(models)}
    for name in ("_reported_calls", *PUBLIC):
        template = Template(source(name))
        if "lane" in template.get_identifiers():
            queries[name] = "\nUNION ALL\n".join(template.substitute(names, lane=lane) for lane in LANES)
        else:
            queries[name] = template.substitute(names)
    return queries


def prices(models: Models) -> str:
    rows = [(model, *map(float, price.rates())) for model, price in models.prices.items()]
    values = ", ".join(f"({literal(row)})" for row in [("", 0.0, 0.0, 0.0, 0.0), *rows])
    rates = ", ".join(
        f"CAST({name} AS DOUBLE) AS {name}" for name in ("input", "output", "cache_read", "cache_write")
    )
    return f"SELECT model, {rates} FROM (VALUES {values}) AS t(model, input, output, cache_read, cache_write) WHERE model <> ''"


def script(root: str, models: Models) -> str:
    lines = [
        "-- Written by lanescope. Use it with: duckdb -init views.sql",
        "-- It shows the store as it is when this file is read. Read it again to see newer spans.",
        f"SET file_search_path = {literal(root)};",
        "SET TimeZone = 'UTC';",
    ]
    for table in ("spans", "cache_calls"):
        listing = f"SELECT string_split(trim(content, chr(10)), chr(10)) FROM read_text('{table}.files')"
        lines.append(f"SET VARIABLE {table}_files = ({listing});")
        scan = f"read_parquet(getvariable('{table}_files'), hive_partitioning = false)"
        lines.append(f"CREATE OR REPLACE VIEW _{table} AS SELECT * FROM {scan};")
    lines += [
        f"\nCREATE OR REPLACE VIEW {name} AS\n{query.strip()};" for name, query in definitions(models).items()
    ]
    return "\n".join(lines) + "\n"

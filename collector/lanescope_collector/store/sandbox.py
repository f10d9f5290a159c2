"""Runs a query that someone typed into the dashboard: one SELECT, on the public views, within limits."""

import json
from collections.abc import Iterator
from typing import Any

import duckdb
import pyarrow as pa

from lanescope.errors import LanescopeError
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.views import PUBLIC

MAX_ROWS = 10_000
MAX_BYTES = 64 * 2**20
MAX_SECONDS = 20
MAX_LENGTH = 20_000
_TABLE_FUNCTIONS = {"unnest", "range", "generate_series"}
_TABLE_KINDS = {"BASE_TABLE", "SUBQUERY", "JOIN", "EMPTY", "EXPRESSION_LIST", "TABLE_FUNCTION", "PIVOT"}
_FORBIDDEN_FUNCTIONS = {
    "current_setting",
    "getvariable",
    "getenv",
    "write_log",
    "sleep_ms",
    "json_serialize_plan",
}


def run_untrusted(reader: Reader, sql: str, seconds: float = MAX_SECONDS) -> tuple[pa.Table, bool]:
    """Check and run a query. Return its rows, and whether they were cut off at a limit."""
    _check(sql)
    batches = []
    rows = 0
    size = 0
    for batch in reader.batches(sql, 2048, seconds):
        batches.append(batch)
        rows += len(batch)
        size += batch.nbytes
        if rows > MAX_ROWS or size > MAX_BYTES:
            return pa.Table.from_batches(batches).slice(0, MAX_ROWS), True
    return pa.Table.from_batches(batches), False


def _refuse(problem: str) -> LanescopeError:
    return LanescopeError("invalid_query", f"{problem} Write one SELECT on these views: {', '.join(PUBLIC)}.")


def _check(sql: str) -> None:
    if len(sql) > MAX_LENGTH:
        raise _refuse(f"The query is over {MAX_LENGTH:,} characters.")
    # DuckDB's own parser is asked, so what is checked is exactly what would run.
    with duckdb.connect() as parser:
        ((serialised,),) = parser.execute("SELECT json_serialize_sql(?)", [sql]).fetchall()
    try:
        tree = json.loads(serialised)
        if tree["error"]:
            if tree["error_type"] == "parser":
                raise _refuse(tree["error_message"].rstrip(".") + ".")
            raise _refuse("That is not a SELECT.")
        if len(tree["statements"]) != 1:
            raise _refuse("That is not one statement.")
        _walk(tree["statements"], frozenset(PUBLIC))
    except RecursionError:
        raise _refuse("The query is nested too deeply.") from None


def _walk(node: Any, visible: frozenset[str]) -> None:
    """Refuse anything forbidden in a syntax tree. `visible` holds the views and CTEs that it may read."""
    if isinstance(node, dict):
        for entry in (node.get("cte_map") or {}).get("map", ()):
            # A CTE is seen only by what follows it. Anywhere else its name would be taken for a file's.
            _walk(entry["value"], visible)
            visible |= {entry["key"].lower()}
        if node.get("type") == "RECURSIVE_CTE_NODE":
            raise _refuse("Recursive queries are not allowed here.")
        is_table_reference = "sample" in node and "alias" in node and "class" not in node
        if is_table_reference:
            _check_table(node, visible)
        if str(node.get("function_name", "")).lower() in _FORBIDDEN_FUNCTIONS:
            raise _refuse(f"{node['function_name']} is not allowed here.")
    for child in _children(node):
        _walk(child, visible)


def _children(node: Any) -> Iterator[Any]:
    if isinstance(node, dict):
        yield from (value for key, value in node.items() if key != "cte_map")
    elif isinstance(node, list):
        yield from node


def _check_table(node: dict[str, Any], visible: frozenset[str]) -> None:
    if node["type"] not in _TABLE_KINDS:
        raise _refuse("That is not a SELECT.")
    if node["type"] == "TABLE_FUNCTION":
        name = node["function"]["function_name"]
        if name.lower() not in _TABLE_FUNCTIONS:
            raise _refuse(f"{name} is not allowed here.")
    if node["type"] == "BASE_TABLE":
        name = node["table_name"]
        if name.lower() not in visible or node.get("schema_name") or node.get("catalog_name"):
            raise _refuse(f"There is no view {name!r}.")

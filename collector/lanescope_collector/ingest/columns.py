"""Turns rows into the columns of the store's tables, and stores them."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from typing import Any

import msgspec
import pyarrow as pa

from lanescope.telemetry import records
from lanescope.telemetry.detail import Columns
from lanescope.vocabulary import LANES
from lanescope_collector.ingest.rows import PRICE_COLUMNS, Row
from lanescope_collector.store import schema
from lanescope_collector.store.nodes import node_rows
from lanescope_collector.store.store import Store


def store_rows(store: Store, rows: list[Row]) -> list[Row]:
    """Store the rows, and return those that were new."""
    new_indexes = store.append(to_arrow(rows), nodes_of(rows))
    return [rows[index] for index in new_indexes]


def nodes_of(rows: list[Row]) -> pa.Table:
    return node_rows((tip, row.start_ns // 10**6) for row in rows for tip in row.tips)


def to_arrow(rows: list[Row]) -> pa.Table:
    """Sort `rows` by kind, in place, and return them as a table in that order."""
    rows.sort(key=lambda row: row.kind)
    by_kind: dict[str, list[Row]] = {}
    for row in rows:
        by_kind.setdefault(row.kind, []).append(row)
    return pa.concat_tables([_table(group) for group in by_kind.values()])


def _columns(names: Iterable[str], rows: Iterable[Sequence[Any]]) -> dict[str, Any]:
    """Transpose rows of values into named columns."""
    columns = zip(*rows, strict=True)
    return dict(zip(names, columns, strict=True))


def _struct_columns(structs: Sequence[Any]) -> dict[str, Any]:
    """Return a column for each field of some structs of one type."""
    return _columns(structs[0].__struct_fields__, map(msgspec.structs.astuple, structs))


def _table(rows: list[Row]) -> pa.Table:
    """Return a table of rows that are all of one kind."""
    columns = _struct_columns(rows)
    # The time is in microseconds, rounded down to the millisecond.
    columns["time"] = [start_ns // 1_000_000 * 1000 for start_ns in columns["start_ns"]]
    columns |= _columns(PRICE_COLUMNS, columns["prices"])
    for node_column, tip_column in zip(schema.PROMPT_NODES, ("tip", "given_tip", "shadow_tip"), strict=True):
        columns[node_column] = [tip.id if tip else None for tip in columns[tip_column]]
    if rows[0].record is not None:
        columns |= _struct_columns(columns["record"])
    if rows[0].kind == "allocation":
        _add_lane_columns(columns)
        _add_drop_columns(columns)
        _add_candidate_columns(columns)
    # Most columns are empty for any one kind, so those of one type share an array of nulls.
    nulls = cache(partial(pa.nulls, len(rows)))
    arrays = []
    for field in schema.SPANS:
        values = columns.get(field.name)
        # Testing the first value saves counting through a column that is full.
        if not values or (values[0] is None and values.count(None) == len(rows)):
            arrays.append(nulls(field.type))
        else:
            arrays.append(pa.array(values, field.type))
    return pa.Table.from_arrays(arrays, schema=schema.SPANS)


def _add_lane_columns(columns: dict[str, Any]) -> None:
    """Add a column for each lane and figure. A missing figure is zero if the row has lane totals, and else null."""
    zeros = (0,) * len(LANES)
    unknown = (None,) * len(LANES)
    defaults = [unknown if offered is None else zeros for offered in columns["lane_offered_tokens"]]
    for figure in schema.LANE_FIGURES:
        recorded = columns[f"lane_{figure}"]
        by_row = [values or default for values, default in zip(recorded, defaults, strict=True)]
        columns |= _columns([f"{lane}_{figure}" for lane in LANES], by_row)
    for lane in LANES:
        columns[f"{lane}_starved"] = [lane in starved for starved in columns["starved"]]


def _add_drop_columns(columns: dict[str, Any]) -> None:
    drops_by_row = [list(map(records.split_drop, entries)) for entries in columns["drops"]]
    for index, name in enumerate(("drop_lane", "drop_reason", "drop_candidates", "drop_tokens")):
        columns[name] = [[drop[index] for drop in drops] for drops in drops_by_row]
    columns["dropped_candidates"] = list(map(sum, columns["drop_candidates"]))
    columns["dropped_tokens"] = list(map(sum, columns["drop_tokens"]))


def _add_candidate_columns(columns: dict[str, Any]) -> None:
    names = [f"candidate_{name}" for name in Columns.__struct_fields__]
    unknown = (None,) * len(names)
    by_row = [
        msgspec.structs.astuple(candidates) if candidates else unknown for candidates in columns["candidates"]
    ]
    columns |= _columns(names, by_row)

"""A query that skips the files outside its range, against the same query on all of them."""

from datetime import timedelta

import duckdb
import pyarrow as pa
import pytest

from benchmarks.stores import all_rows
from lanescope_collector.analysis import Scope
from lanescope_collector.derived.deriver import Deriver
from lanescope_collector.store.reader import RangeQuery
from tests.queries import comparable, dashboard_queries
from tests.traces import Filled


@pytest.fixture(scope="module")
def scattered(demo, tmp_path_factory):
    """The demo in a file for each day, with its scores three days late."""
    filled = Filled(tmp_path_factory.mktemp("scattered"))
    spans = all_rows(demo.store.spans)
    late = "* REPLACE (if(kind = 'score', time + INTERVAL 3 DAY, time) AS time)"
    rows = duckdb.from_arrow(spans).select(late)
    for (day,) in rows.select("epoch(time)::BIGINT // 86400").distinct().fetchall():
        filled.store.append(pa.table(rows.filter(f"epoch(time)::BIGINT // 86400 = {day}")).cast(spans.schema))
    filled.store.nodes.add(all_rows(demo.store.tables["nodes"]))
    Deriver(filled.store).catch_up()
    return filled


@pytest.mark.parametrize(
    "around", [pytest.param("service = 'support-assistant'", marks=pytest.mark.long), "simulated"]
)
def test_the_rows_are_the_same(scattered, around, monkeypatch):
    middle = scattered.one(f"SELECT median(time) FROM calls WHERE {around}")
    reader = scattered.reader
    scope = Scope(since=middle - timedelta(hours=9), until=middle + timedelta(hours=9))
    sent = [each for each in dashboard_queries(reader, monkeypatch, scope) if isinstance(each, RangeQuery)]
    assert sum(not all(map(query.needs, reader.snapshot.files["spans"])) for query in sent) > 15
    for query in sent:
        assert comparable(reader.rows(query)) == comparable(reader.rows(str(query))), query

"""A store of format 1 is read without a write, and is upgraded by its first writer, however that ends."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from lanescope import LanescopeError
from lanescope_collector import analysis, connect
from lanescope_collector.store import health
from lanescope_collector.store.store import Store
from tests.logs.writers import ClaudeCode
from tests.servers import need
from tests.traces import Filled, span

OLD = Path(__file__).parent / "format-1/store"
VIEWS = ("spans", "allocations", "decisions", "lane_usage", "spend", "scores")
CALLS = "SELECT call_id, conversation, input_tokens, cost_usd, token_error FROM calls ORDER BY 1"
# Dies at the Nth step that changes the store: a table made, columns added, or a file replaced.
DYING = """
import itertools, os, sys
from lanescope_collector.store import location, store, table
steps = itertools.count(1)
def dying(function):
    def step(*arguments, **options):
        result = function(*arguments, **options)
        return os._exit(9) if next(steps) == int(sys.argv[2]) else result
    return step
table.Table.sync_log, location.Folder.replace = dying(table.Table.sync_log), dying(location.Folder.replace)
store.Store(sys.argv[1], create=True)
"""


def contents(path):
    reader = connect(path)
    return [
        reader.rows(query) for query in (CALLS, *(f"SELECT * FROM {view} ORDER BY ALL" for view in VIEWS))
    ]


def files(path):
    return {each: each.read_bytes() for each in path.rglob("*") if each.is_file()}


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(OLD, tmp_path / "store")


def test_reading_writes_nothing(old):
    before = files(old)
    reader = connect(old)
    assert {each.kind for each in analysis.doctor(reader)} >= {"lane_starvation"}
    assert health.describe(reader.store)["format"] == 1
    assert reader.rows("SELECT count(*) AS n FROM cache_reuse") == [{"n": 2}]
    assert reader.rows("SELECT sum(sent_tokens) AS n FROM items") == [{"n": 1400}]
    assert sum(row["input_tokens"] for row in analysis.cost(reader)) == 1400
    assert files(old) == before


def test_the_first_writer_upgrades_it_under_an_open_reader(old):
    before = contents(old)
    reader = connect(old)
    filled = Filled(old)
    filled.add([])
    assert contents(old) == before
    assert health.describe(Store(old))["format"] == 3
    filled.read(ClaudeCode().steps(3).text())
    row = filled.reader.table("SELECT * FROM _spans WHERE kind = 'spend' OR kind = 'model_call' LIMIT 1")
    row = row.cast(filled.store.spans.schema)
    for number in range(15):  # Enough for old and new files to be merged.
        filled.store.append(row.set_column(3, "span_id", [[f"{number:016x}"]]))
    filled.store.compact()
    reader.refresh()
    assert len(reader.snapshot.files["spans"]) < 4
    assert reader.rows("SELECT count(*) AS n FROM items WHERE tool = 'Read'") == [{"n": 4}]
    assert health.check(filled.store) == []


def test_a_users_own_duckdb_reads_old_and_new_files_together(old):
    Filled(old).read(ClaudeCode().steps(3).text())
    query = "SELECT count(*), count(response_id), (SELECT count(*) FROM items WHERE tool = 'Read') FROM calls"
    command = [need("duckdb"), "-init", old / "views.sql", "-csv", "-noheader", "-c", query]
    assert subprocess.check_output(command, stdin=subprocess.DEVNULL).strip() == b"5,3,4"


@pytest.mark.parametrize("step", [1, 2, 3, 4, 5, 6, 7, 12])
def test_a_kill_at_any_step_of_the_upgrade_loses_nothing(old, step):
    before = contents(old)
    assert subprocess.run([sys.executable, "-c", DYING, old, str(step)]).returncode == 9
    assert contents(old) == before
    filled = Filled(old)
    assert filled.read(ClaudeCode().steps(2).text()).stored == 2
    assert filled.one("SELECT count(*), count(item_count) FROM calls") == (4, 3)


def test_a_writer_stops_once_a_newer_release_has_upgraded_the_store(filled):
    (filled.path / "lanescope.json").write_text('{"format": 4}')
    with pytest.raises(LanescopeError, match="format 4"):
        filled.send(span(1))
    assert filled.store.spans.snapshot()[1] == []


def test_an_upgrade_takes_from_older_releases_the_lock_that_they_write_under(old):
    with FileLock(old / ".spans.lock"):
        pass
    Filled(old).add([])
    with pytest.raises(IsADirectoryError), FileLock(old / ".spans.lock", timeout=1):
        pass

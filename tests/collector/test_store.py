import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import duckdb
import pytest
from click.testing import CliRunner
from deltalake import DeltaTable

from lanescope import LanescopeError
from lanescope.spend import Ledger
from lanescope_cli.main import main
from lanescope_collector import connect
from lanescope_collector.derived.deriver import Deriver
from lanescope_collector.store import health, rewrite
from lanescope_collector.store.sandbox import MAX_ROWS, run_untrusted
from lanescope_collector.store.saved import saved_queries
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import Table
from tests.logs.writers import START, ClaudeCode
from tests.servers import need
from tests.traces import T0, Filled, chat, span


def test_a_span_is_stored_once_across_batches_merges_and_ages(filled):
    batches = [
        [span(100 * n + k + 1, chat(1) if k % 2 else None, at=n + k / 10) for k in range(4)]
        for n in range(20)
    ]
    for batch in batches:
        filled.send(*batch, batch[0])
    assert health.describe(filled.store)["files"] == 5
    report = filled.send(*batches[0], *batches[-1], span(9999, at=-(10**8)), span(1, trace=2))
    assert report.stored == 2
    assert report.duplicates == 8
    assert filled.one("SELECT count(*) FROM spans") == DeltaTable(filled.path / "spans").count() == 82
    assert health.check(filled.store) == []


def test_a_batch_reads_only_the_files_that_could_hold_its_spans(filled, monkeypatch):
    for number in range(3):
        filled.send(span(number + 1, at=100 * number))
    opened = set()
    real = Table.open
    monkeypatch.setattr(
        Table, "open", lambda table, file, *rest: opened.add(file) or real(table, file, *rest)
    )
    assert filled.send(span(2, at=100), span(9, at=150)).stored == 1
    assert {file.first_ms for file in opened} == {T0 // 10**6 + 100_000}


def test_data_is_synced_before_its_commit_and_the_log_before_the_answer(filled, monkeypatch):
    events = []
    commit = Table.commit
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: events.append(str(Path(f"/proc/self/fd/{descriptor}").readlink()))
    )
    monkeypatch.setattr(
        Table, "commit", lambda *args, **options: events.append("commit") or commit(*args, **options)
    )
    filled.send(span(1))
    names = [event.rpartition("/")[2] for event in events]
    assert names[0].startswith(".draft-")
    assert names[1:5] == [
        "spans",
        "commit",
        f"{0:020}.json",
        f"{1:020}.json",
    ]
    assert "_delta_log" in names[5:]
    # A process that finds only duplicates syncs too: their writer may have died before it could.
    filled.store = Store(filled.path)
    events[:] = []
    assert filled.send(span(1)).duplicates == 1
    assert str(filled.path / "spans/_delta_log" / f"{1:020}.json") in events


def test_prune_cuts_at_the_moment_given_and_frees_space(filled):
    filled.send(span(1, at=0))
    filled.send(span(2, at=9.999), span(3, at=10), span(4, at=11))
    assert filled.store.prune(datetime.fromtimestamp(T0 / 1e9 + 10, UTC)) == 2
    filled.store.vacuum()
    assert len(list(filled.path.glob("spans/*.parquet"))) == 3
    filled.store.vacuum(now=True)
    assert len(list(filled.path.glob("spans/*.parquet"))) == 1
    assert filled.one("SELECT count(*) FROM spans") == 2


def test_the_log_is_trimmed_once_the_cache_views_have_read_it(filled):
    def log_after_a_long_wait():
        for entry in filled.path.glob("spans/_delta_log/0*"):
            os.utime(entry, (0, 0))
        filled.store.vacuum()
        return sorted(int(entry.stem) for entry in filled.path.glob("spans/_delta_log/*.json"))

    filled.send(span(1))
    idle_writer = Store(filled.path)
    idle_reader = connect(filled.path)
    (row,) = rewrite.read_rows(filled.store.spans, filled.store.spans.snapshot()[1])
    column = row.schema.get_field_index("span_id")
    copies = [row.set_column(column, row.field(column), [[f"{number:016x}"]]) for number in range(2, 47)]
    for copy in copies[:-1]:
        filled.store.append(copy)
    assert log_after_a_long_wait() == list(range(46))
    Deriver(filled.store).catch_up()
    assert log_after_a_long_wait() == list(range(39, 46))
    assert [idle_writer.append(copy) for copy in copies[-2:]] == [[], [0]]
    idle_reader.refresh()
    assert idle_reader.rows("SELECT count(*) AS spans FROM spans") == [{"spans": 46}]
    assert health.check(Store(filled.path)) == []


def test_the_rows_that_a_prune_keeps_are_not_new(filled):
    filled.send(span(1, at=0), span(2, at=20))
    table = filled.store.spans
    before, _ = table.snapshot()
    assert filled.store.prune(datetime.fromtimestamp(T0 / 1e9 + 10, UTC)) == 1
    filled.send(span(3, at=30))
    assert table.added_since(before, table.snapshot()[0]) == [(T0 // 10**6 + 30_000,) * 2]


def test_a_query_outlives_the_database_that_forgets_replaced_files(filled, monkeypatch):
    monkeypatch.setattr("lanescope_collector.store.reader.STALE_FOOTERS", 0)
    for number in range(3):
        filled.send(span(number + 1, at=number))
    reader = connect(filled.path)
    reader.rows("CREATE TABLE mark AS SELECT 1; SELECT * FROM mark")
    running = reader.batches("SELECT span_id FROM spans, range(500000)")
    first = next(running)
    filled.store.prune(datetime.fromtimestamp(T0 / 1e9 + 2, UTC))
    reader.refresh()
    assert reader.rows("SELECT count(*) AS n FROM spans") == [{"n": 1}]
    assert reader.rows("SELECT table_name FROM duckdb_tables()") == []
    assert len(first) + sum(map(len, running)) == 1_500_000


def test_a_newer_format_is_refused_untouched(filled):
    (filled.path / "lanescope.json").write_text('{"format": 4}')
    before = {path: path.stat().st_mtime_ns for path in filled.path.rglob("*")}
    with pytest.raises(LanescopeError, match="format 4"):
        Store(filled.path, create=True)
    assert {path: path.stat().st_mtime_ns for path in filled.path.rglob("*")} == before


def test_a_folder_of_other_files_is_not_made_a_store(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(LanescopeError, match="other files"):
        Store(tmp_path, create=True)


def test_check_names_a_damaged_file(filled):
    filled.send(span(1))
    (path,) = filled.path.glob("spans/*.parquet")
    data = bytearray(path.read_bytes())
    data[80:600] = bytes(520)
    path.write_bytes(data)
    assert path.name in health.check(filled.store)[0]


def test_views_sql_works_in_the_duckdb_shell_from_anywhere_and_after_a_move_or_copy(filled, tmp_path):
    def count(script, folder):
        command = [need("duckdb"), "-init", script, "-csv", "-noheader", "-c", "SELECT count(*) FROM calls"]
        return int(subprocess.check_output(command, cwd=folder, stdin=subprocess.DEVNULL))

    assert count(filled.path / "views.sql", "/") == 0
    filled.send(span(1, chat(5)))
    assert count(filled.path / "views.sql", "/") == 1
    assert count("views.sql", shutil.copytree(filled.path, tmp_path / "copy")) == 1
    assert count("views.sql", filled.path.rename(tmp_path / "it's moved")) == 1


def test_eight_threads_share_a_reader(filled):
    filled.send(*[span(number + 1) for number in range(400)])
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(
            lambda n: filled.one(f"SELECT count(*) FROM spans WHERE span_id <= '{n:016x}'"), range(400)
        )
        assert list(answers) == list(range(400))


@pytest.mark.parametrize("name", saved_queries())
def test_each_saved_query_has_an_answer_on_the_samples(demo, name):
    assert run_untrusted(demo, saved_queries()[name])[0].num_rows > 0


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * FROM read_text('{file}')",
        "SELECT * FROM '{file}'",
        'SELECT (SELECT count(*) FROM spans, "{file}")',
        'WITH "{file}" AS (SELECT * FROM "{file}") SELECT * FROM "{file}"',
        'SELECT * FROM (WITH "{file}" AS (SELECT 1) SELECT 1), "{file}"',
        "SELECT * FROM query('SELECT 1')",
        "SELECT * FROM _spans",
        "SELECT * FROM information_schema.tables",
        "SELECT current_setting('temp_directory')",
        "DESCRIBE '{file}'",
        "COPY spans TO '{file}'",
        "SELECT 1; DROP VIEW spans",
        "SET threads = 1",
        "",
    ],
)
def test_a_typed_query_reads_the_views_and_nothing_else(demo, tmp_path, query):
    (file := tmp_path / "private.csv").write_text("a\n1\n")
    with pytest.raises(LanescopeError, match="Write one SELECT"):
        run_untrusted(demo, query.format(file=file))
    assert file.read_text() == "a\n1\n"


def test_a_typed_query_has_a_row_and_a_time_limit(demo):
    rows, more = run_untrusted(demo, "WITH d AS (SELECT tokens FROM decisions) SELECT * FROM d")
    assert rows.num_rows == MAX_ROWS
    assert more is True
    with pytest.raises(LanescopeError) as caught:
        run_untrusted(demo, "SELECT sum(hash(range)) FROM range(1000000000000)", seconds=0.2)
    assert caught.value.code == "query_timeout"


def lanescope(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), **options)


def test_what_was_pruned_stays_out_when_its_log_is_read_again(filled):
    log = ClaudeCode().steps(5)
    filled.read(log.text())
    assert lanescope("store", "prune", "--before", "1d", "--store", filled.path).exit_code == 0
    log.clock = count(time.time() - START.timestamp())
    log.user("Go on.")
    report = filled.read(log.steps(2, first=5).text())
    assert (report.stored, report.pruned) == (2, 5)
    assert filled.one("SELECT count(*) FROM calls") == 2


def test_a_copy_stands_alone(filled, tmp_path):
    filled.send(span(1, chat(10)))
    copy = shutil.copytree(filled.path, tmp_path / "copy")
    filled.send(span(2, chat(10)))
    command = [
        need("duckdb"),
        "-init",
        copy / "views.sql",
        "-csv",
        "-noheader",
        "-c",
        "SELECT count(*) FROM calls",
    ]
    assert subprocess.check_output(command, stdin=subprocess.DEVNULL).strip() == b"1"
    connect(copy)
    assert duckdb.connect().execute(
        (copy / "views.sql").read_text() + "SELECT count(*) FROM calls"
    ).fetchall() == [(1,)]


def test_a_backup_taken_during_writes_is_whole_and_only_its_owner_can_read_it(filled, tmp_path):
    (filled.path / "models.toml").write_text("[prices.m]\ninput = 1\noutput = 1\n")
    filled.read(ClaudeCode().steps(3).text())
    writer = Filled(filled.path)
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [writer.read(ClaudeCode(f"s{n}").steps(3).text()) for n in range(2, 8)])
        result = lanescope("store", "backup", tmp_path / "copy", "--store", filled.path)
        writing.result()
    assert "Copied" in result.output
    shutil.rmtree(filled.path)
    copy = Filled(tmp_path / "copy")
    calls, itemised = copy.one("SELECT count(*), count(item_count) FROM calls")
    assert calls >= 3
    assert 3 * itemised == 2 * calls  # Nothing comes before each log's first call.
    assert health.check(copy.store) == []
    assert "m" in copy.store.models().prices
    assert "not empty" in lanescope("store", "backup", tmp_path / "copy", "--store", copy.path).output
    Ledger.open(f"sqlite:///{tmp_path}/spend.db").set_limit("a", tokens=1)
    assert [path.stat().st_mode & 0o077 for path in (copy.path, tmp_path / "spend.db")] == [0, 0]

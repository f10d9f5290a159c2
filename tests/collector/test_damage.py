"""Damage is seen, contained and repairable."""

import json
import os
import shutil
from datetime import timedelta

import pytest
from click.testing import CliRunner

from benchmarks import damage
from lanescope import LanescopeError
from lanescope_cli.main import main
from lanescope_collector import connect
from lanescope_collector.store import health, location, rewrite
from lanescope_collector.store.store import Store
from lanescope_collector.store.table import from_ms
from tests.dashboard.site import Site
from tests.servers import eventually, serving
from tests.traces import T0, Filled, chat, fetch, post, request, span


def command(filled, *arguments):
    return CliRunner().invoke(main, [*arguments, "--store", str(filled.path)])


def spans_file(filled, index):
    return filled.path / "spans" / filled.store.spans.snapshot()[1][index].name


def flip(path, place=200):
    data = bytearray(path.read_bytes())
    times = path.stat()
    data[place] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))  # As a failing disk would leave it.


def age(folder):
    for path in folder.rglob("*"):
        os.utime(path, (1.7e9, 1.7e9))


@pytest.fixture(scope="module")
def original(make_filled):
    filled = make_filled()
    for hour in range(3):
        filled.send(*(span(10 * hour + n, chat(2600), at=3600 * hour + n) for n in (1, 2)))
    return filled.path


@pytest.fixture
def three(original, tmp_path_factory):
    """Three commits of two spans, an hour apart."""
    return Filled(shutil.copytree(original, tmp_path_factory.mktemp("three"), dirs_exist_ok=True))


def test_random_damage_never_gives_a_wrong_figure_and_is_repaired(tmp_path):
    assert damage.run(tmp_path, range(6)).total() == 6


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(path.read_bytes()[:99]), os.remove, flip])
def test_a_damaged_span_file_is_named_and_a_repair_says_what_is_gone(three, harm):
    harm(path := spans_file(three, 1))
    for arguments in (["doctor"], ["sql", "SELECT count(*) FROM spans"], ["store", "check"]):
        failed = command(three, *arguments)
        assert failed.exit_code == 1
        assert "store_damaged" in failed.stderr
        assert path.name in failed.stderr
    assert (
        "Gone: 2 spans from 2026-09-21 15:13:21 to 2026-09-21 15:13:22 UTC."
        in command(three, "store", "repair").stdout
    )
    after = command(three, "cost")
    assert "4 calls" in after.stderr
    assert "figures leave out" in after.stderr
    assert command(three, "store", "check").exit_code == 0
    assert "Nothing is damaged" in command(three, "store", "repair").stdout


def test_a_running_collector_reports_damage_goes_on_and_takes_up_the_repair(three, tmp_path, monkeypatch):
    with (tmp_path / "log").open("w") as log, serving(three.path, stderr=log) as server:
        (path := spans_file(three, 1)).write_bytes(b"")
        assert path.name.encode() in eventually(
            lambda: (answer := fetch(f"{server.url}/healthz"))[0] == 503 and answer[1]
        )
        metrics = fetch(f"{server.url}/metrics")[1].decode()
        assert "lanescope_collector_damaged_files 1.0" in metrics
        assert path.name in metrics
        assert post(f"{server.url}/v1/traces", request(span(77, chat(5), at=3601.5)))[0] == 200
        page = Site(three.path, monkeypatch).open("cost")
        assert path.name in page
        assert "figures are incomplete" in page
        min((three.path / "spans/_delta_log").glob("*1.json")).write_bytes(b"")
        assert command(three, "store", "repair").exit_code == 0
        eventually(lambda: fetch(f"{server.url}/healthz")[0] == 200)
        assert post(f"{server.url}/v1/traces", request(span(78, chat(5))))[0] == 200
    assert path.name in (tmp_path / "log").read_text()
    assert three.one("SELECT count(*) FROM calls") == 6
    assert health.check(Store(three.path)) == []


def test_a_merge_does_not_launder_a_flipped_bit_and_retention_goes_on(three, monkeypatch):
    monkeypatch.setattr("lanescope_collector.store.inspector.LOCAL_BYTES", 0)
    monkeypatch.setattr(rewrite, "MIN_FILES", 2)
    flip(path := spans_file(three, 1))
    store = Store(three.path)
    with pytest.raises(LanescopeError, match=path.name):
        store.compact()
    with pytest.raises(LanescopeError, match=path.name):
        connect(three.path).rows("SELECT 1")
    store.compact()
    assert store.prune(from_ms(T0 // 10**6) + timedelta(minutes=1)) == 2
    assert path.name in health.check(store)[0]


def test_a_merged_file_is_recovered_from_its_sources(three, monkeypatch):
    monkeypatch.setattr(rewrite, "MIN_FILES", 2)
    three.store.compact()
    flip(spans_file(three, 0))
    age(three.path / "spans")
    Store(three.path).vacuum()
    assert "No span was lost" in command(three, "store", "repair").stdout
    assert three.one("SELECT count(*) FROM calls") == 6


@pytest.mark.parametrize("table", ["calls", "cache_calls", "items"])
def test_derived_data_is_made_again_by_itself(three, table):
    for harm in (
        lambda: [path.write_bytes(b"x") for path in (three.path / table).glob("*.parquet")],
        lambda: shutil.rmtree(three.path / table),
    ):
        harm()
        assert connect(three.path).rows("SELECT count(*) AS n FROM spans") == [{"n": 6}]
        assert "6 calls" in command(three, "cost").stderr
        assert command(three, "store", "check").exit_code == 0


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("kept", [0, 0.5, None])
def test_a_lost_commit_is_found_and_its_file_is_never_vacuumed(three, version, kept):
    entry = three.path / f"spans/_delta_log/{version:020}.json"
    entry.unlink() if kept is None else entry.write_bytes(
        entry.read_bytes()[: int(kept * entry.stat().st_size)]
    )
    age(three.path / "spans")
    command(three, "store", "prune", "--before", "2020-01-01", "--now")
    assert "_delta_log" in command(three, "store", "check").stderr
    assert command(three, "cost").exit_code == 1
    assert "No span was lost" in command(three, "store", "repair").stdout
    assert three.one("SELECT count(*) FROM calls") == 6


def test_a_file_in_no_commit_is_kept_and_taken_back_but_a_pruned_one_is_not(three, make_filled):
    other = make_filled()
    other.send(span(99, chat(1)))
    shutil.copy(spans_file(other, 0), three.path / "spans")
    assert "Removed 2 spans" in command(three, "store", "prune", "--after", "2026-09-21T16:00").stderr
    age(three.path / "spans")
    assert "alone holds 1 row" in command(three, "store", "check").stderr
    three.store.vacuum()
    assert "Took back 1 row" in command(three, "store", "repair").stdout
    assert three.one("SELECT count(*) FROM calls") == 5
    assert len(list((three.path / "spans").glob("*.parquet"))) == 3


def test_pruning_by_service_and_on_a_full_disk(three, monkeypatch):
    three.read(json.dumps(request(span(50, chat(7), at=3601))).replace('"app"', '"noisy"'))
    assert "Removed 1 span of noisy" in command(three, "store", "prune", "--service", "noisy").stderr
    assert three.rows("SELECT DISTINCT service FROM calls") == [("app",)]
    monkeypatch.setattr(location.Folder, "free_bytes", lambda self: 0)
    assert command(three, "store", "prune", "--before", "2026-09-21T15:13:21.5").exit_code == 0
    assert three.one("SELECT count(*) FROM calls") == 3
    assert len(list((three.path / "spans").glob("*.parquet"))) == 2
    assert not (three.path / location.SPARE).exists()

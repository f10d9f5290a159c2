import os
import subprocess
import time
from pathlib import Path

import pytest

import lanescope_collector.analysis
from benchmarks.durability import survive_kills
from lanescope import Policy
from lanescope_cli.demo.samples import fill
from lanescope_collector import analysis, connect
from lanescope_collector.analysis import Scope
from lanescope_collector.store.saved import saved_queries
from lanescope_collector.store.store import Store
from lanescope_collector.store.views import PUBLIC
from tests.builders import ROOT
from tests.dashboard.site import PAGES, Site
from tests.queries import comparable, dashboard_queries
from tests.servers import LANESCOPE, free_port, serving
from tests.traces import post, request, span

pytestmark = pytest.mark.cluster


@pytest.mark.long
def test_two_collectors_lose_nothing_through_kills_and_a_storage_restart(storage):
    with serving("s3://traces/outage") as bystander:

        def restart():
            with storage.down():
                assert post(f"{bystander.url}/v1/traces", request(span(1)))[0] == 503
            time.sleep(4)

        outcome = survive_kills("s3://traces/shared", kills=2, meanwhile=restart)
        assert post(f"{bystander.url}/v1/traces", request(span(2)))[0] == 200
    print(outcome)
    assert outcome["acknowledged"] > 0
    assert outcome["lost"] == 0
    assert outcome["stored_twice"] == 0


def test_a_wrong_bucket_key_or_engine_is_named_without_its_secret(storage):
    Store("s3://traces/named", create=True)
    attempts = [
        (["serve", "--store", "s3://absent/x"], {}, "'absent' does not exist"),
        (
            ["serve", "--store", "s3://traces/named"],
            {"AWS_SECRET_ACCESS_KEY": "hunter2"},
            "s3://traces/named",
        ),
        (
            ["doctor", "--store", "s3://traces/named", "--engine", f"trino://127.0.0.1:{free_port()}/a/b"],
            {},
            "cannot be reached",
        ),
        (
            ["doctor", "--store", "s3://traces/named", "--engine", "trino://u:hunter2@127.0.0.1:1/a/b"],
            {},
            "TRINO_PASSWORD",
        ),
    ]
    for arguments, settings, says in attempts:
        failed = subprocess.run(
            [*LANESCOPE, *arguments], env=os.environ | settings, capture_output=True, text=True, timeout=60
        )
        assert failed.returncode == 1
        assert says in failed.stderr
        assert "hunter2" not in failed.stderr


@pytest.mark.long
def test_trino_gives_the_same_rows_as_duckdb(storage, trino, monkeypatch):
    address = "s3://traces/demo"
    fill(Store(address, create=True))
    twice = [{"gen_ai.usage.input_tokens": 9, "gen_ai.usage.output_tokens": 1}] * 2
    with serving(address) as server:
        post(
            f"{server.url}/v1/traces",
            request(*[span(n + 1, each, parent=n, at=8 * 10**6) for n, each in enumerate(twice)]),
        )
    subprocess.run([*LANESCOPE, "store", "register", "--store", address, "--engine", trino], check=True)
    embedded = connect(address)
    distributed = connect(address, engine=trino)

    queries = dashboard_queries(embedded, monkeypatch)
    folder = Path(lanescope_collector.analysis.__file__).with_name("sql")
    for path in folder.glob("*.sql"):
        opening = path.read_text().partition("$")[0]
        assert any(opening in query for query in queries), path.name
    views = [
        f"SELECT * FROM {view}" + " WHERE service = 'support-assistant'" * (view == "decisions")
        for view in PUBLIC
    ]
    different = []
    for query in [*views, *saved_queries().values(), *queries]:
        try:
            assert comparable(distributed.rows(query)) == comparable(embedded.rows(query))
        except Exception as error:
            different.append(f"{query[:200]}\n{str(error)[:900]}")
    assert not different, "\n\n".join(different)

    policy = Policy.load(ROOT / "examples/support/v1.toml")
    scope = Scope(releases=("support-v1",))
    assert analysis.replay(distributed, policy, scope).reproduced == 160

    shown = Site(address, monkeypatch, trino)
    for name in PAGES:
        shown.open(
            name, **({"service": "support-assistant"} if name != "what_if" else {"target": "sim-coder"})
        )
        assert not shown.app.error, (name, shown.text())

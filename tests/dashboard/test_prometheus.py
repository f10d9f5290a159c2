import json
import os
import subprocess
import sys
import time
from urllib.parse import urlencode

from tests.builders import ROOT
from tests.servers import eventually, free_port, need, running, serving
from tests.traces import Filled, fetch

BOARD = ROOT / "dashboard/grafana/dashboards/lanescope.json"
VARIABLES = {"$release": ".*", "$model": ".*", "$service": ".*", "$__rate_interval": "1m"}
TOTALS = {
    "lanescope_allocations_total": "SELECT count(*) FROM allocations WHERE NOT superseded",
    "lanescope_allocation_errors_total": "SELECT count(error) FROM allocations",
    "lanescope_drops_total": "SELECT count(*) FROM drops WHERE NOT superseded",
    "lanescope_lane_starved_total": "SELECT count(*) FROM lane_usage WHERE starved",
    "lanescope_candidates_total": "SELECT count(*) FROM decisions",
    "lanescope_input_tokens_total": "SELECT sum(input_tokens) FROM calls",
    "lanescope_prefix_hit_tokens_total": "SELECT sum(prefix_hit_tokens) FROM calls",
    "lanescope_token_error_tokens_sum": "SELECT sum(abs(token_error)) FROM calls",
    "lanescope_budget_holds_total": "SELECT count(*) FROM spend",
}


def test_the_grafana_dashboard_is_current():
    assert (
        subprocess.check_output([sys.executable, BOARD.parent.parent / "generate.py"], text=True)
        == BOARD.read_text()
    )


def test_each_alert_has_a_case_that_passes():
    cases = ROOT / "tests/dashboard/alerts.yml"
    subprocess.run([need("promtool"), "test", "rules", cases], check=True)
    rules = (ROOT / "dashboard/prometheus/rules.yml").read_text()
    assert all(line.split()[-1] in cases.read_text() for line in rules.splitlines() if "- alert:" in line)


def test_prometheus_scrapes_a_gunicorn_application_and_the_collector(tmp_path):
    app_port = free_port()
    port = free_port()
    (tmp_path / "multiprocess").mkdir()

    def query(expression, endpoint="query"):
        status, body, _ = fetch(
            f"http://127.0.0.1:{port}/api/v1/{endpoint}?{urlencode({'query': expression})}"
        )
        return json.loads(body)["data"] if status == 200 else {"result": []}

    def has_values(expression):
        return any(each["value"][1] != "NaN" for each in query(expression)["result"])

    with serving(tmp_path / "store") as collector:
        targets = {
            "app": f"127.0.0.1:{app_port}",
            "lanescope-collector": collector.url.removeprefix("http://"),
        }
        jobs = [
            {"job_name": job, "static_configs": [{"targets": [target]}]} for job, target in targets.items()
        ]
        rules = [str(ROOT / "dashboard/prometheus/rules.yml")]
        (tmp_path / "p.yml").write_text(
            json.dumps({"global": {"scrape_interval": "1s"}, "rule_files": rules, "scrape_configs": jobs})
        )
        prometheus = [
            need("prometheus"),
            "--config.file=p.yml",
            "--storage.tsdb.path=data",
            "--enable-feature=exemplar-storage",
        ]
        gunicorn = [
            need("gunicorn"),
            "-w",
            "2",
            "-b",
            targets["app"],
            "tests.dashboard.application:application",
        ]
        settings = os.environ | {
            "PROMETHEUS_MULTIPROC_DIR": str(tmp_path / "multiprocess"),
            "COLLECTOR": collector.url,
        }
        with (
            running(gunicorn, app_port, cwd=ROOT, env=settings),
            running(
                [*prometheus, f"--web.listen-address=127.0.0.1:{port}"],
                port,
                cwd=tmp_path,
                stderr=subprocess.DEVNULL,
            ),
        ):
            eventually(lambda: len(query("up == 1")["result"]) == 2)
            for _ in range(30):
                assert fetch(f"http://{targets['app']}/work")[0] == 200
                time.sleep(0.15)
            filled = Filled(tmp_path / "store")
            eventually(lambda: filled.one("SELECT count(*) FROM allocations") == 60)
            panels = [panel for panel in json.loads(BOARD.read_text())["panels"] if panel["type"] != "row"]
            for job, target in targets.items():
                for metric, sql in TOTALS.items():
                    total = f'sum({metric}{{job="{job}"}}) == {filled.one(sql)} > 0'
                    eventually(lambda total=total: query(total)["result"], 15)
                for panel in panels:
                    expression = panel["targets"][0]["expr"].replace("$job", job)
                    for name, value in VARIABLES.items():
                        expression = expression.replace(name, value)
                    assert eventually(lambda expression=expression: has_values(expression), 20), panel[
                        "title"
                    ]
                    assert panel["options"]["legend"]["showLegend"]
                subprocess.run(
                    [need("promtool"), "check", "metrics"],
                    input=fetch(f"http://{target}/metrics")[1],
                    check=True,
                )
            trace_id = query("lanescope_lane_starved_total", "query_exemplars")[0]["exemplars"][0]["labels"][
                "trace_id"
            ]
            assert filled.one(f"SELECT starved FROM allocations WHERE trace_id = '{trace_id}'")

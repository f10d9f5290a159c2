import json
import sys

import msgspec
import pytest
from click.testing import CliRunner

from lanescope import Budgeter, Policy
from lanescope_cli.main import main
from lanescope_collector.analysis.whatif.policy_text import to_toml
from lanescope_collector.analysis.whatif.starter import starter_policy
from tests.agents.provider import provider
from tests.builders import ROOT, triage, triage_policy
from tests.traces import chat, request, span


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.toml").write_text(to_toml(triage_policy()))
    (tmp_path / "c.json").write_bytes(msgspec.json.encode(triage()))
    return lambda *arguments, **options: CliRunner().invoke(
        main, list(map(str, arguments)), catch_exceptions=False, **options
    )


@pytest.fixture
def on_demo(run, demo):
    return lambda *arguments: run(*arguments, "--store", demo.store.location.uri)


def test_allocate_then_verify(run, tmp_path):
    (tmp_path / "m.json").write_text(run("allocate", "p.toml", "c.json", "--exact").stdout)
    assert run("verify", "p.toml", "c.json", "m.json").stdout.startswith("verified")
    (tmp_path / "m.json").write_text((tmp_path / "m.json").read_text().replace("630", "631"))
    failed = run("verify", "p.toml", "c.json", "m.json")
    assert failed.exit_code == 1
    assert failed.stdout == ""
    assert "[manifest_mismatch]" in failed.stderr


@pytest.mark.parametrize("model", [["gpt-5"], ["claude-sonnet-4-5"], ["home-made", "--window", 2048]])
def test_init_writes_a_policy_that_fit_takes_as_it_is(run, model):
    assert run("init", "--model", *model).exit_code == 0
    assert (
        Budgeter(Policy.load("policy.toml"))
        .fit("Hello", system="Be brief.")
        .anthropic_messages()["max_tokens"]
        > 0
    )
    assert "exists" in run("init", "--model", *model).stderr


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["init", "--model", "home-made"], "--window"),
        (["allocate", "c.json", "p.toml"], "c.json"),
        (["ingest", "absent.json"], "absent.json does not exist"),
        (["ingest", "p.toml"], "p.toml:1: not valid JSON"),
        (["sql", "SELECT 1", "--store", "nowhere"], "no store at"),
        (["serve", "--host", "0.0.0.0"], "--insecure"),
        (["serve", "--http-port", "70000"], "--http-port"),
        (["doctor", "--since", "lately"], "neither an age"),
        (["replay", "p.toml", "--fail-if", "utility<nan"], "is not like"),
        (["budget", "set", "acme", "--tokens", "-5"], "invalid_amount"),
    ],
)
def test_bad_input_is_named_on_stderr(run, arguments, says):
    result = run(*arguments)
    assert result.exit_code
    assert says in result.stderr
    assert not result.stdout


def test_ingest_keeps_the_good_records_and_fails(run):
    good = json.dumps(request(span(1, chat(5, gen_ai__request__model="=1+1\x1b[2J"))))
    result = run("ingest", "-", input=f"oops\n{good}\n")
    assert result.exit_code == 1
    assert "standard input:1" in result.stderr
    assert "Stored 1 span; 1 rejected" in result.stderr
    query = "SELECT model, -input_tokens AS n FROM calls"
    assert run("sql", query, "--format", "csv").stdout.splitlines() == ["model,n", "'=1+1\x1b[2J,-5"]
    assert "\x1b" not in run("sql", query).stdout
    assert "The views are" in run("sql", "SELECT * FROM nope").stderr
    assert json.loads(run("store", "info", "--format", "json").stdout)[0]["spans"] == 1
    assert [
        run("store", *step).exit_code for step in (["check"], ["rebuild"], ["prune", "--before", "1s"])
    ] == [0, 0, 0]
    assert run("sql", "SELECT * FROM spans", "--format", "json").stdout == "[]\n"


@pytest.mark.parametrize("form", ["table", "json", "csv"])
@pytest.mark.parametrize(
    ("command", "shows"),
    [
        (["sql", "drops_by_reason"], "lane_budget"),
        (["doctor", "--service", "sim-search"], "lane_starvation"),
        (["token-error"], "smollm2"),
        (["reserves"], "protocol"),
        (["cache"], "item_changed"),
        (["compare", "support-v1", "support-v2"], "score:right_article_sent"),
        (["scores"], "thumbs_up"),
    ],
)
def test_each_report_in_each_format(on_demo, command, shows, form):
    result = on_demo(*command, "--format", form)
    assert result.exit_code == 0
    assert shows in result.stdout
    assert form != "json" or isinstance(json.loads(result.stdout)[0], dict)


def test_doctor_leads_to_explain_and_gates_ci(on_demo):
    only = ["--release", "support-v1"]
    first = json.loads(on_demo("doctor", *only, "--format", "json").stdout)[0]
    assert "verified" in on_demo("explain", first["examples"][0]).stdout
    assert "never offered" in on_demo("explain", first["examples"][0], "--candidate", "absent").stdout
    codes = [
        on_demo("doctor", *only, "--fail-on", level).exit_code
        for level in ("critical", "info", "lane_starvation")
    ]
    assert codes == [0, 3, 3]


def test_tune_writes_a_policy_that_passes_a_replay_gate(on_demo):
    only = ["--release", "support-v1"]
    assert "On the later traffic" in on_demo("tune", *only, "--output", "tuned.toml").stdout
    gates = ["--fail-if", "starved_rate>0.5", "--fail-if", "utility<before"]
    codes = [
        on_demo("replay", path, *only, *gates).exit_code
        for path in ("tuned.toml", ROOT / "examples/support/v1.toml")
    ]
    assert codes == [0, 3]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["tune", "--release", "support-v1", "--keep", "lanes.memroy"], "matches no policy key"),
        (["tune", "--release", "support-v1", "--risk", "nan"], "risk"),
        (["explain", "0" * 16, "--candidate", "system", "--export", "case"], "only one of"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(on_demo, arguments, says):
    result = on_demo(*arguments)
    assert result.exit_code
    assert says in result.stderr
    assert not result.stdout


def test_csv_has_its_header_when_there_is_no_finding(on_demo):
    assert on_demo("doctor", "--until", "2001-01-01", "--format", "csv").stdout.startswith("kind,subject,")


def test_a_time_with_an_offset_is_reported_in_utc(run, filled):
    result = run("store", "prune", "--before", "2026-01-31T09:00+02:00", "--store", filled.path)
    assert "2026-01-31 07:00 UTC" in result.stderr


def test_budget_set_keeps_the_period(run):
    run("budget", "set", "acme", "--usd", "2.50", "--period", "day")
    run("budget", "set", "acme", "--usd", "3.10")
    (row,) = json.loads(run("budget", "show", "--format", "json").stdout)
    assert row["tenant"] == "acme"
    assert row["period"] == "day"
    assert row["available"] == "3.1"


def test_the_example_agent_runs_a_hundred_steps_within_its_window_and_its_budget(tmp_path):
    import subprocess

    (tmp_path / "policy.toml").write_text(starter_policy("gpt-4o", 20_000))
    (tmp_path / "notes.txt").write_text("some words " * 400)
    with provider(steps=999, window=20_000, path="notes.txt") as server:
        command = [
            sys.executable,
            ROOT / "examples/agent_loop.py",
            "--base-url",
            server.url,
            "--model",
            "gpt-4o",
        ]
        assert "step 100:" in subprocess.check_output(command, text=True, cwd=tmp_path)
        assert "Cleared to save room" in str(server.requests[-1])
        assert "exhausted" in subprocess.check_output([*command, "--tokens", "9000"], text=True, cwd=tmp_path)


def test_the_examples_run_against_a_real_server(base_url, tmp_path, filled):
    import subprocess

    url = ["--base-url", f"{base_url}/v1"]
    (tmp_path / "policy.toml").write_text(
        starter_policy("small", 2048, output=0).replace("output = 256", "output = 8")
    )
    agent = subprocess.check_output(
        [sys.executable, ROOT / "examples/agent_loop.py", *url], text=True, cwd=tmp_path
    )
    assert "step 1" in agent
    assert "completed" in agent
    short = [
        "--policy",
        ROOT / "examples/support/v2.toml",
        "--conversations",
        "1",
        "--turns",
        "2",
        "--record",
        tmp_path / "t.jsonl",
    ]
    subprocess.run([sys.executable, ROOT / "examples/support/assistant.py", *url, *short], check=True)
    filled.read((tmp_path / "t.jsonl").read_bytes())
    assert filled.one("SELECT count(*) FROM calls WHERE input_tokens = preflight_tokens") == 2


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["doctor", "--service", "sim-serach"], "It has: sim-agent, sim-coder, sim-copilot, sim-fixer"),
        (["doctor", "--since", "1h", "--until", "2h"], "ends before it starts"),
        (["doctor", "--until", "2001-01-01", "--fail-on", "warning"], "no traffic to judge"),
        (["compare", "support-v1", "v2"], "support-v1, support-v2"),
    ],
)
def test_filters_that_match_nothing_do_not_pass_for_healthy_traffic(on_demo, arguments, says):
    failed = on_demo(*arguments)
    assert failed.exit_code == 1
    assert says in failed.stderr


def test_a_wrong_lane_key_is_placed_in_its_lane(run, tmp_path):
    document = triage_policy().to_dict()
    document["lanes"]["memory"]["evicton_step"] = 1
    (tmp_path / "p.json").write_text(json.dumps(document))
    assert "`evicton_step` - at `lanes.memory`" in run("allocate", "p.json", "c.json").stderr


def test_a_file_of_the_wrong_shape_does_not_flood_the_terminal(run):
    failed = run("ingest", "-", input='{"wrong": 1}\n' * 50)
    assert failed.stderr.count("not a shape") == 1
    assert "50 rejected" in failed.stderr

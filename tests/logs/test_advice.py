"""What an agent's user is told: settings, names, local days, projects, a team's collector and the report."""

import json
import os
import subprocess

import pytest
from click.testing import CliRunner

from lanescope_cli.main import main
from lanescope_collector import analysis
from lanescope_collector.analysis import AgentSettings, Scope
from lanescope_collector.ingest.logs.lookup import Names, SessionNames
from lanescope_collector.ingest.logs.projects import repository_of
from tests.builders import reference
from tests.logs.writers import ClaudeCode, Codex, result, use
from tests.servers import LANESCOPE, eventually, free_port, running, serving

SESSION = "0276a600-1111-2222-3333-444444444444"
TITLE = "CANARY <b>title</b> \x1b[31m"
DAY = 86_400


@pytest.fixture
def run(filled):
    def invoke(*arguments, status=0):
        done = CliRunner().invoke(main, [*map(str, arguments), "--store", str(filled.path)])
        assert done.exit_code == status, done.output
        return done

    return invoke


def session(name=SESSION, steps=3, size=900, **options):
    log = ClaudeCode(name, **options)
    log.user("Task")
    return log.steps(steps, size=size)


def named_session():
    log = ClaudeCode(SESSION, gitBranch="CANARY-branch", cwd="/home/CANARY/shop")
    log.user("CANARY question")
    log.answer(
        "m1",
        20_000,
        use("toolu_1", file_path="/src/CANARY.py"),
        use("toolu_2", "Bash", command="CANARY --all"),
    )
    log.user(result("toolu_1", "x" * 9000), result("toolu_2", "y"))
    log.answer("m2", 23_100)
    log.lines.append({"type": "ai-title", "aiTitle": TITLE, "sessionId": SESSION})
    return log.text()


def test_compacting_sooner_costs_what_a_hand_calculation_gives(filled):
    # Each step adds 10,090 tokens to a start of 20,000, under a perfect cache.
    filled.read(session(steps=18, size=30_000).text())
    replayed = analysis.replay(filled.reader, AgentSettings(compact_at=100_000))
    sizes = [20_000 + 10_090 * step for step in range(8)]
    restarted = [40_000 + 10_090 * step for step in range(6)]
    expected = 0
    for stretch, is_compacted in ((sizes, True), (restarted, True), (restarted[:4], False)):
        prompts = [*stretch, stretch[-1] + 10_090] if is_compacted else stretch
        expected += 3.75 * prompts[-1] + 0.3 * sum(prompts[:-1]) + 15 * 3000 * is_compacted
    assert replayed.after["added_compactions"] == 2
    assert replayed.after["input_cost_usd"] == pytest.approx(expected / 1e6, rel=0.01)


def test_settings_that_never_apply_change_nothing(filled):
    filled.read(session(steps=18, size=30_000).text())
    replayed = analysis.replay(filled.reader, AgentSettings(compact_at=900_000, max_result_tokens=50_000))
    assert (replayed.changed, replayed.saving_usd) == (0, pytest.approx(0))


def test_subagents_have_a_lifetime_of_their_own(filled):
    filled.read(session(steps=10).text())
    filled.read(session("other-session", steps=10, start=DAY, isSidechain=True, agentId="a").text())

    def saving(**lifetimes):
        return analysis.replay(filled.reader, AgentSettings(**lifetimes)).saving_usd

    both = saving(cache_lifetime="1h", subagent_cache_lifetime="1h")
    assert saving(cache_lifetime="1h") == pytest.approx(both / 2)
    assert saving(subagent_cache_lifetime="1h") == pytest.approx(both / 2)
    assert both < 0


def test_doctor_tune_and_replay_give_one_saving_and_the_line_to_paste(filled, run):
    filled.read(session(steps=150, size=3000).text())
    first, *_ = analysis.doctor(filled.reader)
    assert first.kind == "late_compaction"
    assert "CLAUDE_CODE_AUTO_COMPACT_WINDOW=133000" in first.remedy
    replayed = run("replay", "--compact-at", 100_000, "--format", "json")
    assert json.loads(replayed.stdout)["saving_usd"] == pytest.approx(first.cost_usd, abs=1e-6)
    assert first.remedy in replayed.stderr
    assert first.message in run("tune").stderr
    assert "upper bound" in run("replay", "--max-result-tokens", 500).stdout
    assert "no setting with that value" in run("replay", "--compact-at", 50_000).stdout
    run("replay", status=2)


def test_long_results_save_at_most_what_their_replay_does(filled):
    filled.read(session(steps=25, size=90_000).text())
    (finding,) = [each for each in analysis.doctor(filled.reader) if each.kind == "long_results"]
    cap = AgentSettings(max_result_tokens=finding.evidence["max_result_tokens"])
    assert finding.cost_usd == pytest.approx(analysis.replay(filled.reader, cap).saving_usd, abs=1e-6)
    assert "at most" in finding.message


def test_a_large_fixed_start_is_priced(filled):
    log = ClaudeCode()
    log.user("Task")
    filled.read(log.steps(25, start=60_000).text())
    (finding,) = [each for each in analysis.doctor(filled.reader) if each.kind == "large_fixed_start"]
    assert finding.cost_usd == pytest.approx(
        filled.one("SELECT cost_usd FROM items WHERE kind = 'unseen'"), abs=1e-6
    )
    assert "/context" in finding.remedy


def test_compacting_real_sessions_at_200_000_saves_two_fifths(filled, run):
    run("ingest", reference("recent_logs/claude_code"))
    filled.reader.refresh()
    replayed = analysis.replay(
        filled.reader, AgentSettings(compact_at=200_000), Scope(services=("claude-code",))
    )
    assert replayed.share(replayed.saving_usd) == pytest.approx(0.42, abs=0.05)


def test_periods_and_versions_are_compared_by_conversation(run, tmp_path):
    for number in range(40):
        later = number >= 20
        steps = (6 if later else 2) + number % 2
        log = session(f"s{number}", steps, start=number * DAY, version="2.1" if later else "2.0")
        (tmp_path / f"s{number}.jsonl").write_text(log.text())
    run("ingest", tmp_path)
    for flags in (["--at", "2026-02-21"], ["--by", "version"], ["2.0", "2.1", "--by", "version"]):
        compared = run("compare", *flags, "--format", "json")
        rows = {row["figure"]: row for row in json.loads(compared.stdout)}
        calls = rows["calls_per_conversation"]
        assert (calls["first"], calls["second"], calls["verdict"]) == (2.5, 6.5, "higher")
        assert "no controlled test" in compared.stderr
    assert "before and after" in run("compare", "--at", "2020-01-01", status=1).stderr
    run("compare", "2.0", status=2)


def test_names_are_shown_from_the_log_and_stored_nowhere(filled, run, tmp_path, caplog):
    path = tmp_path / f"{SESSION}.jsonl"
    path.write_text(named_session())
    run("ingest", path)
    logs = ("--logs", tmp_path)
    assert "/src/CANARY.py" in run("cost", "--by", "file", *logs).stdout
    assert "CANARY <b>title</b> ?[31m (on CANARY-branch)" in run("explain", SESSION[:8], *logs).stdout
    assert "toolu_2: CANARY --all" in run("explain", " toolu_2 ", *logs).stdout
    report = tmp_path / "out/report.html"
    report.parent.mkdir()
    run("report", "--output", report, *logs)
    assert "CANARY" not in report.read_text()
    run("report", "--output", report, "--names", *logs)
    assert "/src/CANARY.py" in report.read_text()
    assert "CANARY" not in filled.stored_text() + caplog.text
    path.unlink()
    assert "toolu_1" in run("cost", "--by", "file", *logs).stdout


def test_codex_names_and_damaged_logs(tmp_path):
    log = Codex(SESSION, git={"branch": "main"})
    log.say("user", "Fix   the\ntests")
    log.item(type="function_call", call_id="c1", name="shell", arguments='{"command": ["ls", "-l"]}')
    (tmp_path / f"rollout-{SESSION}.jsonl").write_text(
        '{"type": "summary", "payload": 3}\n{torn\n' + log.text()
    )
    (tmp_path / "damaged-session.jsonl.gz").write_bytes(b"\x1f\x8bnot gzip")
    names = Names([tmp_path])
    assert names.session(SESSION) == SessionNames(title="Fix the tests", branch="main")
    assert names.tool_call(SESSION, "c1") == "ls -l"
    assert names.session("damaged-session") == SessionNames()


def test_days_are_local_and_in_order_of_time(filled, run):
    # These begin at 00:00 UTC on Sunday 1 February, and at 09:00 UTC on the Monday.
    filled.read(session("a-session", 2).text())
    filled.read(session("b-session", 5, start=DAY + 9 * 3600).text())

    def calls(by, zone, *flags):
        rows = json.loads(run("cost", "--by", by, "--timezone", zone, "--format", "json", *flags).stdout)
        return [(row[by], row["calls"]) for row in rows]

    assert calls("day", "UTC") == [("2026-02-01", 2), ("2026-02-02", 5)]
    assert calls("day", "america/los_angeles") == [("2026-01-31", 2), ("2026-02-02", 5)]
    assert calls("week", "UTC") == [("2026-01-26", 2), ("2026-02-02", 5)]
    assert calls("month", "America/Los_Angeles") == [("2026-01", 2), ("2026-02", 5)]
    assert calls("month", "America/Los_Angeles", "--since", "2026-02-01") == [("2026-02", 5)]
    assert calls("day", "Asia/Kathmandu", "--since", "today") == []
    table = run("cost", "--by", "week", "--timezone", "Asia/Tokyo")
    assert table.stdout.splitlines()[-1].split()[:2] == ["total", "7"]
    assert "Asia/Tokyo" in table.stderr
    assert "16:00:00 PST" in run("explain", "a-session", "--timezone", "America/Los_Angeles").stdout.replace(
        ":02 ", ":00 "
    )
    run("cost", "--timezone", "Mars/Olympus", status=2)


def test_a_session_costs_what_its_subagents_do_too(filled):
    filled.read(session().text())
    helper = ClaudeCode(SESSION, start=50, isSidechain=True, agentId="a")
    helper.user("Look")
    helper.answer("sub", 5000)
    filled.read(helper.text())
    (row,) = analysis.cost(filled.reader, by="conversation")
    assert (row["conversation"], row["calls"]) == (SESSION, 4)


def test_folders_with_one_name_stay_apart_and_worktrees_join_their_repository(filled, tmp_path):
    (tmp_path / "fix").mkdir()
    (tmp_path / "fix/.git").write_text("gitdir: /srv/a/api/.git/worktrees/fix\n")
    folders = [
        "/srv/a/api",
        "/srv/b/api",
        "/srv/a/api/.claude/worktrees/x",
        str(tmp_path / "fix"),
        "/srv/b/api/",
    ]
    for number, folder in enumerate(folders):
        filled.read(session(f"s{number}", 1, start=100 * number, cwd=folder).text())
    first, second, *rest = [task for (task,) in filled.rows("SELECT task FROM calls ORDER BY time")]
    assert first == "api"
    assert second.startswith("api-")
    assert rest == [first, first, second]
    assert repository_of("C:\\code\\api.worktrees\\fix") == "C:/code/api"
    assert "/srv/" not in filled.stored_text()


def test_ingest_names_a_tenant(filled, run, tmp_path):
    (tmp_path / "log.jsonl").write_text(session().text())
    run("ingest", tmp_path / "log.jsonl", "--tenant", "ada")
    assert filled.one("SELECT DISTINCT tenant FROM calls") == "ada"


def test_a_persons_calls_reach_the_team_once_after_time_offline(make_filled, tmp_path):
    team = make_filled()
    local = make_filled()
    logs = tmp_path / "logs"
    logs.mkdir()
    (logs / "a.jsonl").write_text(named_session())
    port = free_port()
    command = [*LANESCOPE, "watch", logs, "--collector", f"http://127.0.0.1:{port}", "--tenant", "ada"]
    said = tmp_path / "said"

    def watching(home):
        environment = {
            "HOME": str(tmp_path / home),
            "PATH": os.environ["PATH"],
            "OTEL_EXPORTER_OTLP_TIMEOUT": "1",
        }
        return running(list(map(str, command)), env=environment, stderr=said.open("w"))

    with watching("home"):
        eventually(lambda: "is not taking calls" in said.read_text())
    with serving(team.path, http=port, stderr=subprocess.DEVNULL):
        with watching("home"):
            eventually(lambda: team.one("SELECT count(*) FROM calls") == 2)
            (logs / "b.jsonl").write_text(session("second", 4, start=500).text())
            eventually(lambda: team.one("SELECT count(*) FROM calls") == 6)
        # A machine that has lost its record of what it sent sends it all again.
        with watching("new-home"):
            eventually(lambda: "Sent 6 spans" in said.read_text())
    for path in sorted(logs.iterdir()):
        local.read(path.read_text())
    query = "SELECT call_id, time, task, conversation, dialect, cost_usd, item_count, unseen_tokens FROM calls ORDER BY time"
    assert team.rows(query) == local.rows(query)
    assert team.one("SELECT DISTINCT tenant FROM calls") == "ada"
    assert "CANARY" not in team.stored_text()


def test_a_report_stands_alone_and_keeps_text_as_text(demo, filled, run, tmp_path):
    path = tmp_path / "report.html"
    arguments = [
        "report",
        "--store",
        demo.store.location.uri,
        "--output",
        str(path),
        "--service",
        "sim-search",
    ]
    assert CliRunner().invoke(main, arguments).exit_code == 0
    page = path.read_text()
    for words in (
        "Simulated data: sim-search",
        "Prefix hit rate",
        "Raise lanes.evidence.max_tokens",
        "By day",
    ):
        assert words in page
    assert not any(mark in page for mark in ("://", "<script", "src="))

    filled.read(session("<script>alert(1)</script>").text())
    filled.read(session("second", start=500).text())
    run("report", "--output", path)
    assert "&lt;script&gt;" in path.read_text()
    path.write_text("My notes")
    run("report", "--output", path, status=1)
    run("report", "--output", tmp_path / "empty.html", "--since", "today", status=1)

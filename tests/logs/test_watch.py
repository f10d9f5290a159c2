import gzip
import io
import json
import os
import subprocess

import pytest
import zstandard
from click.testing import CliRunner

from lanescope.prompts.digests import Digester
from lanescope_cli.main import main
from lanescope_collector import connect, workers
from lanescope_collector.ingest.logs import read_ahead
from lanescope_collector.ingest.logs.following import Follower
from lanescope_collector.ingest.logs.lines import Log, recognise
from lanescope_collector.ingest.rows import IngestSettings
from tests.logs.writers import ClaudeCode, Codex, Pi, one_of_each, result, text, use
from tests.servers import eventually, serving
from tests.traces import chat, request, span

CALLS = "SELECT count(*) FROM calls"


def with_canaries():
    claude = ClaudeCode(cwd="/home/CANARY/shop", gitBranch="CANARY", slug="CANARY")
    claude.user("CANARY")
    claude.answer(
        "m1", 900, text("CANARY"), use("t1", file_path="/CANARY"), {"type": "CANARY 1", "x": "CANARY"}
    )
    claude.user(result("t1", "CANARY"))
    claude.line("CANARY two")
    claude.answer("m2", 1000)
    codex = Codex("c1", git={"branch": "CANARY"})
    codex.say("user", "CANARY")
    codex.count(900, 900)
    pi = Pi()
    pi.user("CANARY")
    pi.answer(900, stop="error", errorMessage="CANARY")
    return claude.text() + '{"torn": "CANARY\n', codex.text(), pi.text()


def test_watch_finds_the_usual_folders_follows_them_and_keeps_no_text(filled, tmp_path):
    folders = [".claude/projects/-home-shop", ".codex/sessions/2026/02/01", ".pi/agent/sessions/--shop--"]
    home = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    with serving(filled.path, command="watch", env=home, stderr=subprocess.PIPE, text=True) as server:
        for folder, log in zip(folders, with_canaries(), strict=True):
            (tmp_path / folder).mkdir(parents=True)
            (tmp_path / folder / "log.jsonl").write_text(log)
        eventually(lambda: filled.one("SELECT count(item_count) FROM calls") == 4)
    said = server.process.stderr.read()
    assert all(
        str(tmp_path / folder) in said
        for folder in (".claude/projects", ".codex/sessions", ".pi/agent/sessions")
    )
    assert "Found no logs" in said
    assert said.count("torn") == 1
    assert "CANARY" not in said + filled.stored_text()
    assert str(tmp_path / ".claude") not in filled.stored_text()


def test_logs_read_on_several_cores_give_the_same_store(make_filled, tmp_path, monkeypatch):
    long = ClaudeCode()
    long.user("Task")
    for name, log in enumerate([*with_canaries()[1:], long.steps(700, size=9).text() + "{torn\n", "{}"]):
        (tmp_path / f"{name}.jsonl").write_text(log)
        os.utime(tmp_path / f"{name}.jsonl", (0, 0))

    def stored():
        report = Follower((filled := make_filled()).store, IngestSettings(), [tmp_path]).poll()
        return report, [filled.rows(f"FROM {table} ORDER BY ALL") for table in ("_spans", "_nodes")]

    alone = stored()
    monkeypatch.setattr(read_ahead, "PARALLEL_FROM_BYTES", 0)
    monkeypatch.setattr(workers, "cores", lambda: 2)
    monkeypatch.setattr(Log, "read", None)
    assert stored() == alone
    assert alone[0].stored == 702
    assert len(alone[0].notices) == len(alone[0].skipped_files) == 1


def test_only_what_is_new_is_read(filled, tmp_path, monkeypatch):
    log = ClaudeCode()
    path = tmp_path / "log.jsonl"
    fed = []
    log.user("Task")
    whole = log.steps(6).text()
    feed = Log._feed
    monkeypatch.setattr(Log, "_feed", lambda self, line: fed.append(line["uuid"]) or feed(self, line))
    follower = Follower(filled.store, IngestSettings(), [tmp_path])
    for end in (len(whole) // 3, len(whole) // 2, len(whole) - 1, len(whole)):
        path.write_text(whole[:end])
        assert follower.poll().notices == []
    assert fed == [line["uuid"] for line in log.lines]
    assert filled.one(CALLS) == 6

    restarted = Follower(filled.store, IngestSettings(), [tmp_path])
    assert restarted.poll().files == {}
    assert restarted.unchanged_logs == 1
    assert len(fed) == len(log.lines)

    rewritten = ClaudeCode("s2")
    rewritten.user("Another task")
    path.write_text(rewritten.steps(9).text())
    assert follower.poll().stored == 9


def test_what_could_not_be_stored_is_read_again(filled, tmp_path, monkeypatch):
    (tmp_path / "log.jsonl").write_text(ClaudeCode().steps(3).text())
    follower = Follower(filled.store, IngestSettings(), [tmp_path])
    with monkeypatch.context() as full, pytest.raises(Exception, match="free"):
        full.setattr("lanescope_collector.store.store.MIN_FREE_BYTES", 2**62)
        follower.poll()
    assert follower.poll().stored == 3


def test_ingest_counts_the_calls_of_each_kind_of_file_and_passes_over_the_rest(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    claude, codex, pi = (each.encode() for each in with_canaries())
    (logs / "a.jsonl.gz").write_bytes(gzip.compress(claude))
    (logs / "b.jsonl.zst").write_bytes(zstandard.compress(codex))
    (logs / "c.jsonl").write_bytes(b"\xef\xbb\xbf\r\n" + pi.replace(b"\n", b"\r\n\r\n"))
    (logs / "traces.json").write_text(json.dumps(request(span(1, chat(5)), span(2, chat(5), parent=1))))
    (logs / "settings.json").write_text('{"theme": "dark"}')
    (logs / "debug.log").write_text("started\n")
    ran = CliRunner().invoke(main, ["ingest", str(logs), "--store", str(tmp_path / "store")])
    counts = [
        "Claude Code: 2 model calls",
        "Codex: 1 model call ",
        "pi: 1 model call ",
        "Traces: 1 model call ",
    ]
    assert ran.exit_code == 0
    assert all(each in ran.stderr for each in [*counts, "Skipped 2 other files"])
    assert connect(tmp_path / "store").rows("SELECT count(*) AS calls FROM calls") == [{"calls": 5}]


def test_a_compressed_log_that_was_cut_short_keeps_its_start(filled):
    packed = gzip.compress(ClaudeCode().steps(3000, size=30).text().encode())
    report = filled.read(packed[: len(packed) // 2])
    assert "cut short" in report.problems[0]
    assert 1000 < filled.one(CALLS) < 2000


@pytest.mark.parametrize("name", one_of_each())
def test_a_log_reads_the_same_however_it_was_saved(name):
    def calls(data):
        reading = Log(recognise(data), Digester()).read(io.BytesIO(data))
        assert not reading.bad_lines
        return [(call.key, call.start_ns, call.record, call.tip.id) for call in reading.calls]

    clean = one_of_each()[name]
    assert len(calls(clean)) == 2
    for saved in (
        b"\xef\xbb\xbf" + clean,
        clean.replace(b"\n", b"\r\n"),
        b"\n \n" + clean.replace(b"\n", b"\n\t\n"),
        clean.rstrip(),
    ):
        assert calls(saved) == calls(clean)

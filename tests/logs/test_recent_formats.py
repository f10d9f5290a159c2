"""What agents' logs have come to hold: attachments, kept messages, cut outputs, continued logs, edits and side calls."""

import json

import pytest
from click.testing import CliRunner

from lanescope_cli.main import main
from lanescope_collector import analysis
from lanescope_collector.ingest.logs.following import Follower, usual_folders
from lanescope_collector.ingest.rows import IngestSettings
from tests.builders import reference, starter
from tests.logs.writers import ClaudeCode, Codex, Pi, result, text, use
from tests.traces import Filled


def ingest(path, filled):
    ingested = CliRunner().invoke(main, ["ingest", str(path), "--store", str(filled.path)])
    assert "warning" not in ingested.output
    assert ingested.exit_code == 0


def test_recent_real_logs_add_up_replay_to_their_bill_and_raise_no_false_misses(tmp_path):
    logs = reference("recent_logs")
    filled = Filled(tmp_path / "store")
    ingest(logs, filled)
    for folder, expected in json.loads((logs / "expected.json").read_text()).items():
        service = folder.replace("_", "-")
        for column, total in expected.items():
            figure = {"calls": "count(*)", "subagent_calls": "count(agent)"}.get(column, f"sum({column})")
            assert filled.one(f"SELECT {figure} FROM calls WHERE service = '{service}'") == pytest.approx(
                total, abs=1e-4
            )
        replayed = analysis.replay(
            filled.reader, starter(window=2 * 10**6), analysis.Scope(services=(service,))
        )
        bill = filled.one(f"SELECT sum(input_cost_usd) FROM calls WHERE service = '{service}'")
        assert replayed.before["input_cost_usd"] == pytest.approx(bill, rel=0.02)
    whole, blamed = filled.one(
        """SELECT count(*), count(cause) FROM (
            SELECT *, lag(input_tokens) OVER (PARTITION BY conversation ORDER BY start_ns) AS before FROM calls
        ) AS c LEFT JOIN cache_misses USING (call_id)
        WHERE c.cache_read_tokens >= before - if(c.model = 'gpt-5.5', 512, 128)"""
    )
    assert whole > 3500
    assert blamed < 0.002 * whole
    pending = "FROM cache_misses m JOIN calls b ON b.call_id = m.baseline_id WHERE cause = 'write_pending'"
    assert filled.one(f"SELECT count(*) {pending} AND b.conversation = m.conversation") == 0


def kinds_of_last(filled):
    return [item.kind for item in filled.prompts()[-1]]


@pytest.mark.parametrize("form", ["preservedMessages", "preservedSegment"])
@pytest.mark.parametrize("parent", ["summary", "tail"])
def test_claude_codes_attachments_and_kept_messages_are_items(filled, form, parent):
    log = ClaudeCode()
    log.user("Go.")
    log.line("attachment", attachment={"type": "skill_listing", "content": "- review: Reviews. " * 200})
    log.line("attachment", attachment={"type": "command_permissions", "allowedTools": []})
    log.line("bridge-session")
    head = log.answer("a", 20_000, use("t1"))
    tail = log.user(result("t1", "Contents."))
    kept = {
        "anchorUuid": f"s1-{len(log.lines) + 1}",
        "headUuid": head,
        "tailUuid": tail,
        "uuids": [head, tail],
    }
    log.line("system", parent=None, subtype="compact_boundary", compactMetadata={form: kept})
    summary = log.user("So far.", isCompactSummary=True)
    log.answer("b", 19_000, parent=summary if parent == "summary" else tail)
    assert filled.read(log.text()).notices == []
    assert kinds_of_last(filled) == ["compaction", "tool_call", "tool_result"]
    assert filled.one("SELECT tokens FROM items WHERE kind = 'system' AND tool = 'skills'") > 1000


@pytest.mark.parametrize("own_limit", [False, True])
def test_codexs_output_is_as_the_model_got_it_and_an_overflow_is_a_call(filled, own_limit):
    log = Codex("t1")
    log.line(
        "turn_context",
        model="gpt-5",
        truncation_policy={"mode": "tokens", "limit": 10**6 if own_limit else 10_000},
    )
    log.say("user", "Go.")
    log.item(type="function_call", call_id="c1", name="shell", arguments="{}")
    log.item(type="function_call_output", call_id="c1", output="word" * 100_000)
    if own_limit:
        log.lines[-1]["metadata"] = {"fallback_token_limit_override": 12_000}
    log.count(5000, 5000)
    log.say("assistant", "Done.")
    log.count(22_050, 17_050)
    log.line("retained_context")
    log.say("user", "More.")
    log.line("event_msg", type="task_complete", error={"codex_error_info": "context_window_exceeded"})
    assert filled.read(log.text()).notices == []
    assert filled.one("SELECT tokens FROM items WHERE kind = 'tool_result'") == pytest.approx(
        12_000, rel=0.01
    )
    assert filled.rows("SELECT error FROM calls ORDER BY start_ns") == [
        (None,),
        (None,),
        ("context_overflow",),
    ]


def test_a_codex_log_that_continues_another_has_its_items(filled, tmp_path):
    first = Codex("thread-one")
    first.say("user", "Go.")
    first.say("assistant", "Done.")
    first.count(5000, 5000)
    base = {"thread_id": "thread-one", "end_byte_offset": len(first.text())}
    first.say("user", "This turn is reverted.")
    second = Codex("thread-two", start=100, history_base=base)
    second.say("user", "Again.")
    second.say("assistant", "Done again.")
    second.count(10_100, 5100)
    for day, name, log in (("01", "thread-one", first), ("02", "thread-two", second)):
        (tmp_path / "sessions" / day).mkdir(parents=True)
        (tmp_path / "sessions" / day / f"rollout-2026-{name}.jsonl").write_text(log.text())
    ingest(tmp_path / "sessions", filled)
    assert kinds_of_last(filled) == ["system", "user", "assistant", "user"]
    assert filled.one("SELECT count(*) FROM calls") == 2


def test_pis_side_calls_edits_and_instructions_count(filled):
    usage = {"input": 1000, "output": 10, "cacheRead": 0, "cacheWrite": 0}
    log = Pi()
    tools = [{"name": "read", "description": "Reads.", "parameters": {}}]
    log.line(
        "message",
        message={"role": "system", "content": "", "sections": {"rules": "Be brief."}, "toolsAdded": tools},
    )
    first = log.user("Go. " * 100)
    log.answer(1000)
    second = log.user("Secret.")
    log.line(
        "message",
        message={"role": "toolResult", "toolCallId": "c", "content": [text("Found.")], "usage": usage},
    )
    log.line("usage", provider="anthropic", model="claude-sonnet-4-5", usage=usage)
    log.lines[-1]["kind"] = "cache_warm"
    log.line("usage", provider="anthropic", model="claude-sonnet-4-5", usage=usage)
    log.lines[-1]["kind"] = "cache_warm"
    log.line("context_edit", targetId=first, replacement={"content": "Go."})
    log.line("context_edit", targetId=second, replacement=None)
    log.answer(1000)
    assert filled.read(log.text()).notices == []
    assert kinds_of_last(filled) == ["tool_schema", "system", "user", "assistant", "tool_result"]
    assert filled.prompts()[-1][2].tokens < 10
    log.line("branch_summary", summary="Tried another way.", usage=usage)
    log.line("compaction", summary="So far.", firstKeptEntryId=log.last, usage=usage)
    log.answer(1000)
    filled.read(log.text())
    assert kinds_of_last(filled) == ["tool_schema", "system", "compaction", "user"]
    assert filled.one("SELECT sum(input_tokens), count(cost_usd) FROM calls") == (8000, 8)


def test_linked_folders_are_followed_and_a_log_that_was_unreadable_is_tried_again(
    filled, tmp_path, monkeypatch
):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/log.jsonl").write_text(ClaudeCode().steps(2).text())
    (tmp_path / "agent/sessions").mkdir(parents=True)
    (tmp_path / "agent/sessions/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "agent/sessions")
    monkeypatch.setattr("os.environ", {"HOME": str(tmp_path), "PI_CODING_AGENT_DIR": str(tmp_path / "agent")})
    follower = Follower(filled.store, IngestSettings(), usual_folders())

    def refuse(*arguments):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(Follower, "_import_new_lines", refuse)
        assert [len(follower.poll().notices) for _ in range(2)] == [1, 0]
    assert follower.poll().stored == 2

import json

import pytest

from tests.logs.writers import ClaudeCode, result, text, use

USAGE = "SELECT input_tokens, output_tokens, output_estimated FROM calls ORDER BY start_ns"


@pytest.mark.parametrize("fields", [{}, {"requestId": "req_1"}])
def test_the_lines_of_one_answer_are_one_call_with_its_last_count(filled, fields):
    log = ClaudeCode()
    log.user("Hello")
    for number, output in enumerate((5, 5, 200)):
        log.answer("m1", 1000, text(f"Block {number}"), output=output, stop=None, **fields)
    assert filled.read(log.text()).calls == {"Claude Code": 1}
    assert filled.rows(USAGE) == [(1000, 200, False)]
    assert filled.one("SELECT service, task, conversation, response_id FROM calls") == (
        "claude-code",
        "shop",
        "s1",
        "m1",
    )


THINKING = {"type": "thinking", "thinking": "Let me see.", "signature": "s"}


@pytest.mark.parametrize(
    ("blocks", "usage", "reasoning_tokens"),
    [
        ([THINKING, text("Looking."), use("t1")], {}, None),
        ([{"type": "redacted_thinking", "data": "x"}, text("Done.")], {}, None),
        ([text("Looking."), THINKING], {}, None),
        ([THINKING, text("Done.")], {"output_tokens_details": {"thinking_tokens": 30}}, 30),
        ([text("Looking."), use("t1")], {}, 0),
    ],
)
def test_thinking_on_any_line_of_an_answer_is_not_counted_as_none(filled, blocks, usage, reasoning_tokens):
    log = ClaudeCode()
    log.user("Hello")
    for block in blocks:
        log.answer("m1", 1000, block, usage=usage)
    log.user("Go on")
    log.answer("m2", 1100)
    filled.read(log.text())
    assert filled.rows("SELECT reasoning_tokens FROM calls ORDER BY start_ns") == [(reasoning_tokens,), (0,)]


def test_reasoning_is_unknown_for_a_subagent_that_only_progress_lines_tell_of(filled):
    child = ClaudeCode()
    child.answer("m2", 400, use("t2"))
    main = ClaudeCode()
    main.user("Hello")
    main.line("progress", data={"type": "agent_progress", "agentId": "a1", "message": child.lines[0]})
    filled.read(main.text())
    assert filled.rows("SELECT input_tokens, reasoning_tokens FROM calls") == [(400, None)]


def test_a_server_tool_on_an_earlier_line_keeps_its_added_input_from_being_a_cache_miss(filled):
    log = ClaudeCode()
    log.user("Hello")
    log.answer("m1", 20_000, written=20_000)
    log.user("Search for it")
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {"query": "it"}}
    for block in (search, text("Found it.")):
        log.answer("m2", 90_000, block, written=90_000)
    filled.read(log.text())
    assert filled.rows("SELECT cause FROM cache_misses WHERE input_tokens = 90000") == []


def test_a_placeholder_output_is_estimated_from_the_content(filled):
    log = ClaudeCode()
    log.user("Hello")
    log.answer("m1", 1000, text("word " * 800), output=1, stop=None)
    filled.read(log.text())
    ((_, output, estimated),) = filled.rows(USAGE)
    assert estimated
    assert 900 < output < 1500


@pytest.mark.parametrize("child_first", [False, True])
def test_a_subagent_is_a_conversation_of_its_own_and_counts_once(filled, child_first):
    main = ClaudeCode()
    child = ClaudeCode(start=2, isSidechain=True, agentId="a1")
    child.user("Look around")
    child.answer("m2", 400, text("I will look."), output=0, model="claude-haiku-4-5")
    child.answer("m2", 400, use("t2"), output=0, model="claude-haiku-4-5")
    main.user("Hello")
    main.answer("m1", 1000, use("t1", "Task"), output=0)
    for line in (child.lines[0], child.lines[2]):
        inner = {key: line[key] for key in ("type", "message", "uuid", "timestamp")}
        main.line("progress", data={"type": "agent_progress", "agentId": "a1", "message": inner})
    for log in (child, main) if child_first else (main, child):
        filled.read(log.text())
    query = "SELECT conversation, parent_conversation, input_tokens, round(cost_usd, 6) FROM conversations ORDER BY 1"
    assert filled.rows(query) == [("s1", None, 1000, 0.003), ("s1/a1", "s1", 400, 0.0004)]
    filled.check_sums()


def test_a_resumed_log_repeats_no_call(filled):
    first = ClaudeCode("s1")
    resumed = ClaudeCode("s2", start=90_000)
    for log in (first, resumed):
        log.user("Hello")
        log.answer("m1", 1000)
    resumed.user("Go on")
    resumed.answer("m2", 1030)
    filled.read(first.text())
    assert filled.read(resumed.text()).stored == 1
    assert filled.rows("SELECT conversation, input_tokens FROM calls ORDER BY 2") == [
        ("s1", 1000),
        ("s2", 1030),
    ]
    assert filled.kinds()[1] == ["user", "assistant", "user"]


def test_a_log_that_is_read_at_any_point_of_its_growth_gives_the_same_calls(filled):
    log = ClaudeCode()
    log.user("Hello")
    for number, output in enumerate((5, 5, 200)):
        log.answer("m1", 1000, text(f"Block {number}"), output=output, stop=None)
    log.user("More")
    log.answer("m2", 1100)
    whole = log.text()
    ends = [index + 1 for index, character in enumerate(whole) if character == "\n"]
    for end in (ends[1], ends[3] - 20, ends[3], ends[-1]):
        filled.read(whole[:end])
    assert filled.rows(USAGE) == [(1000, 200, False), (1100, 50, False)]
    assert filled.read(whole).stored == 0
    filled.check_sums()


def test_each_call_has_the_items_that_were_sent_through_a_rewind_and_compactions(filled):
    log = ClaudeCode()
    log.user("Task")
    first = log.answer("m1", 1000, use("a"))
    second = log.answer("m1", 1000, use("b", "Grep", pattern="x"))
    log.user(result("a", "A" * 3000), parent=first)
    fork = log.user(result("b", "B" * 300), parent=second)
    log.answer("m2", 2200)
    log.user("A wrong turn")
    log.answer("m3", 2250)
    log.user("A better turn", parent=fork)
    log.answer("m4", 2210)
    log.line("system", subtype="microcompact_boundary", microcompactMetadata={"compactedToolIds": ["a"]})
    log.answer("m5", 1230)
    log.line("system", parent=None, subtype="compact_boundary")
    log.user("What happened so far", isCompactSummary=True)
    log.answer("m6", 1010)
    filled.read(log.text())
    step = ["user", "tool_call", "tool_call", "tool_result", "tool_result"]
    expected = [
        ["user"],
        step,
        [*step, "assistant", "user"],
        [*step, "user"],
        [*step, "user", "assistant"],
        ["compaction"],
    ]
    assert filled.kinds() == expected
    before, after = (filled.prompts()[index][3] for index in (3, 4))
    assert before.tool == "Read"
    assert before.tokens > 900
    assert after.tool_call_id == "a"
    assert after.tokens < 60
    assert filled.one("SELECT calls, compactions, peak_input_tokens FROM conversations") == (6, 1, 2250)
    filled.check_sums()


def test_odd_lines_give_no_call_and_no_item_and_are_reported_once(filled):
    log = ClaudeCode()
    log.user("Hello", toolUseResult={"stdout": "x" * 9000})
    log.answer("m0", 0, model="<synthetic>")
    log.line("hologram")
    log.line("hologram")
    log.line("assistant", message="not an object")
    log.answer("m1", 1000, {"type": "novelty", "value": 1}, {"type": "novelty", "value": 2})
    log.user("torn")
    log.answer("m2", 1050)
    lines = log.text().splitlines()
    lines[6] = lines[6][:80]
    report = filled.read("\n".join(lines), "x.jsonl")
    assert [notice.split(": ")[0] for notice in report.notices] == [
        "x.jsonl:3",
        "x.jsonl:5",
        "x.jsonl:6",
        "x.jsonl:7",
    ]
    assert "'hologram'" in report.notices[0]
    assert "'novelty'" in report.notices[2]
    assert "torn" in report.notices[3]
    assert filled.kinds() == [["user"], ["user", "other", "other"]]


def test_one_hour_writes_and_server_side_passes_have_their_own_prices(filled):
    log = ClaudeCode()
    log.user("Hello")
    split = {"cache_creation": {"ephemeral_5m_input_tokens": 0, "ephemeral_1h_input_tokens": 100_000}}
    log.answer("m1", 100_010, written=100_000, output=100, usage=split)
    advice = {"type": "advisor_message", "model": "claude-opus-4-5", "input_tokens": 2000, "output_tokens": 0}
    log.answer("m2", 1000, output=0, usage={"iterations": [{"type": "message"}, advice]})
    filled.read(log.text())
    query = "SELECT server_pass, cache_write_1h_tokens, round(cost_usd, 4) FROM calls ORDER BY 3"
    assert filled.rows(query) == [(None, 0, 0.003), ("advisor", 0, 0.01), (None, 100_000, 0.6015)]
    filled.check_sums()


def test_a_side_question_that_replays_an_answer_adds_nothing(filled):
    main = ClaudeCode()
    aside = ClaudeCode(isSidechain=True, agentId="aside")
    for log, request in ((aside, "req_2"), (main, "req_1")):
        log.user("Hello")
        log.answer("m1", 1000, requestId=request)
        filled.read(log.text())
    assert filled.rows("SELECT conversation FROM calls") == [("s1",)]


def test_half_a_surrogate_pair_is_no_torn_line(filled):
    log = ClaudeCode(cwd="/a/\ud83d")
    log.user("Cut in the middle of \ud83d")
    log.answer("m1", 1000)
    assert "\\ud83d" in json.dumps(log.lines)
    assert filled.read(log.text()).notices == []
    assert filled.kinds() == [["user"]]

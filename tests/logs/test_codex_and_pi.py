import pytest

from tests.logs.writers import Codex, Pi

TOTAL = "SELECT count(*), sum(input_tokens) FROM calls"


def two_calls(log):
    log.say("user", "List the files")
    log.line("event_msg", type="token_count", info=None)
    log.item(type="reasoning", summary=[], encrypted_content="A" * 900)
    log.item(type="function_call", name="shell", arguments='{"command": "ls"}', call_id="c1")
    log.count(1000, 1000)
    log.item(type="function_call_output", call_id="c1", output="a.txt " * 100)
    log.count(1000, 1000)
    log.say("assistant", "There is one.")
    log.count(2500, 1500)
    return log


def test_a_codex_total_that_did_not_move_is_no_call_and_a_fork_adds_only_its_own(filled):
    filled.read(two_calls(Codex("parent")).text())
    assert filled.one(TOTAL) == (2, 2500)
    assert filled.kinds() == [["system", "user"], ["system", "user", "thinking", "tool_call", "tool_result"]]
    fork = two_calls(Codex("fork", start=9000, forked_from_id="parent"))
    fork.say("user", "Thanks")
    fork.say("assistant", "You are welcome.")
    fork.count(3000, 500)
    filled.read(fork.text())
    assert filled.one(TOTAL) == (3, 3000)
    assert filled.one("SELECT DISTINCT service, task, model FROM calls") == ("codex", "shop", "gpt-5")
    filled.check_sums()


def test_a_codex_fork_that_is_read_before_its_parent_repeats_nothing(filled):
    spawned = {"subagent": {"thread_spawn": {"parent_thread_id": "parent"}}}
    child = two_calls(Codex("child", start=9000, source=spawned))
    for line in child.lines:
        line["timestamp"] = child.lines[0]["timestamp"]
    child.say("assistant", "Done.")
    child.count(3000, 500)
    filled.read(child.text())
    filled.read(two_calls(Codex("parent")).text())
    assert filled.one(TOTAL) == (3, 3000)
    assert filled.one("SELECT parent_conversation FROM calls WHERE input_tokens = 500") == "parent"


def test_two_codex_threads_that_spend_alike_stay_two(filled):
    for thread in "ab":
        filled.read(two_calls(Codex(thread)).text())
    assert filled.one(TOTAL) == (4, 5000)


@pytest.mark.parametrize("record_first", [True, False])
def test_a_codex_usage_record_and_its_running_total_are_one_call(filled, record_first):
    log = Codex("t")
    for number, (total, last) in enumerate([(1000, 1000), (2200, 1200)]):
        log.say("user", f"Question {number}")
        log.say("assistant", f"Answer {number}")
        log.count(total, last)
        log.line(
            "token_usage_record", response_id=f"r{number}", usage={"input_tokens": last, "output_tokens": 0}
        )
        if record_first:
            log.lines[-2:] = log.lines[:-3:-1]
    filled.read(log.text())
    assert filled.one(TOTAL) == (2, 2200)


def test_a_codex_compaction_replaces_the_history(filled):
    log = two_calls(Codex("t"))
    kept = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "List the files"}]}
    log.line(
        "compacted",
        message="",
        replacement_history=[kept, {"type": "compaction", "encrypted_content": "B" * 600}],
    )
    log.say("assistant", "Next?")
    log.count(3600, 1100)
    filled.read(log.text())
    assert filled.kinds()[2] == ["system", "user", "compaction"]
    assert filled.one("SELECT compactions FROM conversations") == 1


def test_an_aborted_pi_message_is_a_call_with_unknown_usage(filled):
    log = Pi()
    log.user("Hello")
    log.answer(0, stop="aborted")
    log.answer(0, stop="error", errorMessage="prompt is too long: SECRET")
    log.answer(10, read=900)
    filled.read(log.text())
    query = "SELECT input_tokens, cache_read_tokens, cost_usd IS NULL, error FROM calls ORDER BY start_ns"
    assert filled.rows(query) == [
        (None, None, True, "cancelled"),
        (None, None, True, "context_overflow"),
        (910, 900, False, None),
    ]
    assert "SECRET" not in filled.stored_text()


@pytest.mark.parametrize("version", [1, 3])
def test_a_pi_compaction_keeps_the_entries_that_it_names(filled, version):
    log = Pi(version=version)
    log.user("Old")
    log.answer(1000)
    kept = log.user("Recent")
    log.answer(1100)
    log.line(
        "compaction",
        summary="So far",
        **({"firstKeptEntryId": kept} if version > 1 else {"firstKeptEntryIndex": 3}),
    )
    log.user("Next")
    log.answer(1050)
    filled.read(log.text())
    assert filled.kinds()[2] == ["compaction", "user", "assistant", "user"]


def test_a_pi_branch_leaves_the_other_out_and_a_copied_session_adds_nothing(filled):
    log = Pi()
    log.user("Task")
    fork = log.answer(1000)
    log.user("One way")
    log.answer(1100)
    log.user("Another way", parent=fork)
    log.answer(1110)
    filled.read(log.text())
    assert [len(kinds) for kinds in filled.kinds()] == [1, 3, 3]
    log.lines[0]["id"] = "p2"
    assert filled.read(log.text()).stored == 0

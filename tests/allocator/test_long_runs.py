"""`fit` over the whole of a long agent run."""

import json
import random
import subprocess
import sys
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lanescope import Budgeter, LanescopeError, Usage, recall, recall_tool, verify
from lanescope.content.stand_ins import MARKER
from lanescope_collector import analysis
from tests import strict
from tests.builders import ROOT, Words, clearing, policy
from tests.claude import Claude, history, step

TASK = history(0)[0]
SCREENSHOT = [{"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}]


def words(count):
    return "word " * count


def sized(number, tokens):
    call, result = step(number)
    result["content"][0]["content"] = f"{number} {words(tokens)}"
    return [call, result]


def growing(messages):
    return (messages[:end] for end in range(1, len(messages) + 1) if messages[end - 1]["role"] == "user")


def sent(context):
    return {each.id: each.tokens for each in context.manifest.decisions if each.reason is None}


def check_nothing_returns(contexts):
    known = {}
    for context in contexts:
        now = {each.id: each.tokens * (each.reason is None) for each in context.manifest.decisions}
        assert {name: size for name, size in now.items() if size > known.get(name, size)} == {}
        known = now


@pytest.mark.parametrize("changes", [{}, {"without": ["clear"]}, {"clear": {"when": "full"}}])
def test_a_hundred_steps_break_the_cache_seldom_and_nothing_cut_returns(app, changes):
    rng = random.Random(1)
    claude = Claude()
    budgeter = app.budgeter(clearing(**changes))
    messages = [TASK, *(each for n in range(100) for each in step(n, rng.randint(4000, 20_000)))]
    contexts = []
    usages = []
    for number, prefix in enumerate(growing(messages)):
        contexts.append(budgeter.fit(prefix, system="Follow the rules. " * 400, conversation="c"))
        with contexts[-1].call(provider="anthropic", model=claude.model) as call:
            strict.anthropic(request := contexts[-1].anthropic_messages(), claude.model)
            call.record(claude.answer(request, 10 * number))
        usages.append(call.usage)
    breaks = [now for before, now in pairwise(usages) if now.cache_read_tokens < before.input_tokens - 10]
    assert 4 <= len(breaks) <= 9
    assert max(each.input_tokens for each in usages) <= 180_000
    check_nothing_returns(contexts)
    assert request["messages"][0]["content"] in (TASK["content"], [{"type": "text", "text": TASK["content"]}])
    if not changes:  # What was cleared before is still read from the cache when more is.
        assert [each.cache_read_tokens for each in breaks] == sorted(
            {each.cache_read_tokens for each in breaks}
        )


STEP = st.one_of(
    st.tuples(st.just("tools"), st.sampled_from([5, 30, 60, 120, 400, 1500])),
    st.tuples(st.sampled_from(["tools", "spoken", "turn"]), st.integers(1, 60)),
)
RULES = st.fixed_dictionaries(
    {"keep_first_user": st.booleans()},
    optional={
        "clear": st.fixed_dictionaries(
            {
                "when": st.sampled_from(["pays", "full"]),
                "keep_steps": st.integers(0, 5),
                "min_tokens": st.just(20),
            }
        )
    },
)


def random_history(steps):
    messages = [TASK]
    for number, (kind, size) in enumerate(steps):
        if kind == "turn":
            messages += [
                {"role": "assistant", "content": words(size)},
                {"role": "user", "content": words(size)},
            ]
        else:
            messages += sized(number, size)
            messages[-1]["content"] += [{"type": "text", "text": "Go on."}] * (kind == "spoken")
    return messages


@given(st.lists(STEP, max_size=30), st.integers(400, 1200), st.sampled_from([0, 50, 200]), RULES)
def test_any_history_under_any_budget_is_accepted_and_never_comes_back(
    steps, capacity, eviction_step, options
):
    lanes = {"conversation": {"order": "recent", "eviction_step": eviction_step}}
    rules = policy(capacity, lanes=lanes, **options)
    contexts = []
    remembering = Budgeter(rules, counter=Words())
    for prefix in growing(random_history(steps)):
        contexts.append(context := Budgeter(rules, counter=Words()).fit(prefix))
        with (other := remembering.fit(prefix, conversation="c")).call(provider="p", model="m"):
            assert other.anthropic_messages() == context.anthropic_messages()
        assert context.preflight.tokens <= capacity
        assert context.superseded is None
        assert "turn:0" in sent(context) or not options["keep_first_user"]
    check_nothing_returns(contexts)
    for api in ("anthropic_messages", "openai_chat", "openai_responses"):
        strict.check(api, getattr(context, api)(), "")
    verify(context.policy, context.candidates, context.manifest)


def test_another_process_finds_the_same_cuts():
    script = (
        "from tests.builders import clearing; from tests.claude import history; from lanescope import Budgeter;"
        "print(Budgeter(clearing(window=30_000)).fit(history(300)).manifest.manifest_sha256)"
    )
    manifest = Budgeter(clearing(window=30_000)).fit(history(300)).manifest
    assert manifest.history.cut > 0
    assert manifest.allocator_release == "greedy-2"
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).strip()
        == manifest.manifest_sha256
    )


def test_a_lower_count_or_less_evidence_never_moves_a_cut_back(app):
    budgeter = app.budgeter(clearing(window=30_000, without=["clear"]))
    contexts = []
    rng = random.Random(2)
    for prefix in growing(history(80)):
        contexts.append(context := budgeter.fit(prefix, conversation="c"))
        with context.call(provider="anthropic", model="claude-sonnet-4-5") as call:
            call.record(Usage(input_tokens=context.manifest.selected_tokens + rng.randrange(5000)))
    check_nothing_returns(contexts)


@pytest.mark.parametrize("said", ["continue", SCREENSHOT])
def test_the_task_outlives_a_continue_and_the_window_is_used(said):
    messages = [TASK, *(each for n in range(20) for each in sized(n, 3000))]
    messages += [{"role": "assistant", "content": "Done?"}, {"role": "user", "content": said}]
    messages += [each for n in range(20, 70) for each in sized(n, 3000)]
    context = Budgeter(clearing(without=["clear"])).fit(messages)
    task, marker, *_ = context.openai_chat()["messages"]
    assert task == TASK
    assert marker["content"] == MARKER
    assert context.manifest.remaining_tokens < 25_000
    assert "turn:42" in sent(context)


@pytest.mark.parametrize("pin", [[4], ["call_1_0"]])
def test_a_pinned_result_is_sent_with_its_call(pin):
    messages = history(300)
    request = Budgeter(clearing(window=30_000)).fit(messages, pin=pin).anthropic_messages()
    assert request["messages"][:3] == [TASK, *messages[3:5]]
    assert request["messages"][3]["content"] == MARKER
    with pytest.raises(LanescopeError, match="neither an index"):
        Budgeter(clearing()).fit(messages, pin=["call_none"])


@pytest.mark.parametrize("eviction_step", [0, 5000])
def test_summaries_go_in_before_any_step_is_dropped(eviction_step):
    messages = history(80)
    rules = policy(20_000, lanes={"conversation": {"order": "recent", "eviction_step": eviction_step}})
    context = Budgeter(rules, counter=Words()).fit(
        messages, summaries=dict.fromkeys(range(2, 161, 2), "In short.")
    )
    assert len(sent(context)) == 161
    assert json.dumps(context.openai_chat()).count("In short.") > 50


def test_a_result_too_large_for_its_lane_is_cut_to_about_what_fits():
    rules = policy(200_000, lanes={"conversation": 143_000})
    messages = [*history(2), *sized(2, 150_000)]
    context = Budgeter(rules, counter=Words()).fit(messages)
    assert 135_000 < sent(context)["turn:6"] < 143_000
    assert len(sent(context)) == 7
    later = Budgeter(rules, counter=Words()).fit(messages + step(3))
    assert len(sent(later)) == 9
    assert sent(later)["turn:6"] < 5000


def test_a_pasted_document_of_three_quarters_of_the_window_is_sent():
    document = {"role": "user", "content": (ROOT / "LICENSE").read_text() * 60}
    context = Budgeter(clearing()).fit([document])
    assert context.anthropic_messages()["messages"][0]["content"][0]["text"] == document["content"]
    assert context.preflight.tokens > 150_000


def test_summarise_is_asked_once_for_each_cut():
    asked = []
    cuts = set()

    def summarise(messages):
        asked.append(messages)
        return f"Summary {len(asked)}. {words(5000)}"

    budgeter = Budgeter(clearing(window=30_000, without=["clear"]))
    for prefix in growing(messages := history(60)):
        context = budgeter.fit(prefix, summarise=summarise)
        request = context.anthropic_messages()
        cuts.add(context.manifest.history.cut)
        assert context.superseded is None
    assert len(asked) == len(cuts) - 1 > 3
    assert f"Summary {len(asked)}." in request["messages"][1]["content"]
    assert asked[0][0] == messages[1]
    assert "Summary 1." in asked[1][0]["content"]
    assert asked[1][1] == messages[1 + len(asked[0])]


def test_a_cleared_result_is_a_form_that_shows_everywhere_and_can_be_recalled(filled, app):
    messages = history(3, tool="look") + history(40, 3)[1:]
    messages[7]["content"][1]["input"] = {"text": words(500)}
    rules = clearing(clear={"except_tools": ["look"], "tool_inputs": True})
    context = app.budgeter(rules).fit(messages, tools=[recall_tool()])
    request = context.anthropic_messages()
    strict.anthropic(request, "")
    assert request["messages"][:7] == messages[:7]
    assert request["messages"][7]["content"][1]["input"] == {}
    assert "read, call id call_3_0" in request["messages"][8]["content"][0]["content"]
    assert recall(messages, "call_3_0") == messages[8]["content"][0]["content"]
    assert "No result" in recall(messages, "x")
    cleared = sum(each.cleared for each in context.manifest.decisions)
    assert (
        app.registry.get_sample_value("lanescope_cleared_total", {"policy_release": rules.release})
        == cleared
        > 10
    )
    filled.take(app)
    assert filled.one(
        "SELECT count(*), (SELECT cleared_candidates FROM allocations) FROM decisions WHERE cleared"
    ) == (cleared, cleared)
    found = analysis.explain(filled.reader, context.manifest.manifest_sha256)
    assert found.verified
    assert found.why("turn:8")[0] == "cleared"


def test_results_are_cleared_only_in_place_of_a_drop_when_the_rule_is_full():
    budgeter = Budgeter(clearing(clear={"when": "full"}))
    fits, overflows = (budgeter.fit(history(steps, size=12_000)).manifest.decisions for steps in (50, 90))
    assert not any(each.form for each in fits)
    assert any(each.cleared for each in overflows)
    assert not any(each.reason for each in overflows)


@pytest.mark.parametrize(
    "messages", [history(300, size=5000), history(4990, size=1000)], ids=["long", "at the limit"]
)
def test_a_request_of_any_length_can_be_explained(filled, app, messages):
    manifest = app.budgeter(clearing()).fit(messages).manifest
    filled.take(app)
    assert analysis.explain(filled.reader, manifest.manifest_sha256).verified


def test_detail_that_is_cut_is_warned_of_once(app, caplog):
    budgeter = app.budgeter(clearing(), max_detail_bytes=1000)
    for _ in range(2):
        budgeter.fit(history(30))
    assert caplog.text.count("max_detail_bytes") == 1

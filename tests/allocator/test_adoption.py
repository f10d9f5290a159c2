"""`shadow` and `fail_open`, which let an application adopt `fit` without risk."""

import pytest

from lanescope import Usage
from tests.builders import Words, policy, starter
from tests.claude import history


class Broken(Words):
    def count_text(self, text):
        raise RuntimeError(f"cannot count {text}")


def test_a_shadow_records_its_cuts_and_sends_the_request_unchanged(app, filled):
    messages = history(60)
    tools = [{"name": "read", "input_schema": {}}]
    budgeter = app.budgeter(starter(window=8000), shadow=True)
    context = budgeter.fit(messages, system="Be brief.", tools=tools, summarise=pytest.fail)
    with context.call(provider="anthropic", model="claude-sonnet-4-5") as call:
        request = context.anthropic_messages(max_tokens=77)
        call.record(Usage(input_tokens=context.preflight.tokens))
    assert request == {"messages": messages, "system": "Be brief.", "tools": tools, "max_tokens": 77}
    assert "max_completion_tokens" not in context.openai_chat()
    filled.take(app)
    for view in ("allocations", "decisions", "shadow_drops", "shadow_lane_usage", "calls"):
        assert filled.one(f"SELECT bool_and(shadow) FROM {view}"), view
    assert filled.one("SELECT token_error, item_count FROM calls") == (0, 183)


@pytest.mark.parametrize("mode", ["shadow", "fail_open"])
@pytest.mark.parametrize(
    ("messages", "counter", "code"),
    [
        (history(2), Broken(), "layout_failed"),
        (history(2)[2:], Words(), "unpaired_tool_result"),
        ([{"role": "narrator", "content": "Once"}], Words(), "invalid_message"),
        (history(0, task="SECRET " * 2000), Words(), "required_total_budget_exceeded"),
    ],
)
def test_a_failure_sends_the_original_request_and_is_recorded(app, mode, messages, counter, code):
    context = app.budgeter(policy(), counter=counter, **{mode: True}).fit(messages)
    with context.call(provider="p", model="m") as call:
        assert context.anthropic_messages() == {"messages": messages, "max_tokens": 100}
        call.record(Usage(input_tokens=9))
    allocation, made = (dict(span.attributes) for span in app.spans())
    assert context.error.code == allocation["lanescope.error"] == code
    assert "Mend" not in str(context.error)
    assert made["lanescope.input_tokens"] == 9
    assert "lanescope.selected_tokens" not in made


def test_a_failed_preflight_or_summary_does_not_fail_the_call(app):
    budgeter = app.budgeter(policy(max_request_bytes=10), counter=Words(), fail_open=True)
    context = budgeter.fit(history(0), evidence=["A fact."])
    assert len(context.openai_chat()["messages"]) == 2
    assert context.error.code == "preflight_failed"
    context = app.budgeter(policy(), counter=Words(), fail_open=True).fit(
        history(5), summarise=lambda _: 1 / 0
    )
    assert "removed here" in context.openai_chat()["messages"][1]["content"]

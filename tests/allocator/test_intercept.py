"""Enforcing a policy on finished requests takes only what the policy says."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from lanescope import Budgeter, Usage
from lanescope.content.stand_ins import MARKER
from lanescope.intercept.endpoints import endpoint_of
from lanescope.intercept.exchange import Reply
from lanescope.intercept.interceptor import Interceptor
from lanescope.intercept.requests import Caller, WireRequest
from lanescope.prompts.digests import Digester
from lanescope.request.arms import Arms
from lanescope.request.fitting import FitSettings
from lanescope.request.prepared import Sinks
from lanescope.rollouts.stage import Stage
from lanescope.selection.policy import AdaptiveOutput
from lanescope.telemetry.emitter import Emitter
from tests import strict, wire
from tests.builders import policy, provider_calls, starter
from tests.claude import asking, history

ANTHROPIC, CHAT, RESPONSES = wire.PATHS
SONNET = "claude-sonnet-4-5"
MODELS = {
    ANTHROPIC: [SONNET, "claude-haiku-4-5"],
    CHAT: ["gpt-5-mini", "gpt-5.6-sol"],
    RESPONSES: ["gpt-5-mini", "gpt-5.6-sol"],
}
PDF = {"type": "document", "source": {"type": "file", "file_id": "file_1"}}


class Enforcer:
    def __init__(self, rules):
        sinks = Sinks(emitter=Emitter(None, CollectorRegistry()), digester=Digester(), ledger=None)
        self.interceptor = Interceptor(sinks, Arms(Stage(live=rules), sinks, FitSettings(fail_open=True)))

    def open(self, api, body, **caller):
        endpoint = endpoint_of("POST", wire.PATHS[api])
        request = WireRequest(
            endpoint=endpoint, body=json.dumps(body).encode(), caller=Caller(**caller), start_ns=1
        )
        return self.interceptor.open(request)

    def send(self, api, body, count=wire.count, **caller):
        """What went out. The provider's answer gives its `count` of that."""
        exchange = self.open(api, body, **caller)
        assert exchange.unfitted is None
        sent = json.loads(exchange.edit.body) if exchange.edit else body
        exchange.finish(Reply(200, wire.usage(api, count(sent))), None, 2)
        return sent


def is_whole(sent, body):
    text = json.dumps(sent)
    edited = MARKER in text or "Cleared to save" in text or "characters omitted" in text
    return len(wire.messages_of(sent)) == len(wire.messages_of(body)) and not edited


STEP = st.tuples(
    st.sampled_from(["read", "read", "read", "turn", "instruction", "declaration"]),
    st.sampled_from([8, 100, 600, 1500]),
)
CONVERSATION = st.fixed_dictionaries(
    {
        "api": st.sampled_from(list(wire.PATHS)),
        "model": st.integers(0, 1),
        "tenant": st.sampled_from([None, "acme", "globex"]),
        "named": st.booleans(),
        "cap": st.sampled_from([None, 300, 3000]),
        "counted": st.sampled_from([0.5, 1, 1.3]),
        "steps": st.lists(STEP, min_size=1, max_size=14),
    }
)
RULES = st.builds(
    lambda window, clear: starter(window=window, **clear),
    st.sampled_from([12_000, 16_000]),
    st.sampled_from(
        [
            {},
            {"without": ["clear", "counter", "keep_first_user"]},
            {"clear": {"when": "pays", "keep_steps": 2}},
        ]
    ),
)


def requests_of(number, conversation):
    api = conversation["api"]
    steps = []
    for index, (kind, tokens) in enumerate(conversation["steps"]):
        if kind == "turn":
            answer = {"role": "assistant", "content": wire.filler(tokens, index)}
            steps.append([answer, {"role": "user", "content": f"Go on, {index}."}])
        elif kind == "declaration":
            steps.append(wire.declaration(api, f"KEEP_{index}"))
        else:
            steps.append(wire.tool_step(api, f"call_{index}", wire.filler(tokens, index)))
        if kind == "instruction":
            steps[-1].append({"role": "system", "content": f"KEEP_{index} in mind."})
        # Conversations with no name can be told apart only by their text.
        task = wire.TASK if conversation["named"] else f"{wire.TASK} {number}"
        yield wire.request(api, MODELS[api][conversation["model"]], steps, task=task, cap=conversation["cap"])


def play(enforcer, number, conversation):
    for body in requests_of(number, conversation):
        yield enforcer.send(
            conversation["api"],
            body,
            count=lambda sent: round(conversation["counted"] * wire.count(sent)),
            tenant=conversation["tenant"],
            conversation=f"c{number}" if conversation["named"] else None,
        )


@given(RULES, CONVERSATION)
def test_what_is_sent_is_valid_and_holds_every_tool_and_instruction_and_the_task(rules, conversation):
    for body, sent in zip(requests_of(0, conversation), play(Enforcer(rules), 0, conversation), strict=True):
        strict.check(conversation["api"], sent, sent["model"])
        text = json.dumps(sent)
        assert sorted(re.findall(r"KEEP\w*", text)) == sorted(re.findall(r"KEEP\w*", json.dumps(body)))
        assert wire.TASK in text
        assert list(sent) == list(body)
        settings = body.keys() - {"messages", "input", "system", "tools"}
        assert {key: sent[key] for key in settings} == {key: body[key] for key in settings}


@settings(max_examples=30)
@given(RULES, st.lists(CONVERSATION, min_size=2, max_size=4), st.randoms())
def test_what_is_sent_does_not_depend_on_other_conversations(rules, conversations, rng):
    alone = [list(play(Enforcer(rules), *each)) for each in enumerate(conversations)]
    shared = Enforcer(rules)
    players = [play(shared, *each) for each in enumerate(conversations)]
    turns = [number for number, sent in enumerate(alone) for _ in sent]
    rng.shuffle(turns)
    interleaved = [[] for _ in conversations]
    for number in turns:
        interleaved[number].append(next(players[number]))
    assert interleaved == alone
    burst = Enforcer(rules)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda each: list(play(burst, *each)), enumerate(conversations))) == alone


@settings(max_examples=20)
@given(st.sampled_from(list(wire.PATHS)), st.floats(0.2, 1.5), st.sampled_from([8000, 16_000]))
def test_nothing_is_cut_that_the_providers_last_count_shows_to_fit(api, counted, lane):
    rules = starter(window=16_000, lanes={"conversation": {"max_tokens": lane}})
    enforcer = Enforcer(rules)
    room = min(lane, 16_000 - 500 - rules.reserves.safety)

    def count(body):
        return round(counted * wire.count(body))

    steps = wire.reads(api, 60, round(300 / counted))
    for length in range(1, 61):
        body = wire.request(api, MODELS[api][0], steps[:length], cap=500)
        # Only the newest step, which the provider has not counted, is left to our estimate.
        if count(body) + 300 / min(1, counted) > room:
            break
        assert is_whole(enforcer.send(api, body, count), body)
    assert length > 3


@pytest.mark.parametrize("lane", [60_000, 30_000])
def test_attachments_that_are_smaller_than_assumed_cut_nothing_once_they_are_counted(lane):
    enforcer = Enforcer(starter(window=60_000, lanes={"conversation": {"max_tokens": lane}}))
    steps = [wire.tool_step(ANTHROPIC, "first", [PDF])]
    first = enforcer.open(ANTHROPIC, wire.request(ANTHROPIC, SONNET, steps))
    first.finish(Reply(200, wire.usage(ANTHROPIC, 900)), None, 2)
    for step in wire.reads(ANTHROPIC, 20, 1000):
        steps.append(step)
        body = wire.request(ANTHROPIC, SONNET, steps)
        assert is_whole(enforcer.send(ANTHROPIC, body), body)


@pytest.mark.parametrize("other_tenant", ["globex", "acme"])
def test_one_conversations_files_cut_no_other_conversation(other_tenant):
    enforcer = Enforcer(starter())
    for number in range(8):
        body = wire.request(ANTHROPIC, SONNET, [], task=[PDF, {"type": "text", "text": f"Read {number}."}])
        enforcer.send(ANTHROPIC, body, lambda sent: 130_000, tenant="acme")
    body = wire.request(ANTHROPIC, SONNET, wire.reads(ANTHROPIC, 61, 2000))
    assert len(body["messages"]) == 123
    assert is_whole(enforcer.send(ANTHROPIC, body, tenant=other_tenant), body)


@pytest.mark.parametrize(
    "content", [[PDF], wire.filler(30_000)], ids=["a file", "text that is counted oddly"]
)
def test_what_fit_shares_between_conversations_is_bounded(content):
    budgeter = Budgeter(starter())
    for number in range(8):
        context = budgeter.fit([{"role": "user", "content": content}], conversation=str(number))
        with context.call(provider="anthropic", model=SONNET) as call:
            context.anthropic_messages()
            call.record(Usage(input_tokens=130_000))
    messages = wire.request(ANTHROPIC, SONNET, wire.reads(ANTHROPIC, 61, 2300))["messages"]
    assert len(budgeter.fit(messages).manifest.selected) == 123


@pytest.mark.parametrize("odd", [{"model": "gpt-4"}, {"max_completion_tokens": 120_000}])
@pytest.mark.parametrize("conversation", [None, "c"])
def test_one_call_with_less_room_leaves_later_calls_whole(odd, conversation):
    enforcer = Enforcer(starter("gpt-5-mini", window=140_000))
    steps = wire.reads(CHAT, 44, 2000)
    bodies = [wire.request(CHAT, "gpt-5-mini", steps[:length]) for length in (41, 42, 43, 44)]
    enforcer.send(CHAT, bodies[0], conversation=conversation)
    assert not is_whole(enforcer.send(CHAT, bodies[1] | odd, conversation=conversation), bodies[1])
    assert is_whole(enforcer.send(CHAT, bodies[2], conversation=conversation), bodies[2])
    assert is_whole(enforcer.send(CHAT, bodies[3], conversation=conversation, tenant="other"), bodies[3])


def test_a_side_call_does_not_move_a_conversations_cut():
    alone = Enforcer(starter(window=16_000))
    beside = Enforcer(starter(window=16_000))
    steps = wire.reads(ANTHROPIC, 40, 700)
    rng = random.Random(1)
    for length in range(1, 41):
        body = wire.request(ANTHROPIC, SONNET, steps[:length])
        extra = rng.randrange(1500)
        sent = [
            each.send(ANTHROPIC, body, lambda sent, n=extra: wire.count(sent) + n, conversation="c")
            for each in (alone, beside)
        ]
        beside.send(
            ANTHROPIC, wire.request(ANTHROPIC, SONNET, [], task="Give this a title."), conversation="c"
        )
        assert sent[0] == sent[1]


@pytest.mark.parametrize("api", [CHAT, RESPONSES, ANTHROPIC])
def test_real_requests_that_need_nothing_go_out_as_they_came(api):
    enforcer = Enforcer(starter(window=10**6, without=["model"]))
    records = [record for record in provider_calls(api) if record["kind"] == "generate"]
    fitted = 0
    for record in records:
        exchange = enforcer.open(api, record["request"])
        fitted += exchange.unfitted is None
        if exchange.edit:
            assert api == ANTHROPIC
            assert without_markers(json.loads(exchange.edit.body)) == without_markers(record["request"])
    assert fitted > 0.85 * len(records)


def without_markers(body):
    messages = [
        {**each, "content": list(map(strict.unmarked, strict.blocks(each)))} for each in body["messages"]
    ]
    system = list(map(strict.unmarked, strict.blocks(body, "system")))
    return body | {
        "messages": messages,
        "system": system,
        "tools": list(map(strict.unmarked, body.get("tools", ()))),
    }


def test_a_clients_own_breakpoints_and_attribution_stay():
    enforcer = Enforcer(starter(window=30_000))
    attribution = {"type": "text", "text": "x-anthropic-billing-header: cc_version=2.1; cch=1a2b3;"}
    short, long = (asking(history(steps), model=SONNET, max_tokens=99) for steps in (3, 60))
    for body in (short, long):
        body["system"].insert(0, attribution)
    assert enforcer.open(ANTHROPIC, short).edit is None
    sent = enforcer.send(ANTHROPIC, long)
    assert sent["system"] == long["system"]
    assert not is_whole(sent, long)


@pytest.mark.parametrize("api", list(wire.PATHS))
@pytest.mark.parametrize("as_blocks", [False, True])
def test_a_file_that_is_read_again_after_clearing_is_in_the_prompt_again(api, as_blocks):
    enforcer = Enforcer(starter(window=40_000, clear={"when": "pays", "keep_steps": 2}))
    text = wire.filler(1000, "THE FILE")
    if as_blocks:
        text = [{"type": "input_text" if api == RESPONSES else "text", "text": text}]
    note = "File unchanged since last read."

    def send(steps):
        sent = enforcer.send(api, wire.request(api, MODELS[api][0], steps))
        strict.check(api, sent, sent["model"])
        messages = wire.messages_of(without_markers(sent) if api == ANTHROPIC else sent)
        return messages, json.dumps(sent).count("THE FILE")

    steps = [wire.tool_step(api, "first", text, path="/a"), wire.tool_step(api, "early", note, path="/a")]
    assert send(steps)[1] == 1
    steps += wire.reads(api, 14, 1000)
    before, copies = send(steps)
    assert copies == 0
    steps += [wire.tool_step(api, "again", note, path="/a")]
    after, copies = send(steps)
    assert copies == 1
    assert after[: len(before)] == before
    assert send([*steps, wire.tool_step(api, "twice", note, path="/a")])[1] == 1


def test_a_command_that_now_finds_no_changes_is_believed():
    enforcer = Enforcer(starter(window=40_000, clear={"when": "pays", "keep_steps": 2}))
    steps = [
        wire.tool_step(CHAT, "first", wire.filler(1000, "OLD PLAN"), "bash", "plan"),
        *wire.reads(CHAT, 14, 1000),
    ]
    steps.append(wire.tool_step(CHAT, "again", "Nothing has changed.", "bash", "plan"))
    assert "OLD PLAN" not in json.dumps(enforcer.send(CHAT, wire.request(CHAT, "gpt-5-mini", steps)))


def test_a_policy_that_names_no_counter_is_enforced_and_keeps_the_task():
    body = wire.request(CHAT, "gpt-5-mini", wire.reads(CHAT, 25, 500))
    body["messages"][1:1] = [{"role": "user", "content": "KEEP the project's rules."}] * 2
    body["messages"] += [{"role": "assistant", "content": "Done?"}, {"role": "user", "content": "Go on."}]
    sent = json.dumps(Enforcer(policy(4000)).send(CHAT, body))
    assert MARKER in sent
    assert wire.TASK in sent
    assert sent.count("project's rules") == 2
    assert "project's rules" not in json.dumps(Enforcer(policy(4000, keep_first_user=False)).send(CHAT, body))


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"previous_response_id": "resp_1"}, "history_at_provider"),
        ({"input": 7}, "invalid_request"),
        (
            {"input": [{"type": "function_call_output", "call_id": "c", "output": "CANARY"}]},
            "unpaired_tool_result",
        ),
        (
            {"tools": [wire.tool(RESPONSES, f"t{number}") for number in range(120)]},
            "required_lane_budget_exceeded",
        ),
    ],
)
def test_a_request_that_cannot_be_fitted_goes_whole_and_says_why(change, code, caplog):
    exchange = Enforcer(starter(window=8000)).open(
        RESPONSES, wire.request(RESPONSES, "gpt-5-mini", []) | change
    )
    assert exchange.edit is None
    assert exchange.unfitted == code
    assert code in caplog.text
    assert "CANARY" not in caplog.text


def test_a_short_file_that_holds_the_word_unchanged_is_not_taken_for_a_note():
    enforcer = Enforcer(starter(window=40_000, clear={"when": "pays", "keep_steps": 2}))
    steps = [
        wire.tool_step(CHAT, "first", wire.filler(1000, "OLD TEXT"), path="/a"),
        *wire.reads(CHAT, 14, 1000),
    ]
    steps.append(wire.tool_step(CHAT, "again", "# Leave the API unchanged.\nx = 2", path="/a"))
    assert "OLD TEXT" not in json.dumps(enforcer.send(CHAT, wire.request(CHAT, "gpt-5-mini", steps)))


def said(role, *texts):
    return [{"role": role, "content": text} for text in texts]


@pytest.mark.parametrize(
    "steps",
    [
        [
            said("assistant", "Done."),
            said("user", "THE ASK", "<environment/>"),
            *wire.reads(RESPONSES, 40, 1000),
        ],
        [said("user", "THE ASK", "Notes.", *(wire.filler(6000, number) for number in range(5)), "Go.")],
    ],
)
def test_what_the_user_asked_stays_among_the_other_messages_in_their_name(steps):
    body = wire.request(RESPONSES, "gpt-5-mini", steps)
    sent = Enforcer(policy_without_clearing()).send(RESPONSES, body)
    assert len(sent["input"]) < len(body["input"])
    assert "THE ASK" in json.dumps(sent)


def policy_without_clearing(**changes):
    return replace(starter(window=20_000), clear=None, **changes)


def test_long_answers_to_one_tenant_cut_no_other():
    rules = policy_without_clearing(adaptive_output=AdaptiveOutput(min_tokens=100, max_tokens=9000))
    body = wire.request(CHAT, "gpt-5-mini", wire.reads(CHAT, 60, 300))
    alone = Enforcer(rules).send(CHAT, body, tenant="b")
    enforcer = Enforcer(rules)
    for number in range(25):
        exchange = enforcer.open(CHAT, wire.request(CHAT, "gpt-5-mini", [], task=str(number)), tenant="a")
        exchange.finish(
            Reply(200, {"choices": [], "usage": {"prompt_tokens": 90, "completion_tokens": 7000}}), None, 2
        )
    assert enforcer.send(CHAT, body, tenant="b") == alone


def test_unnamed_conversations_that_open_alike_under_other_instructions_are_two():
    enforcer = Enforcer(policy_without_clearing())
    first = wire.request(CHAT, "gpt-5-mini", [], task="hi", rules=wire.filler(5000))
    enforcer.send(CHAT, first, count=lambda sent: 2 * wire.count(sent))
    second = wire.request(CHAT, "gpt-5-mini", wire.reads(CHAT, 30, 300), task="hi")
    assert enforcer.send(CHAT, second) == second


def test_a_null_cache_marker_is_no_marker():
    body = wire.request(ANTHROPIC, SONNET, wire.reads(ANTHROPIC, 40, 1000))
    body["messages"][-1]["content"][0]["cache_control"] = None
    sent = Enforcer(policy_without_clearing()).send(ANTHROPIC, body)
    assert len(sent["messages"]) < len(body["messages"])

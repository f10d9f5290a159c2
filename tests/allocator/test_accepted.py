"""Requests that today's models accept."""

import json

import pytest
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic

from lanescope import Budgeter, LanescopeError
from lanescope.langchain import LanescopeMiddleware
from lanescope.providers.writers import WRITERS
from tests import strict
from tests.agents.provider import provider
from tests.builders import Words, policy, provider_calls, starter
from tests.claude import blocks, history

APIS = list(WRITERS)


def say(role, words=10):
    return {"role": role, "content": "w " * words}


def thought(name, text="An answer."):
    thinking = {"type": "thinking", "thinking": "Hm. " * 200, "signature": name}
    return {"role": "assistant", "content": [thinking, {"type": "text", "text": text}]}


@pytest.mark.parametrize("source", APIS)
def test_every_recorded_request_is_accepted_in_every_api_or_refused_by_name(source):
    budgeter = Budgeter(starter(window=10**6, without=["model", "cache_lifetime"]))
    accepted = 0
    for record in provider_calls(source):
        given = record["request"]
        # A request that the provider refused, or whose history it holds, says nothing about what it accepts.
        if "server_state" in record["tags"] or record["status"] != 200:
            continue
        messages = given.get("messages") or given["input"]
        context = budgeter.fit(
            messages, system=given.get("system") or given.get("instructions"), tools=given.get("tools")
        )
        for api in APIS:
            model = (
                record["model"] if api == source else "gpt-4.1" if "openai" in api else "claude-sonnet-4-5"
            )
            try:
                request = getattr(context, api)(model=model)
            except LanescopeError as error:
                assert api != source, record["id"]
                assert error.code == "not_portable", record["id"]
                continue
            accepted += 1
            opening = next((each.step.kind for each in context.candidates if each.step), None)
            if api == source or opening == "user":
                strict.check(api, request, model)
    assert accepted > 250


def test_deferred_tools_are_all_sent_and_take_no_room_or_breakpoint():
    schema = {"description": "Does a thing. " * 50, "input_schema": {"type": "object"}, "defer_loading": True}
    tools = [{"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}]
    tools += [{"name": f"t{number}", **schema} for number in range(200)]
    context = Budgeter(starter()).fit([say("user")], tools=tools)
    strict.anthropic(request := context.anthropic_messages(), "")
    assert request["tools"][1:] == tools[1:]
    assert context.preflight.tokens < 5000


def test_items_that_only_the_provider_knows_go_back_unchanged_with_their_pairs():
    screenshot = {"type": "computer_screenshot", "file_id": "f"}
    output = [{"stdout": "x " * 900, "stderr": "", "outcome": {"type": "exit", "exit_code": 0}}]
    pairs = [
        (
            {"type": "shell_call", "action": {"commands": ["ls"]}},
            {"type": "shell_call_output", "output": output},
        ),
        (
            {"type": "apply_patch_call", "operation": {"path": "a"}},
            {"type": "apply_patch_call_output", "status": "completed"},
        ),
        (
            {"type": "computer_call", "action": {"type": "wait"}},
            {"type": "computer_call_output", "output": screenshot},
        ),
        ({"type": "tool_search_call", "arguments": {}}, {"type": "tool_search_output", "tools": []}),
        ({"type": "hologram_call", "beam": "x " * 300}, {"type": "hologram_reply"}),
    ]
    items = [
        {"role": "user", "content": [{"type": "hologram"}]},
        {"type": "compaction", "encrypted_content": "abc"},
    ]
    items += [item | {"call_id": f"c{n}"} for n in range(40) for item in pairs[n % 5]]
    assert Budgeter(starter("gpt-5", without=["clear"])).fit(items).openai_responses()["input"] == items
    for window in range(4000, 12_000, 500):
        request = Budgeter(starter("gpt-5", window)).fit(items).openai_responses()
        strict.responses(request, "gpt-5")
        ids = [item["call_id"] for item in request["input"] if "call_id" in item]
        assert request["input"][:2] == items[:2]
        assert ids[::2] == ids[1::2]
    with pytest.raises(LanescopeError, match="has no form in this API"):
        Budgeter(starter()).fit(items).anthropic_messages()


def test_a_compaction_block_is_required_and_what_precedes_it_counts_as_nothing():
    summary = {"role": "assistant", "content": [{"type": "compaction", "content": "So far, so good."}]}
    messages = [*history(30), summary, say("user"), *history(60, 30)[1:]]
    context = Budgeter(policy(5000), counter=Words()).fit(messages)
    strict.anthropic(request := context.anthropic_messages(), "")
    assert "So far, so good." in json.dumps(request)
    assert context.manifest.remaining_tokens < 1000
    assert sum(each.token_count.tokens for each in context.candidates[:61]) == 0


@pytest.mark.parametrize(("window", "evidence"), [(None, True), (3000, False)])
def test_signed_thinking_after_an_edit_is_left_for_the_provider_to_drop(app, filled, window, evidence):
    budgeter = app.budgeter(starter("claude-opus-5-5", window))
    messages = []
    made_after = {}
    for turn in range(8):
        messages.append(say("user"))
        context = budgeter.fit(messages, evidence=[f"Fact {turn}"] if evidence else None)
        with context.call(provider="anthropic", model="claude-opus-5-5") as call:
            strict.anthropic(request := context.anthropic_messages(), "claude-opus-5-5")
            stale = strict.check_thinking(request, made_after)
            dropped = [{"type": "thinking_dropped"} for _ in stale]
            call.record({"stop_reason": "end_turn", "usage": {}, "input_transformations": dropped})
        assert evidence or turn > 1 or "thinking" not in request
        made_after[f"s{turn}"] = strict.signed_prefixes(request)[None]
        messages.append(thought(f"s{turn}"))
    filled.take(app)
    assert filled.one("SELECT max_by(dropped_thinking_blocks, start_ns) FROM calls") == len(stale) > 0
    assert "thinking" not in context.anthropic_messages(model="claude-sonnet-4-5")


@pytest.mark.parametrize("api", APIS)
def test_a_breakpoint_follows_the_history_when_evidence_changes_each_turn(api):
    model, lifetime = ("claude-sonnet-4-5", "1h") if "anthropic" in api else ("gpt-5.6-sol", "12h")
    context = Budgeter(starter(model, cache_lifetime=lifetime)).fit(
        [say("user"), thought("s"), say("user")], evidence=["e"]
    )
    strict.check(api, request := getattr(context, api)(), model)
    marked = [
        any(key in json.dumps(m) for key in ("cache_control", "breakpoint"))
        for m in request.get("input") or request["messages"]
    ]
    assert marked == (
        [True, False, False, False] if api == "openai_responses" else [False, True, False, False]
    )
    assert f'"ttl": "{lifetime}"' in json.dumps(request)


@pytest.mark.parametrize("capacity", range(20, 80, 10))
def test_a_system_message_in_the_history_is_never_first(capacity):
    messages = [say("user"), say("system"), say("assistant"), say("user"), say("assistant"), say("user")]
    request = (
        Budgeter(policy(capacity, keep_first_user=False), counter=Words()).fit(messages).anthropic_messages()
    )
    strict.anthropic(request, "")
    assert "system" in request or "system" in [message["role"] for message in request["messages"]]


@pytest.mark.parametrize("api", APIS)
def test_ids_and_blocks_of_one_provider_are_made_fit_for_another(api):
    items = [say("user")]
    for name in ("functions.read:0", "functions.read:0", "x" * 70):
        call = {"id": name, "type": "function", "function": {"name": "read", "arguments": "{}"}}
        own = [{"role": "assistant", "tool_calls": [call]}, say("tool") | {"tool_call_id": name}]
        foreign = [
            {"role": "assistant", "content": [{"type": "tool_use", "id": name, "name": "read", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": name, "content": "ok"}]},
        ]
        items += foreign if api == "openai_chat" else own
    items += [{"role": "assistant", "content": [{"type": "text", "text": "a", "citations": []}]}]
    items += [
        {"role": "user", "content": [{"type": "text", "text": "b", "cache_control": {"type": "ephemeral"}}]}
    ]
    model = "gpt-4.1" if "openai" in api else "claude-sonnet-4-5"
    strict.check(api, getattr(Budgeter(starter(model)).fit(items), api)(), model)


def test_the_routes_limits_are_in_the_policy_and_hold_for_the_model_that_is_called():
    tools = [{"type": "function", "function": {"name": f"t{number}"}} for number in range(131)]
    assert len(Budgeter(starter("gpt-4.1")).fit("Hi", tools=tools).openai_chat()["tools"]) == 128
    assert starter("gpt-5.6-sol").input_limit == 922_000
    budgeter = Budgeter(starter("claude-opus-4-6", without=["clear"]))
    messages = history(100, size=8000)
    context = budgeter.fit(messages, tools=tools)
    context.openai_chat()
    with pytest.raises(LanescopeError, match="for gpt-4o, the request is"):
        context.call(provider="openai", model="gpt-4o")
    for context in (budgeter.fit(messages, tools=tools), budgeter.fit(messages, tools=tools, model="gpt-4o")):
        with context.call(provider="openai", model="gpt-4o"):
            strict.chat(request := context.openai_chat(), "gpt-4o")
        assert (
            context.preflight.tokens + request["max_completion_tokens"]
            <= 128_000
            < 10 * request["max_completion_tokens"]
        )


@pytest.mark.parametrize("model", ["claude-sonnet-4-5", "claude-opus-5-5"])
def test_langchain_keeps_its_own_settings_and_gains_breakpoints(app, model):
    def read(path: str) -> str:
        """Read a file."""
        return f"contents of {path} " + "text " * 3000

    thinking = {"type": "enabled", "budget_tokens": 10_000} if "4-5" in model else {"type": "adaptive"}
    with provider(steps=12) as server:
        chat = ChatAnthropic(
            model=model, base_url=server.url, api_key="none", max_tokens=16_000, thinking=thinking
        )
        middleware = LanescopeMiddleware(app.budgeter(starter(model, 40_000, clear={"keep_steps": 2})))
        server.step = lambda text: len(server.requests) - 1
        create_agent(chat, [read], system_prompt="Be brief.", middleware=[middleware]).invoke(
            {"messages": [("user", "Go.")]}
        )
    request = server.requests[-1]
    strict.anthropic(request, model)
    assert request["max_tokens"] == 16_000
    assert request["thinking"].items() >= thinking.items()
    assert ("block_binding" in request["thinking"]) == ("5-5" in model)
    assert "Cleared" in json.dumps(request)
    assert "cache_control" in json.dumps(request["system"])
    assert "cache_control" in json.dumps(blocks(request)[-1])

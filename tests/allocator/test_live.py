"""Short calls to a real model server, which must serve SmolLM2-135M-Instruct."""

import asyncio

import pytest
from anthropic import Anthropic
from langchain.agents import create_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from openai import AsyncOpenAI, BadRequestError, OpenAI

from lanescope.counters import ProviderCounter
from lanescope.langchain import LanescopeMiddleware
from tests.builders import Words, policy

RULES = policy(300, reserves={"output": 4, "protocol": 8})
CALL = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Where is my order?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "It has shipped."},
]


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", ["openai_chat", "openai_responses", "anthropic_messages"])
def test_each_api_accepts_the_request_and_counts_what_preflight_did(api, streamed, base_url, tokenizer, app):
    openai = OpenAI(base_url=f"{base_url}/v1", api_key="k")
    create = {
        "openai_chat": openai.chat.completions.create,
        "openai_responses": openai.responses.create,
        "anthropic_messages": Anthropic(base_url=base_url, api_key="k").messages.create,
    }[api]
    context = app.budgeter(RULES, counter=tokenizer).fit(HISTORY, evidence=["Parcels take two days."])
    options = {"stream_options": {"include_usage": True}} if streamed and api == "openai_chat" else {}
    with context.call(provider="llama.cpp", model="m") as call:
        answer = create(model="m", stream=streamed, **getattr(context, api)(**options))
        list(call.stream(answer)) if streamed else call.record(answer)
    assert call.usage.input_tokens == context.preflight.tokens
    assert 0 < call.usage.output_tokens <= 4


def test_an_async_stream_reports_cache_reads(base_url, tokenizer, app):
    async def ask():
        context = app.budgeter(RULES, counter=tokenizer).fit(HISTORY)
        async with (
            AsyncOpenAI(base_url=f"{base_url}/v1", api_key="k") as client,
            context.call(provider="p", model="m") as call,
        ):
            request = context.openai_chat(stream=True, stream_options={"include_usage": True})
            [chunk async for chunk in call.stream(await client.chat.completions.create(model="m", **request))]
        return call.usage

    assert [asyncio.run(ask()) for _ in range(2)][1].cache_read_tokens > 20


def test_the_count_endpoint_agrees_with_the_call(base_url, app):
    client = Anthropic(base_url=base_url, api_key="k")
    context = app.budgeter(RULES, counter=ProviderCounter(client, "m")).fit(HISTORY)
    with context.call(provider="p", model="m") as call:
        call.record(client.messages.create(model="m", **context.anthropic_messages()))
    assert context.preflight.method == "provider_count"
    assert context.preflight.tokens == call.usage.input_tokens


def test_a_providers_overflow_is_recorded_as_that(base_url, app):
    context = app.budgeter(RULES, counter=Words()).fit("1,2;" * 5000)
    with pytest.raises(BadRequestError), context.call(provider="p", model="m"):
        OpenAI(base_url=f"{base_url}/v1", api_key="k").chat.completions.create(
            model="m", **context.openai_chat()
        )
    assert app.spans()[-1].attributes["lanescope.error"] == "context_overflow"


def test_langchain_middleware_fits_what_the_model_sees(app):
    seen = []

    class Model(GenericFakeChatModel):
        def bind_tools(self, tools, **settings):
            return self

        def _generate(self, messages, *args, **kwargs):
            seen.append([message.text for message in messages])
            return super()._generate(messages, *args, **kwargs)

    def look() -> str:
        """Find the order."""
        return "shipped"

    usage = {"input_tokens": 30, "output_tokens": 2, "total_tokens": 32}
    replies = [
        AIMessage("", tool_calls=[{"id": "c", "name": "look", "args": {}}]),
        AIMessage("done", usage_metadata=usage),
    ]
    middleware = LanescopeMiddleware(
        app.budgeter(policy(40, keep_first_user=False), counter=Words()), evidence=lambda request: ["fact"]
    )
    agent = create_agent(
        Model(messages=iter(replies)), [look], system_prompt="Be brief.", middleware=[middleware]
    )
    state = agent.invoke(
        {
            "messages": [
                ("user", "old " * 50),
                AIMessage([{"type": "reasoning", "reasoning": "hm"}]),
                ("user", "now"),
            ]
        }
    )
    assert [text[:9] for text in seen[-1]] == ["Be brief.", "<evidence", "now", "", "shipped"]
    assert len(state["messages"]) == 6
    assert app.spans()[-1].attributes["lanescope.input_tokens"] == 30

"""Real agent frameworks on a wrapped client, with their own tracing off."""

import asyncio

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from lanescope.spend import RunBudget
from lanescope_collector import analysis
from lanescope_collector.analysis.spending import budgets
from lanescope_collector.analysis.traffic import Traffic
from tests import wire
from tests.builders import starter
from tests.provider import providing

RULES = wire.filler(1500, "Answer from the evidence.")
EVIDENCE = [{"id": f"doc-{number}", "text": wire.filler(400, number)} for number in range(12)]
pytestmark = pytest.mark.filterwarnings("ignore:Model .* is deprecated")
agents.set_tracing_disabled(True)


def openai_client(budgeter, url):
    return budgeter.wrap(openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="made-up"))


async def with_pydantic_ai(budgeter, url, api, read, stream):
    if api == "anthropic_messages":
        client = budgeter.wrap(anthropic.AsyncAnthropic(base_url=url, api_key="made-up"))
        model = AnthropicModel("claude-sonnet-4-5", provider=AnthropicProvider(anthropic_client=client))
    else:
        kind = OpenAIChatModel if api == "openai_chat" else OpenAIResponsesModel
        model = kind("gpt-5-mini", provider=OpenAIProvider(openai_client=openai_client(budgeter, url)))
    agent = pydantic_ai.Agent(model, instructions=RULES, tools=[read], model_settings={"max_tokens": 200})
    if not stream:
        return (await agent.run("What colour is the sky?")).output
    async with agent.run_stream("What colour is the sky?") as result:
        return await result.get_output()


async def with_openai_agents(budgeter, url, api, read, stream):
    kind = agents.OpenAIChatCompletionsModel if api == "openai_chat" else agents.OpenAIResponsesModel
    agent = agents.Agent(
        name="helper",
        instructions=RULES,
        tools=[agents.function_tool(read)],
        model=kind("gpt-5-mini", openai_client(budgeter, url)),
        model_settings=agents.ModelSettings(max_tokens=200, include_usage=True),
    )
    if not stream:
        return (await agents.Runner.run(agent, "What colour is the sky?", max_turns=50)).final_output
    result = agents.Runner.run_streamed(agent, "What colour is the sky?", max_turns=50)
    async for _ in result.stream_events():
        pass
    return result.final_output


def run_agent(app, framework, api, *, stream, steps, tokens):
    """Return the finished run, whose result is the answer or else the number of files read."""
    model = "claude-sonnet-4-5" if api == "anthropic_messages" else "gpt-5-mini"
    budgeter = app.budgeter(starter(model, lanes={"evidence": {"max_tokens": 2000}}))
    run = RunBudget(tokens, id=f"{framework.__name__}-{tokens}")

    def read() -> str:
        """Read the next file."""
        run.result = (run.result or 0) + 1
        return wire.filler(300, run.result)

    with (
        providing(steps=steps) as provider,
        run,
        budgeter.scope(conversation=run.id, evidence=EVIDENCE, run=run),
    ):
        run.result = asyncio.run(framework(budgeter, provider.url, api, read, stream))
    assert run.balance.spent == sum(counts["input"] + counts["output"] for counts in provider.billed)
    return run


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("framework", "api"),
    [
        (with_pydantic_ai, "openai_chat"),
        (with_pydantic_ai, "openai_responses"),
        (with_pydantic_ai, "anthropic_messages"),
        (with_openai_agents, "openai_chat"),
        (with_openai_agents, "openai_responses"),
    ],
)
def test_lanes_counts_caches_reserves_and_budgets_all_show(filled, app, framework, api, stream):
    finished = run_agent(app, framework, api, stream=stream, steps=3, tokens=10**6)
    assert finished.outcome.result == "word word word "
    stopped = run_agent(app, framework, api, stream=stream, steps=40, tokens=20_000)
    assert stopped.outcome.status == "exhausted"
    assert stopped.outcome.result >= 3
    filled.take(app)
    calls = 4 + stopped.outcome.result
    figures = "count(*), count(error), count(token_error), count(output_use), count(*) FILTER (prefix_hit_tokens > 1000)"
    assert filled.one(f"SELECT {figures} FROM calls") == (calls, 0, calls, calls, calls - 2)
    assert filled.one("SELECT count(*) FROM lane_usage WHERE lane = 'evidence' AND starved") == calls + 1
    assert filled.rows("SELECT cause FROM cache_misses WHERE candidate_id IS NOT NULL") == []
    runs = budgets.accounts(Traffic(filled.reader), "run")
    assert list(runs["state"]) == ["out of budget", "ok"]
    assert sum(row["cost_usd"] for row in analysis.cost(filled.reader)) > 0

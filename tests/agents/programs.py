"""Agents that know nothing of lanescope, each under a real instrumentor: programs.py NAME MODEL_URL OTLP_URL"""

import json
import os
import sys
import time
from contextlib import suppress

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

NAME, URL, COLLECTOR = sys.argv[1:]
SYSTEM = "CANARY rules. " * 400
TASK = "Find the CANARY, please."
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
ABOUT = "Read a CANARY file."


def read(path: str) -> str:
    """Read a CANARY file."""
    return f"contents of {path} " + "CANARY text " * int(os.environ.get("WORDS", 700))


def openai_chat():
    from openai import OpenAI

    client = OpenAI(base_url=f"{URL}/v1", api_key="none")
    tools = [{"type": "function", "function": {"name": "read", "description": ABOUT, "parameters": SCHEMA}}]
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": TASK}]
    while True:
        answer = (
            client.chat.completions.create(model="gpt-4o", messages=messages, tools=tools).choices[0].message
        )
        if not answer.tool_calls:
            return
        (call,) = answer.tool_calls
        result = read(**json.loads(call.function.arguments))
        messages += [answer.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": result}]


def openai_responses():
    from openai import OpenAI

    client = OpenAI(base_url=f"{URL}/v1", api_key="none")
    tools = [{"type": "function", "name": "read", "description": ABOUT, "parameters": SCHEMA}]
    items = [{"role": "user", "content": TASK}]
    while True:
        (call,) = client.responses.create(
            model="gpt-4o", instructions=SYSTEM, input=items, tools=tools
        ).output
        if call.type != "function_call":
            return
        result = read(**json.loads(call.arguments))
        items += [call.to_dict(), {"type": "function_call_output", "call_id": call.call_id, "output": result}]


def anthropic_messages():
    from anthropic import Anthropic, BadRequestError

    client = Anthropic(base_url=URL, api_key="none")
    tools = [{"name": "read", "description": ABOUT, "input_schema": SCHEMA}]
    messages = [{"role": "user", "content": TASK}]
    with suppress(BadRequestError):
        while True:
            (call,) = client.messages.create(
                model="claude-sonnet-4-5", max_tokens=99, system=SYSTEM, messages=messages, tools=tools
            ).content
            if call.type != "tool_use":
                return
            result = {"type": "tool_result", "tool_use_id": call.id, "content": read(**call.input)}
            messages += [
                {"role": "assistant", "content": [call.to_dict()]},
                {"role": "user", "content": [result]},
            ]


def otel():
    from opentelemetry.instrumentation.openai_v2 import OpenAIInstrumentor

    os.environ["OTEL_SEMCONV_STABILITY_OPT_IN"] = "gen_ai_latest_experimental"
    os.environ["OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"] = "SPAN_ONLY"
    OpenAIInstrumentor().instrument()
    openai_chat()


def openllmetry():
    from opentelemetry.instrumentation.openai import OpenAIInstrumentor

    OpenAIInstrumentor().instrument()
    openai_chat()


def openinference(loop=openai_chat):
    from openinference.instrumentation.openai import OpenAIInstrumentor

    OpenAIInstrumentor().instrument()
    loop()


def openinference_responses():
    openinference(openai_responses)


def anthropic_sdk():
    os.environ["ANTHROPIC_OPEN_TELEMETRY_TRACES_CONTENT_MODE"] = "content"
    anthropic_messages()


def openinference_anthropic():
    """The SDK traces itself as well, so every call has two spans."""
    from openinference.instrumentation.anthropic import AnthropicInstrumentor

    AnthropicInstrumentor().instrument()
    anthropic_messages()


growing = openinference_anthropic


def langgraph(*middleware):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI
    from openinference.instrumentation.langchain import LangChainInstrumentor

    LangChainInstrumentor().instrument()
    model = ChatOpenAI(model="gpt-4o", base_url=f"{URL}/v1", api_key="none")
    agent = create_agent(model, [read], system_prompt=SYSTEM, middleware=middleware)
    agent.invoke({"messages": [("user", TASK)]}, {"recursion_limit": 500})


def langgraph_with_a_clock():
    from langchain.agents.middleware import dynamic_prompt

    langgraph(dynamic_prompt(lambda request: f"It is {time.time()}. {SYSTEM}"))


def pydantic_ai():
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    Agent.instrument_all()
    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=f"{URL}/v1", api_key="none"))
    Agent(model, instructions=SYSTEM, tools=[read], name="finder").run_sync(TASK)


tracing = TracerProvider(resource=Resource({"service.name": NAME}))
tracing.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(COLLECTOR)))
trace.set_tracer_provider(tracing)
globals()[NAME]()
tracing.shutdown()

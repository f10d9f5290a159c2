"""An agent that streams its answers, calls tools for up to 100 steps, and stops when its budget ends.

lanescope init --model MODEL    # Add --window for a model of your own.
python examples/agent_loop.py --base-url http://127.0.0.1:8080/v1 --model MODEL "What does this folder hold?"
"""

import argparse
import asyncio
import json
import os
from pathlib import Path
from typing import Any

from openai import AsyncOpenAI
from openai.lib.streaming.chat import ChatCompletionStreamState

from lanescope import Budgeter, Policy, export_to_collector, recall, recall_tool
from lanescope.spend import RunBudget

SYSTEM = "You answer questions about the files in one folder. Read what you need first."
READ = {
    "name": "read",
    "description": "Read a file, or list a folder.",
    "parameters": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
}
TOOLS = [{"type": "function", "function": READ}, recall_tool()]


def read(path: str) -> str:
    target = Path(path).resolve()
    if any(part.startswith(".") for part in target.relative_to(Path.cwd()).parts):
        return "Hidden files are not to be read."
    return (
        "\n".join(sorted(each.name for each in target.iterdir())) if target.is_dir() else target.read_text()
    )


def run_tool(name: str, arguments: str, messages: list[Any]) -> str:
    try:
        values = json.loads(arguments)
        return recall(messages, values["call_id"]) if name == "recall_result" else read(values["path"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        return f"The call failed: {error}"


async def main(options: argparse.Namespace) -> None:
    budgeter = Budgeter(Policy.load(options.policy), fail_open=True)
    # Without the SDK's own retries, every attempt is charged.
    client = AsyncOpenAI(
        base_url=options.base_url, api_key=os.environ.get("OPENAI_API_KEY", "none"), max_retries=0
    )
    messages: list[Any] = [
        {"role": "user", "content": options.task}
    ]  # The whole history. `fit` never changes it.

    with RunBudget(options.tokens) as run:
        for step in range(1, options.steps + 1):
            context = budgeter.fit(
                messages, system=SYSTEM, tools=TOOLS, conversation=run.id, model=options.model
            )
            request = context.openai_chat(
                model=options.model, stream=True, stream_options={"include_usage": True}
            )
            answer = ChatCompletionStreamState()
            async with context.call(provider=options.provider, model=options.model, run=run) as call:
                async for chunk in call.stream(await client.chat.completions.create(**request)):
                    answer.handle_chunk(chunk)
                    print((chunk.choices and chunk.choices[0].delta.content) or "", end="", flush=True)
            print(f"\n[step {step}: {call.usage.input_tokens} tokens in, {run.balance.available} left]")

            message = answer.current_completion_snapshot.choices[0].message
            run.result = message.content
            if not message.tool_calls:
                break
            wanted = [(each.id, each.function.name, each.function.arguments) for each in message.tool_calls]
            calls = [
                {"id": key, "type": "function", "function": {"name": name, "arguments": text}}
                for key, name, text in wanted
            ]
            results = await asyncio.gather(
                *(asyncio.to_thread(run_tool, name, text, messages) for _, name, text in wanted)
            )
            messages.append({"role": "assistant", "content": message.content, "tool_calls": calls})
            messages += [
                {"role": "tool", "tool_call_id": each["id"], "content": result}
                for each, result in zip(calls, results, strict=True)
            ]
    await client.close()
    print(run.outcome.status, run.outcome.message or "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", nargs="?", default="What does this folder hold?")
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--model", default="smollm2-135m-instruct")
    parser.add_argument("--provider", default="llama.cpp", help="for prices, such as openai")
    parser.add_argument("--policy", default="policy.toml")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=5_000_000, help="the run's budget")
    parser.add_argument("--collector", help="for example http://127.0.0.1:4318")
    given = parser.parse_args()
    if given.collector:
        export_to_collector(given.collector, service="agent-loop")
    asyncio.run(main(given))

"""A 100-turn conversation through the real SDKs in a 2,048-token window, with and without an eviction step.

    python -m benchmarks.long_conversation BASE_URL

The server must serve SmolLM2-135M-Instruct. That model never calls a tool, so the calls are scripted.
"""

import json
import statistics
import sys
from typing import Any

from anthropic import Anthropic
from openai import OpenAI

from lanescope import Budgeter, Policy
from lanescope.counters import HuggingFaceCounter
from lanescope.vocabulary import LANES

TURNS = 100
TOOL = {
    "name": "parcel",
    "description": "Find a parcel.",
    "input_schema": {"type": "object", "properties": {}},
}


def tool_step(sdk: str, turn: int) -> list[dict[str, Any]]:
    name = f"call_{turn}"
    arguments = {"id": turn}
    result = f"Parcel {turn} left depot {turn % 7} this morning."
    if sdk == "anthropic":
        return [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": name, "name": "parcel", "input": arguments}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": name, "content": result}]},
        ]
    call = {
        "id": name,
        "type": "function",
        "function": {"name": "parcel", "arguments": json.dumps(arguments)},
    }
    return [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": name, "content": result},
    ]


def converse(base_url: str, sdk: str, step: int) -> str:
    lanes = {lane: {"max_tokens": 200} for lane in LANES}
    lanes["conversation"] = {"max_tokens": 900, "order": "recent", "eviction_step": step}
    reserves = {"output": 12, "protocol": 4, "safety": 32}
    policy = Policy.from_dict(
        {"release": "long", "context_window": 2048, "reserves": reserves, "lanes": lanes}
    )
    budgeter = Budgeter(policy, counter=HuggingFaceCounter("HuggingFaceTB/SmolLM2-135M-Instruct"))
    openai = OpenAI(base_url=f"{base_url}/v1", api_key="none")
    anthropic = Anthropic(base_url=base_url, api_key="none")
    messages: list[dict[str, Any]] = []
    errors = []
    read = 0
    sent = 0
    for turn in range(TURNS):
        messages.append({"role": "user", "content": f"Where is parcel {turn}, and when will it arrive?"})
        messages += tool_step(sdk, turn) if turn % 3 == 0 else []
        context = budgeter.fit(messages, system="You track parcels. Answer in a few words.", tools=[TOOL])
        with context.call(provider="llama.cpp", model="smollm2") as call:
            if sdk == "openai":
                reply = call.record(openai.chat.completions.create(model="smollm2", **context.openai_chat()))
                text = reply.choices[0].message.content
            else:
                reply = call.record(
                    anthropic.messages.create(model="smollm2", **context.anthropic_messages())
                )
                text = "".join(block.text for block in reply.content if block.type == "text")
        messages.append({"role": "assistant", "content": text or "Unknown."})
        errors.append(call.usage.input_tokens - context.manifest.selected_tokens - policy.reserves.protocol)
        read = read + call.usage.cache_read_tokens
        sent = sent + call.usage.input_tokens
    spread = f"mean {statistics.mean(errors):+.1f}, {min(errors):+} to {max(errors):+}"
    return f"{sdk}, eviction_step {step}: {TURNS} turns; token error {spread}; cache reads {read / sent:.1%}"


if __name__ == "__main__":
    for sdk in ("openai", "anthropic"):
        for step in (0, 300):
            print(converse(sys.argv[1].rstrip("/").removesuffix("/v1"), sdk, step), flush=True)

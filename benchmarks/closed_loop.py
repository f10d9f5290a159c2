"""Predicts a policy's cache reads from an agent's calls, then runs it for real: python -m benchmarks.closed_loop BASE_URL

The server needs a 2,048-token window and a prefix cache. Its model is too small to call a tool, so the calls are scripted.
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from openai import OpenAI

from lanescope import Budgeter
from lanescope_collector import analysis
from tests.builders import starter
from tests.traces import Filled, span

STEPS = 14
MODEL = "smollm2"
WORDS = (
    "parcel",
    "depot",
    "left",
    "late",
    "north",
    "van",
    "signed",
    "for",
    "at",
    "noon",
    "by",
    "the",
    "door",
)


def histories(seed: int) -> list[list[dict[str, Any]]]:
    rng = random.Random(seed)
    messages = [
        {"role": "system", "content": f"Run {seed}. You track parcels."},
        {"role": "user", "content": "Find them all."},
    ]
    for number in range(STEPS):
        call = {
            "id": f"c{number}",
            "type": "function",
            "function": {"name": "find", "arguments": json.dumps({"id": number})},
        }
        result = " ".join(rng.choices(WORDS, k=rng.randint(70, 110)))
        messages += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": result},
        ]
    return [messages[:end] for end in range(2, len(messages) + 1, 2)]


def compare(base_url: str, keep_steps: int) -> tuple[float, float, float]:
    """The share of input that was read from the cache: as recorded, as predicted, and under the policy."""
    client = OpenAI(base_url=f"{base_url}/v1", api_key="none")
    spans = []
    seed = time.time_ns() % 10**6
    for number, messages in enumerate(histories(seed), 1):
        reply = client.chat.completions.create(model=MODEL, messages=messages, max_tokens=1)
        attributes = {"openinference.span.kind": "LLM", "llm.provider": "llama.cpp", "llm.model_name": MODEL}
        attributes |= {
            "input.value": json.dumps({"messages": messages}),
            "output.value": reply.model_dump_json(),
        }
        spans.append(span(number, attributes, trace=number, at=2 * number))
    clear = {"keep_steps": keep_steps, "min_tokens": 60, "read_price": 0.5, "write_price": 1.0}
    policy = starter(MODEL, 4096, clear=clear, reserves={"output": 1})
    with tempfile.TemporaryDirectory() as folder:
        filled = Filled(Path(folder))
        filled.send(*spans)
        result = analysis.replay(filled.reader, policy)
    budgeter = Budgeter(policy)
    read = 0
    sent = 0
    for messages in histories(seed):
        messages[0] = {
            "role": "system",
            "content": f"Try {seed}. You track parcels.",
        }  # The server's cache starts cold.
        context = budgeter.fit(messages)
        with context.call(provider="llama.cpp", model=MODEL) as call:
            call.record(client.chat.completions.create(model=MODEL, **context.openai_chat()))
        read = read + call.usage.cache_read_tokens
        sent = sent + call.usage.input_tokens
    return result.before["token_hit_rate"], result.after["token_hit_rate"], read / sent


if __name__ == "__main__":
    for keep in (1, 2, 4):
        figures = compare(sys.argv[1].rstrip("/").removesuffix("/v1"), keep)
        print(
            "keep_steps {}: {:.1%} unchanged, {:.1%} predicted, {:.1%} measured".format(keep, *figures),
            flush=True,
        )

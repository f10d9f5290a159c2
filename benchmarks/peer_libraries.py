"""Other libraries on the same job. It runs in the peers' own environment, so it imports nothing of ours.

Each fits 128 items of 20 to 280 tokens into 12,000, with counting done beforehand where the library allows it.
"""

import asyncio
import json
import os
import random
import statistics
import sys
import time

SIZES = random.Random(0).choices(range(20, 281), k=128)
LIMIT = 12_000


def prompt_poet():
    from prompt_poet import Prompt

    parts = [
        {"name": f"item-{n}", "content": "word " * size, "truncation_priority": 1 + n % 4}
        for n, size in enumerate(SIZES)
    ]
    prompt = Prompt({}, raw_template=json.dumps(parts), encode_func=lambda text: [1] * len(text.split()))
    prompt.tokenize()
    return lambda: prompt.truncate(token_limit=LIMIT, truncation_step=1)


def priomptipy():
    from priomptipy import Scope, UserMessage, render

    scopes = [Scope([UserMessage("word " * size)], absolute_priority=n % 4) for n, size in enumerate(SIZES)]
    loop = asyncio.new_event_loop()
    return lambda: loop.run_until_complete(render(scopes, {"token_limit": LIMIT, "tokenizer": "cl100k_base"}))


def trim_messages():
    from langchain_core import messages

    history = [messages.HumanMessage("word " * size) for size in SIZES]

    def count(some):
        return sum(len(message.content) // 5 for message in some)

    return lambda: messages.trim_messages(history, max_tokens=LIMIT, token_counter=count)


def median_us(prepare):
    work = prepare()
    times = []
    for _ in range(20):
        started = time.perf_counter()
        work()
        times.append(1e6 * (time.perf_counter() - started))
    return statistics.median(times)


if __name__ == "__main__":
    # priomptipy would download its tokenizer, and hang where there is no network.
    peers = [prompt_poet, trim_messages, *[priomptipy] * ("TIKTOKEN_CACHE_DIR" in os.environ)]
    for name in sys.stdin:  # Asked one at a time, so that both sides meet the same load on the machine.
        peer = next((each for each in peers if each.__name__ == name.strip()), None)
        print(median_us(peer) if peer else 0, flush=True)

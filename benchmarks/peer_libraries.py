"""Other libraries on the same job. It runs in the peers' own environment, so it imports nothing of ours.

Each fits 128 items of 20 to 280 tokens into 12,000, with counting done beforehand where the library allows it.
"""

import asyncio
import json
import random
import statistics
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
    work, times = prepare(), []
    for _ in range(100):
        started = time.perf_counter()
        work()
        times.append(1e6 * (time.perf_counter() - started))
    return statistics.median(times)


if __name__ == "__main__":
    medians = {}
    for peer in (prompt_poet, priomptipy, trim_messages):
        try:
            medians[peer.__name__] = median_us(peer)
        except ValueError:  # priomptipy downloads its tokenizer, which fails offline.
            medians[peer.__name__] = None
    print(json.dumps(medians))

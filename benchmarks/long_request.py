"""`fit` and rendering at 100,000 tokens, beside json.dumps of the request: python -m benchmarks.long_request

The history is simulated from this repository's own source, and grows by a step before each call.
"""

import json
import random
import statistics
import time

from opentelemetry.sdk.trace import TracerProvider
from prometheus_client import CollectorRegistry

from lanescope import Budgeter, Usage
from tests.builders import ROOT, starter
from tests.claude import history


def agent_history(steps: int, characters: int) -> list[dict]:
    source = "".join(path.read_text() for path in sorted(ROOT.glob("allocator/**/*.py")))
    messages = history(steps)
    rng = random.Random(0)
    for message in messages[2::2]:
        start = rng.randrange(len(source) - 2 * characters)
        message["content"][0]["content"] = source[start : start + rng.randrange(2 * characters)]
    return messages


def main() -> None:
    for steps, characters in ((32, 11_000), (100, 3100)):
        messages = agent_history(steps, characters)
        ours = []
        theirs = []
        for _ in range(20):
            rules = starter(without=["clear"])
            budgeter = Budgeter(rules, tracer_provider=TracerProvider(), registry=CollectorRegistry())
            for end in range(len(messages) - 10, len(messages) + 1, 2):
                prefix = messages[:end]
                started = time.perf_counter()
                context = budgeter.fit(prefix, conversation="c")
                request = context.anthropic_messages()
                fitted = time.perf_counter()
                json.dumps(request)
                if end > len(messages) - 10:
                    ours.append(fitted - started)
                    theirs.append(time.perf_counter() - fitted)
                with context.call(provider="anthropic", model=rules.model) as call:
                    call.record(Usage(input_tokens=context.preflight.tokens))
        fit = 1000 * statistics.median(ours)
        dumps = 1000 * statistics.median(theirs)
        size = f"{len(messages)} messages, {context.preflight.tokens:,} tokens"
        print(f"{size}: {fit:.2f} ms, which is {fit / dumps:.1f} times json.dumps ({dumps:.2f} ms)")


if __name__ == "__main__":
    main()

"""What `wrap` adds to a call, beside `fit` and rendering by hand: python -m benchmarks.wrap

The real Anthropic SDK sends a simulated history, which grows by a step before each call, to a transport that answers
at once. Each way is timed by turns with a plain client, on the same requests.
"""

import statistics
import time
from collections.abc import Callable

import anthropic
import httpx2
from opentelemetry.sdk.trace import TracerProvider
from prometheus_client import CollectorRegistry

from benchmarks.long_request import agent_history
from lanescope import Budgeter
from tests.builders import starter

SETTINGS = {"model": "claude-sonnet-4-6", "max_tokens": 1000}


def answer(request: httpx2.Request) -> httpx2.Response:
    usage = {"input_tokens": len(request.content) // 4, "output_tokens": 5}
    return httpx2.Response(200, json={"type": "message", "content": [], "usage": usage})


def new_budgeter() -> Budgeter:
    rules = starter(SETTINGS["model"], without=["clear"])
    return Budgeter(rules, tracer_provider=TracerProvider(), registry=CollectorRegistry())


def ways() -> dict[str, Callable[[list[dict]], object]]:
    client = anthropic.Anthropic(
        api_key="made-up", http_client=httpx2.Client(transport=httpx2.MockTransport(answer))
    )
    by_hand = new_budgeter()
    wrapping = new_budgeter()
    wrapped = wrapping.wrap(client)

    def with_fit(messages: list[dict]) -> None:
        context = by_hand.fit(messages, conversation="c")
        with context.call(provider="anthropic", model=SETTINGS["model"]) as call:
            call.record(client.messages.create(**context.anthropic_messages(**SETTINGS)))

    def with_wrap(messages: list[dict]) -> None:
        with wrapping.scope(conversation="c"):
            wrapped.messages.create(messages=messages, **SETTINGS)

    def plainly(messages: list[dict]) -> None:
        client.messages.create(messages=messages, **SETTINGS)

    return {"plain": plainly, "fit": with_fit, "wrap": with_wrap}


def main() -> None:
    for steps, characters in ((10, 1000), (32, 11_000), (100, 3100)):
        messages = agent_history(steps, characters)
        times: dict[str, list[float]] = {"plain": [], "fit": [], "wrap": []}
        for _ in range(30):
            senders = ways()
            first_end = len(messages) - 10
            for end in range(first_end, len(messages) + 1, 2):
                for name, send in senders.items():
                    started = time.perf_counter()
                    send(messages[:end])
                    if end > first_end:
                        times[name].append(1000 * (time.perf_counter() - started))
        plain, fit, wrap = map(statistics.median, times.values())
        print(
            f"{len(messages)} messages: the SDK takes {plain:.2f} ms; fit adds {fit - plain:.2f}, wrap {wrap - plain:.2f}"
        )


if __name__ == "__main__":
    main()

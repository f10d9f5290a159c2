"""Simulated requests of a fixed size, as candidates and as OTLP."""

import random
from collections.abc import Iterator

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

from lanescope import Candidate, Usage
from tests.builders import candidates, policy
from tests.conftest import App

LANES = ("conversation", "evidence", "evidence", "memory")


def sized_policy(count: int):
    return policy(
        130 * count, lanes={"evidence": 60 * count}, reserves={"output": 500, "protocol": 20, "safety": 100}
    )


def offered(count: int, rng: random.Random, recurring: float = 0.0) -> list[Candidate]:
    """The share `recurring` comes from a pool of ten variants for each slot. The rest has not been seen before."""
    specs = []
    for slot in range(count):
        variant = (
            0
            if slot < 2 and recurring
            else rng.randrange(10)
            if slot < recurring * count
            else rng.getrandbits(40)
        )
        own = random.Random(slot * 11 + variant) if slot < recurring * count else rng
        options = {
            "priority": 100 * own.randint(3, 6),
            "utility": own.randrange(10**6),
            "stable": slot < 2,
            "required": slot == 0,
        }
        specs.append(
            (
                f"item-{slot}-{variant:x}",
                "instructions" if slot < 2 else LANES[slot % 4],
                own.randint(20, 280),
                options,
            )
        )
    return candidates(*specs)


def bodies(batches: int, recurring: float = 0.8, spans: int = 512) -> Iterator[bytes]:
    """OTLP requests in protobuf: an allocation of 24 candidates and its call, over and over."""
    app = App()
    rng = random.Random(1)
    budgeters = [app.budgeter(sized_policy(24).override({"release": name})) for name in ("r1", "r2")]
    for batch in range(batches):
        budgeter = budgeters[2 * batch // batches]
        for _ in range(spans // 2):
            context = budgeter.allocate(offered(24, rng, recurring), conversation=f"c{rng.randrange(1000)}")
            with context.call(provider="openai", model="gpt-5-mini") as call:
                counted = context.manifest.selected_tokens + rng.randint(10, 25)
                call.record(
                    Usage(input_tokens=counted, output_tokens=rng.randint(20, 400), cache_read_tokens=256)
                )
        yield encode_spans(app.spans()).SerializeToString()
        app.exporter.clear()

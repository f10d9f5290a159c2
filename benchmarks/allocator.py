"""Time in the request path: python -m benchmarks.allocator"""

import random
import statistics
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterable

from opentelemetry.sdk.trace import TracerProvider
from prometheus_client import CollectorRegistry

from benchmarks.traffic import offered, sized_policy
from lanescope import Budgeter, Usage, allocate
from tests.builders import Words, policy


def timed(work: Callable, inputs: Iterable) -> str:
    times = []
    for each in inputs:
        started = time.perf_counter()
        work(each)
        times.append(1e6 * (time.perf_counter() - started))
    return f"median {statistics.median(times):,.0f} µs, p99 {statistics.quantiles(times, n=100, method='inclusive')[-1]:,.0f} µs"


def main() -> None:
    rng = random.Random(0)
    for count in (8, 32, 64, 128, 1024, 10_000):
        rules = sized_policy(count)
        sample = offered(count, rng)
        tracemalloc.start()
        allocate(rules, sample)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        fresh = (offered(count, rng) for _ in range(min(500, 100_000 // count)))
        print(
            f"allocate, {count:,}: {timed(lambda each, rules=rules: allocate(rules, each), fresh)}, {peak / 1024:,.0f} KiB"
        )

    sinks = {"tracer_provider": TracerProvider(), "registry": CollectorRegistry()}
    budgeter = Budgeter(sized_policy(32), **sinks)

    def request(each: list) -> None:
        with budgeter.allocate(each).call(provider="p", model="m") as call:
            call.record(Usage(input_tokens=3000, output_tokens=100, cache_read_tokens=0))

    print(
        f"allocation, both spans and metrics, 32: {timed(request, (offered(32, rng) for _ in range(1000)))}"
    )

    counter = Words()
    fitter = Budgeter(policy(6000), counter=counter, **sinks)
    history = [
        {"role": ("assistant", "user")[n % 2], "content": f"message {n} " + "word " * 40} for n in range(200)
    ]
    fitter.fit(history)
    print(
        f"warm fit, 200 messages, with its span: {timed(fitter.fit, [history] * 500)}; {len(counter.texts)} counts in all"
    )

    for name, arguments in {
        "import lanescope": ["-c", "import lanescope"],
        "lanescope --help": ["-m", "lanescope_cli", "-h"],
    }.items():
        command = [[sys.executable, *arguments]] * 9
        print(f"{name}, with Python's own start: {timed(subprocess.check_output, command)}")


if __name__ == "__main__":
    main()

"""One collector and then two, on object storage: python -m benchmarks.shared_store s3://bucket/prefix

One batch in eight goes to every collector, as a retry would. Give it an unused prefix.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from benchmarks.load import BATCH, HEADERS, renewed
from benchmarks.traffic import bodies
from lanescope_collector import connect
from tests.servers import eventually, serving
from tests.traces import post

BATCHES = 96


def measure(store: str, collectors: int) -> None:
    prepared = [renewed(body) for body in [*bodies(8, spans=BATCH)] * (BATCHES // 8)]
    with ExitStack() as stack, ThreadPoolExecutor(8) as senders:
        urls = [stack.enter_context(serving(store)).url + "/v1/traces" for _ in range(collectors)]

        def send(number: int) -> None:
            for url in urls if number % 8 == 0 else [urls[number % collectors]]:
                eventually(lambda url=url: post(url, prepared[number], HEADERS)[0] == 200)

        started = time.perf_counter()
        list(senders.map(send, range(BATCHES)))
        rate = BATCHES * BATCH / (time.perf_counter() - started)
    assert connect(store).rows("SELECT count(*) AS spans FROM spans") == [{"spans": BATCHES * BATCH}]
    print(f"{collectors} collectors: {rate:,.0f} spans a second, each stored once")


if __name__ == "__main__":
    for count in (1, 2):
        measure(f"{sys.argv[1]}/{count}", count)

"""How far 200 concurrent calls through the proxy overspend a limit: python -m benchmarks.limits [REDIS_URL]

A simulated provider answers each call with 9,000 tokens after 0.2 s. Each client retries a 429 until it is answered
or refused.
"""

import sys
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from lanescope.spend import Ledger
from tests import wire
from tests.provider import providing
from tests.proxy.upstream import Proxy, proxying
from tests.traces import Filled

CALLS = 200
ANSWER_TOKENS = 9000


def call(proxy: Proxy, tenant: str, cap: int | None) -> int:
    body = wire.request("openai_chat", "gpt-5-mini", [], task=wire.filler(1000), cap=cap)
    while True:
        response = proxy.open("/v1/chat/completions", body, {"x-lanescope-tenant": tenant})
        response.read()
        response.hang_up()
        if response.status != 429:
            return response.status
        time.sleep(0.5)


def trial(folder: Path, url: str, limit: int, cap: int | None) -> str:
    ledger = Ledger.open(url)
    tenant = uuid.uuid4().hex
    ledger.set_limit(tenant, tokens=limit)
    with (
        providing(words=ANSWER_TOKENS, seconds=0.2) as provider,
        proxying(Filled(folder / tenant), provider.url, "--ledger", url) as proxy,
        ThreadPoolExecutor(CALLS) as pool,
    ):
        statuses = Counter(pool.map(lambda _: call(proxy, tenant, cap), range(CALLS)))
    costs = [counts["input"] + counts["output"] for counts in provider.billed]
    assert ledger.balance(tenant).spent == sum(costs)
    over = max(0, sum(costs) - limit) / max(costs)
    return f"limit {limit:,}, cap {cap}: {dict(statuses)}; spent {sum(costs):,}, over by {over:.2f} of a call"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        url = sys.argv[1] if sys.argv[1:] else f"sqlite:///{folder}/spend.db"
        for limit in (50_000, 1_000_000):
            for cap in (ANSWER_TOKENS, None):
                print(trial(Path(folder), url, limit, cap), flush=True)


if __name__ == "__main__":
    main()

"""What the proxy adds to a call, beside a direct one, and its memory under many streams: python -m benchmarks.proxy"""

import asyncio
import http.client
import json
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.load import megabytes
from lanescope_collector.analysis.whatif.starter import starter_policy
from tests.claude import asking, history
from tests.proxy.upstream import event, proxying, upstream
from tests.traces import Filled

THINKING_SECONDS = 0.05
STREAMS = 200
USAGE = {"input_tokens": 100_000, "output_tokens": 5}


def bodies(task: str) -> list[bytes]:
    """A conversation that grows by a step on each call, and is about 400 KB."""
    settings = {"model": "claude-sonnet-4-5", "max_tokens": 1000}
    return [
        json.dumps(asking(history(steps, task=task, size=3700), **settings)).encode()
        for steps in range(80, 120)
    ]


def answer_whole(handler: Any) -> None:
    time.sleep(THINKING_SECONDS)
    handler.send(
        {"type": "message", "content": [], "usage": USAGE | {"input_tokens": len(handler.body) // 4}}
    )


def timed(connection: http.client.HTTPConnection, body: bytes) -> float:
    started = time.perf_counter()
    connection.request("POST", "/v1/messages", body)
    connection.getresponse().read()
    return 1000 * (time.perf_counter() - started)


def added(server: Any, port: int) -> str:
    server.answer = answer_whole
    direct, proxied = (http.client.HTTPConnection("127.0.0.1", each) for each in (server.server_port, port))
    pairs = [(timed(direct, body), timed(proxied, body)) for task in "abcde" for body in bodies(task)]
    server.seen.clear()
    more = statistics.quantiles([through - plain for plain, through in pairs], n=20)
    usual = statistics.median(plain for plain, _ in pairs)
    return f"direct {usual:.1f} ms; adds {more[9]:.1f} ms at the median, {more[18]:.1f} at p95"


async def streams(server: Any, url: str) -> str:
    together = threading.Barrier(STREAMS, timeout=120)
    body = bodies("f")[20]

    def answer(handler: Any) -> None:
        handler.begin()
        handler.chunk(event({"type": "message_start", "message": {"usage": USAGE}}))
        together.wait()
        for _ in range(200):
            handler.chunk(
                event({"type": "content_block_delta", "delta": {"type": "text_delta", "text": "word "}})
            )
            time.sleep(0.02)
        handler.chunk(event({"type": "message_delta", "delta": {}, "usage": USAGE}))
        handler.chunk(b"")

    async def one(session: aiohttp.ClientSession) -> None:
        async with session.post(f"{url}/v1/messages", data=body) as response:
            assert b"message_delta" in await response.read()

    server.answer = answer
    started = time.perf_counter()
    server.socket.listen(1024)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(one(session) for _ in range(STREAMS)))
    server.seen.clear()
    return f"{STREAMS} streams in {time.perf_counter() - started:.1f} s"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, upstream() as server:
        (policy := Path(folder, "policy.toml")).write_text(starter_policy("claude-sonnet-4-5", None))
        print(f"direct: {asyncio.run(streams(server, server.url))}")
        for name, flags in (
            ("observing", []),
            ("shadowing", ["--policy", policy]),
            ("enforcing", ["--policy", policy, "--enforce"]),
        ):
            filled = Filled(Path(folder, name))
            with proxying(filled, server.url, *flags) as proxy:
                figures = added(server, proxy.port), asyncio.run(streams(server, proxy.url))
                proxy.rows("SELECT 1 FROM cache_reuse", 200 + STREAMS)
                peak = megabytes(proxy.process.pid)
            print(f"{name}: {'; '.join(figures)}; at most {peak:.0f} MB")

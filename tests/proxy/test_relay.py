"""The bytes are the client's and the provider's, and each call is recorded."""

import gzip
import http.client
import json
import socket
import threading
import zlib

import brotli
import pytest
import zstandard

from tests.builders import provider_calls
from tests.claude import asking, history
from tests.proxy.upstream import KEY, event, proxying, upstream
from tests.servers import eventually, free_port
from tests.traces import Filled

PATHS = {
    "anthropic_messages": "/v1/messages",
    "openai_chat": "/v1/chat/completions",
    "openai_responses": "/v1/responses",
}
REQUEST = asking(history(2, task="CANARY task"), model="claude-sonnet-4-5", max_tokens=9)
MESSAGE = {
    "type": "message",
    "content": [{"type": "text", "text": "CANARY"}],
    "usage": {"input_tokens": 4321, "output_tokens": 7},
}
START = event({"type": "message_start", "message": {"usage": {"input_tokens": 4321, "output_tokens": 1}}})
PING = event({"type": "ping"})
END = event({"type": "message_delta", "delta": {}, "usage": {"output_tokens": 7}})


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    filled = Filled(tmp_path_factory.mktemp("store"))
    log = tmp_path_factory.mktemp("log") / "log"
    with upstream() as server, log.open("w") as file, proxying(filled, server.url, log=file) as proxy:
        yield server, proxy
    assert "CANARY" not in filled.stored_text() + log.read_text()


def recorded(proxy, task, columns="input_tokens, output_tokens, error"):
    return proxy.rows(f"SELECT {columns} FROM calls WHERE task = '{task}'")[0]


def test_recorded_calls_pass_unchanged_and_give_their_usage(pair):
    (server, proxy) = pair
    expected = {}
    for api, path in PATHS.items():
        for record in provider_calls(api):
            if record["kind"] != "generate":
                continue
            streamed = "stream" in record
            data = (
                b"".join(map(event, record["stream"]))
                if streamed
                else json.dumps(record["response"]).encode()
            )
            kind = "text/event-stream" if streamed else "application/json"
            server.answer = lambda handler, a=(data, record["status"]), kind=kind: handler.send(
                *a, **{"Content-Type": kind}
            )
            sent = json.dumps(record["request"], indent=1).encode()
            response = proxy.open(
                path, sent, {"x-lanescope-service": "played", "x-lanescope-task": record["id"]}
            )
            assert response.status == record["status"]
            assert response.read() == data
            assert server.seen[-1].body == sent
            expected[record["id"]] = (record.get("expected") or {}).get("input_total")
    sql = "SELECT task, input_tokens FROM calls WHERE service = 'played' AND server_pass IS NULL"
    assert dict(proxy.rows(sql, len(expected))) == expected


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        ("deflate", zlib.compress),
        ("zstd", zstandard.compress),
        ("br", brotli.compress),
    ],
)
def test_compressed_bodies_pass_as_they_are_and_are_read(pair, encoding, compress):
    server, proxy = pair
    sent = zstandard.compress(json.dumps(REQUEST).encode())
    data = compress(json.dumps(MESSAGE).encode())
    server.answer = lambda handler: handler.send(data, Content_Encoding=encoding)
    response = proxy.open(
        "/v1/messages?beta=true", sent, {"Content-Encoding": "zstd", "x-lanescope-task": encoding}
    )
    assert response.read() == data
    assert response.headers["Content-Encoding"] == encoding
    assert server.seen[-1].body == sent
    assert eventually(lambda: recorded(proxy, encoding, "input_tokens, item_count") == (4321, 8))


def test_headers_errors_and_other_paths_pass_and_ours_stay_behind(pair):
    server, proxy = pair
    error = b'{"type": "error",  "error": {"type": "rate_limit_error", "message": "CANARY"}}'
    server.answer = lambda handler: handler.send(error, 429, retry_after=17, x_should_retry="true")
    own = {
        "anthropic-beta": "a,b",
        "x-api-key": KEY,
        "x-claude-code-session-id": "s",
        "x-claude-code-agent-id": "a1",
    }
    response = proxy.open(
        "/v1/messages?beta=true", REQUEST, own | {"x-lanescope-task": "limited", "x-lanescope-tenant": "acme"}
    )
    assert response.status == 429
    assert response.read() == error
    assert response.headers["retry-after"] == "17"
    assert response.headers["x-should-retry"] == "true"
    seen = server.seen[-1]
    assert seen.path == "/v1/messages?beta=true"
    assert own.items() <= dict(seen.headers).items()
    assert {name.lower() for name in seen.headers} - set(own) == {
        "host",
        "authorization",
        "accept-encoding",
        "content-length",
    }
    assert recorded(proxy, "limited", "error, conversation, parent_conversation, tenant") == (
        "HTTP429",
        "s/a1",
        "s",
        "acme",
    )
    server.answer = lambda handler: handler.send(MESSAGE, 302, Location=f"{server.url}/elsewhere")
    for method, path in (
        ("GET", "/v1/models?a=%2F"),
        ("HEAD", "/api/hello"),
        ("POST", "/v1/messages/count_tokens"),
        ("POST", "/v1/responses/input_tokens"),
    ):
        assert proxy.open(path, None, {"x-lanescope-task": "other"}, method).status == 302
        assert server.seen[-1].path == path
    metrics = proxy.open("/metrics", method="GET").read().decode()
    assert 'lanescope_proxy_requests_total{outcome="relayed"} 4.0' in metrics
    assert "lanescope_calls_total{" in metrics
    assert proxy.filled.rows("SELECT 1 FROM calls WHERE task = 'other'") == []
    assert proxy.open("/healthz", method="GET").status == 200


def test_a_stream_is_not_buffered(pair):
    (server, proxy) = pair
    arrived = threading.Event()

    def answer(handler):
        handler.begin()
        handler.chunk(START + PING[:9])
        handler.chunk(PING[9:] + END * arrived.wait(30))
        handler.chunk(b"")

    server.answer = answer
    response = proxy.open("/v1/messages", REQUEST, {"x-lanescope-task": "stream"})
    first = response.read(len(START))
    arrived.set()
    assert first + response.read() == START + PING + END
    assert recorded(proxy, "stream") == (4321, 7, None)


@pytest.mark.parametrize("begun", [True, False])
def test_a_client_that_hangs_up_cancels_the_call_and_what_was_used_is_recorded(pair, begun):
    (server, proxy) = pair
    waiting = threading.Event()
    closed = threading.Event()

    def answer(handler):
        if begun:
            handler.begin()
            handler.chunk(START)
        waiting.set()
        handler.connection.recv(1) or closed.set()

    server.answer = answer
    body = json.dumps(REQUEST).encode()
    with socket.create_connection(("127.0.0.1", proxy.port)) as client:
        head = f"POST /v1/messages HTTP/1.1\r\nHost: localhost\r\nx-lanescope-task: left-{begun}\r\nContent-Length: {len(body)}"
        client.sendall(head.encode() + b"\r\n\r\n" + body)
        received = b""
        while waiting.wait(30) and begun and b"message_start" not in received:
            received += client.recv(9999)
    assert closed.wait(30)
    assert recorded(proxy, f"left-{begun}") == (
        4321 if begun else None,
        None,
        "cancelled",
    )


def test_an_answer_that_the_provider_cuts_is_seen_to_be_cut(pair):
    server, proxy = pair

    def answer(handler):
        handler.begin()
        handler.chunk(START)
        handler.close_connection = True

    server.answer = answer
    with pytest.raises(http.client.IncompleteRead):
        proxy.open("/v1/messages", REQUEST, {"x-lanescope-task": "cut"}).read()
    assert recorded(proxy, "cut") == (4321, None, "ConnectionError")


@pytest.mark.parametrize(
    "body", [b"CANARY, not JSON", b"[1]", b'{"messages": 7, "model": {"CANARY": 1}}', b"[" * 10**5]
)
def test_what_we_cannot_read_is_still_relayed(pair, body):
    server, proxy = pair
    server.answer = lambda handler: handler.send(b"\xff CANARY", Content_Encoding="gzip")
    assert proxy.open("/v1/chat/completions", body).read() == b"\xff CANARY"
    assert server.seen[-1].body == body


def test_other_origins_hosts_websockets_and_huge_bodies_are_refused(pair):
    server, proxy = pair
    before = len(server.seen)
    refused = [
        proxy.open("/v1/messages", REQUEST, {"Host": "example.test"}),
        proxy.open("/v1/messages", REQUEST, {"Origin": "https://example.test"}),
        proxy.open(f"{server.url}/v1/messages", REQUEST),
        proxy.open(
            "/v1/responses",
            None,
            {"Upgrade": "websocket", "Connection": "Upgrade", "originator": "codex_exec"},
            "GET",
        ),
        proxy.open("/v1/messages", None, {"Content-Length": str(2**30)}),
    ]
    assert [each.status for each in refused] == [403, 403, 403, 426, 413]
    assert len(server.seen) == before
    assert json.load(refused[-1])["error"]["type"] == "request_too_large"


def test_a_broken_store_a_dead_collector_and_a_dead_upstream(pair, filled, make_filled):
    server, _ = pair
    server.answer = lambda handler: handler.send(MESSAGE)
    with proxying(filled, server.url) as proxy:
        assert proxy.open("/healthz", method="GET").status == 200
        (filled.path / "lanescope.json").write_text("torn")
        assert [proxy.open("/v1/messages", REQUEST).status for _ in range(3)] == [200] * 3
    dead = f"http://127.0.0.1:{free_port()}"
    with proxying(make_filled(), server.url, "--collector", dead, "--openai", dead) as proxy:
        assert json.load(proxy.open("/v1/messages", REQUEST)) == MESSAGE
        response = proxy.open("/v1/responses?key=CANARY", {"input": "CANARY"})
        assert response.status == 502
        assert "cannot be reached" in (text := response.read().decode())
        assert "CANARY" not in text

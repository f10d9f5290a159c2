"""A server on loopback that answers as it is told to, and a proxy in front of it."""

import http.client
import json
import os
import socket
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from tests.servers import LANESCOPE, eventually, free_port, running

KEY = "sk-made-up-CANARY"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def respond(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(SimpleNamespace(path=self.path, headers=self.headers, body=self.body))
        self.server.answer(self)

    do_GET = do_POST = do_HEAD = respond

    def send(self, data, status=200, **headers):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self.begin(status, **{"Content-Type": "application/json", "Content-Length": len(data)} | headers)
        self.wfile.write(data * (self.command != "HEAD"))

    def begin(self, status=200, **headers):
        self.send_response(status)
        for name, value in (
            headers or {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"}
        ).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def setup(self):
        super().setup()
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def log_message(self, *_):
        pass


def event(data):
    return (f"event: {data['type']}\n" if "type" in data else "").encode() + b"data: %s\n\n" % json.dumps(
        data
    ).encode()


@contextmanager
def upstream():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(256)
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.seen = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def bare(**variables):
    """An environment with no key, base URL or forward proxy of this machine's."""
    return {"PATH": os.environ["PATH"], **variables} | {
        key: os.environ[key] for key in ["PYTHONPATH"] if key in os.environ
    }


class Proxy:
    def __init__(self, filled, port, process):
        self.filled = filled
        self.port = port
        self.process = process
        self.url = f"http://127.0.0.1:{port}"

    def open(self, path, body=None, headers=None, method="POST"):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method, path, data, {"Authorization": f"Bearer {KEY}"} | (headers or {}))
        response = connection.getresponse()
        response.hang_up = lambda: (response.close(), connection.close())
        return response

    def rows(self, sql, count=1):
        """Once there are that many."""
        return eventually(lambda: rows if len(rows := self.filled.rows(sql)) >= count else None)


@contextmanager
def proxying(filled, url, *flags, log=subprocess.DEVNULL, **variables):
    port = free_port()
    command = [
        *LANESCOPE,
        "proxy",
        "--port",
        port,
        "--openai",
        url,
        "--anthropic",
        url,
        "--store",
        filled.path,
        *flags,
    ]
    with running(list(map(str, command)), port, env=bare(**variables), stderr=log) as process:
        yield Proxy(filled, port, process)

"""A model server on loopback that reads files for some steps and then answers, since a small model calls no tools.

It counts a token for every four characters, and keeps a prefix cache of its own that shares no code with ours.
"""

import json
import os
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Provider(ThreadingHTTPServer):
    steps = 3
    window = 10**6
    path = "/CANARY/{}.txt"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.prompts = []
        self.counts = []
        self.requests = []

    def step(self, text):
        return text.count("contents of")

    def count(self, body):
        """The input, and how much of it an earlier request began with."""
        parts = [body.get(key) for key in ("tools", "system", "instructions", "messages", "input")]
        prompt = json.dumps(parts).rstrip("], nul")
        # The rule warns against commonprefix for paths. Here it is meant to compare character by character.
        shared = max((len(os.path.commonprefix([prompt, each])) for each in self.prompts), default=0)  # noqa: RUF071
        self.prompts.append(prompt)
        return len(prompt) // 4, shared // 4 // 128 * 128


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        body = json.loads(text)
        tokens, cached = self.server.count(body)
        self.server.requests.append(body | {"betas": self.headers.get("anthropic-beta", "").split(",")})
        step = self.server.step(text)
        arguments = {"path": self.server.path.format(step)} if step < self.server.steps else None
        answer = {"completions": chat, "responses": responses, "messages": messages}[
            self.path.rpartition("/")[2].partition("?")[0]
        ]
        status = 200
        reply = answer(f"call_{uuid.uuid4().hex}", arguments, tokens, cached)
        if tokens > self.server.window:
            message = f"prompt is too long: {tokens} tokens > {self.server.window} maximum"
            error = {"type": "invalid_request_error", "message": message}
            status = 400
            reply = {"type": "error", "error": error}
        else:
            self.server.counts.append(tokens)
        data = json.dumps({"id": f"id-{uuid.uuid4().hex}", "model": body["model"]} | reply).encode()
        streams = body.get("stream") and status == 200
        if streams:
            (choice,) = reply["choices"]
            for call in choice["message"].get("tool_calls", ()):
                call["index"] = 0
            chunk = json.loads(data) | {"object": "chat.completion.chunk"}
            chunk["choices"] = [
                {"index": 0, "delta": choice["message"], "finish_reason": choice["finish_reason"]}
            ]
            data = f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


def chat(call_id, arguments, tokens, cached):
    message = {"role": "assistant", "content": "CANARY answer"}
    if arguments:
        function = {"name": "read", "arguments": json.dumps(arguments)}
        message = {"role": "assistant", "content": None}
        message["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
    usage = {"prompt_tokens": tokens, "completion_tokens": 20, "total_tokens": tokens + 20}
    return {
        "object": "chat.completion",
        "created": 1,
        "choices": [{"index": 0, "message": message, "finish_reason": "tool_calls" if arguments else "stop"}],
        "usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}},
    }


def responses(call_id, arguments, tokens, cached):
    text = {"type": "output_text", "text": "CANARY answer", "annotations": []}
    item = {"type": "message", "role": "assistant", "content": [text]}
    if arguments:
        item = {
            "type": "function_call",
            "call_id": call_id,
            "name": "read",
            "arguments": json.dumps(arguments),
        }
    usage = {"input_tokens": tokens, "output_tokens": 20, "total_tokens": tokens + 20}
    usage |= {
        "input_tokens_details": {"cached_tokens": cached},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    output = [item | {"id": f"item_{call_id}", "status": "completed"}]
    return {"object": "response", "created_at": 1, "status": "completed", "output": output, "usage": usage}


def messages(call_id, arguments, tokens, cached):
    """No agent here sets a breakpoint, so nothing is cached."""
    block = {"type": "text", "text": "CANARY answer"}
    if arguments:
        block = {"type": "tool_use", "id": call_id, "name": "read", "input": arguments}
    usage = {"input_tokens": tokens, "output_tokens": 20}
    return {
        "type": "message",
        "role": "assistant",
        "content": [block],
        "stop_reason": "tool_use" if arguments else "end_turn",
        "usage": usage | {"cache_read_input_tokens": 0, "cache_creation_input_tokens": 0},
    }


@contextmanager
def provider(**settings):
    with Provider() as server:
        vars(server).update(settings)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

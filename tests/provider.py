"""A provider on loopback that speaks the three APIs well enough for real SDKs and frameworks, with a prompt cache."""

import json
import threading
import time
import uuid
from contextlib import contextmanager
from itertools import takewhile

from tests import wire
from tests.proxy.upstream import event, upstream

APIS = {path: api for api, path in wire.PATHS.items()}


class Provider:
    """Calls the tool `read` until a request holds `steps` results, and then answers with `words` words.

    `faults` has what goes wrong with the next requests: a status, or `no_usage`, `cut` or `reset`.
    """

    def __init__(self, server, *, steps=0, words=3, seconds=0.0):
        self.url = server.url
        self.seen = server.seen
        self.steps = steps
        self.words = words
        self.seconds = seconds
        self.faults = []
        self.billed = []
        self._prompts = []
        self._lock = threading.Lock()
        server.answer = self._answer

    @property
    def bodies(self):
        return [json.loads(each.body) for each in self.seen]

    def _answer(self, handler):
        api = APIS.get(handler.path.partition("?")[0])
        if api is None:
            return handler.send(
                {"object": "list", "data": [], "usage": {"prompt_tokens": 8, "total_tokens": 8}}
            )
        body = json.loads(handler.body)
        fault = handler.headers.get("x-fault") or (self.faults.pop(0) if self.faults else None)
        time.sleep(self.seconds)
        if str(fault).isdigit():
            error = {"type": "error", "error": {"type": "api_error", "message": "No."}}
            return handler.send(error, int(fault), retry_after_ms=1)
        if fault == "reset":
            handler.close_connection = True
            return None
        counts = self._count(body)
        results = sum(map(json.dumps(wire.messages_of(body)).count, _RESULT_MARKS))
        call_id = f"call_{results}" if results < self.steps else None
        whole, events = _WRITERS[api](body, counts, call_id, ["word "] * counts["output"])
        if fault == "no_usage":
            whole.pop("usage")
            events = [each for each in events if "choices" not in each or each["choices"]]
        if not body.get("stream"):
            return handler.send(whole)
        handler.begin()
        for each in events[: len(events) // 2] if fault == "cut" else events:
            handler.chunk(event(each))
        if fault == "cut":
            handler.close_connection = True
            return None
        if api == "openai_chat":
            handler.chunk(b"data: [DONE]\n\n")
        return handler.chunk(b"")

    def _count(self, body):
        prompt = _without_markers(
            [body.get(key) for key in ("tools", "system", "instructions", "messages", "input")]
        )
        text = json.dumps(prompt)
        cap = body.get("max_tokens") or body.get("max_completion_tokens") or body.get("max_output_tokens")
        with self._lock:
            shared = max((_shared_length(text, earlier) for earlier in self._prompts[-8:]), default=0)
            self._prompts.append(text)
            counts = {
                "input": len(text) // 4,
                "read": shared // 4 // 128 * 128,
                "output": min(self.words, cap or 10**9),
            }
            self.billed.append(counts)
        return counts


_RESULT_MARKS = ('"role": "tool"', '"function_call_output"', '"tool_result"')


def _shared_length(first, second):
    return len(list(takewhile(bool, map(str.__eq__, first, second))))


def _without_markers(value):
    """A cache marker is not part of the prompt, and a text is the same as a list of one text block."""
    if isinstance(value, list):
        if len(value) == 1 and isinstance(value[0], dict) and value[0].get("type") in ("text", "input_text"):
            return value[0]["text"]
        return [_without_markers(each) for each in value]
    if isinstance(value, dict):
        return {key: _without_markers(each) for key, each in sorted(value.items()) if "cache" not in key}
    return value


def _chat(body, counts, call_id, words):
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": 1, "model": body["model"]}
    usage = {
        "prompt_tokens": counts["input"],
        "completion_tokens": counts["output"],
        "total_tokens": counts["input"] + counts["output"],
        "prompt_tokens_details": {"cached_tokens": counts["read"]},
    }
    message = {"role": "assistant", "content": "".join(words)}
    deltas = [{"role": "assistant", "content": word} for word in words]
    if call_id:
        call = {
            "index": 0,
            "id": call_id,
            "type": "function",
            "function": {"name": "read", "arguments": "{}"},
        }
        message = {"role": "assistant", "content": None, "tool_calls": [call]}
        deltas = [message]
    reason = "tool_calls" if call_id else "stop"
    chunk = head | {"object": "chat.completion.chunk"}
    events = [chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    events.append(chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]})
    if body.get("stream_options"):
        events.append(chunk | {"choices": [], "usage": usage})
    choice = {"index": 0, "message": message, "finish_reason": reason}
    return head | {"object": "chat.completion", "choices": [choice], "usage": usage}, events


def _responses(body, counts, call_id, words):
    text = {"type": "output_text", "text": "".join(words), "annotations": []}
    item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": [text]}
    place = {"item_id": "msg_1", "output_index": 0, "content_index": 0, "logprobs": []}
    deltas = [{"type": "response.output_text.delta", "delta": word, **place} for word in words]
    if call_id:
        item = {
            "type": "function_call",
            "id": f"fc_{call_id}",
            "call_id": call_id,
            "name": "read",
            "arguments": "{}",
        }
        deltas = []
    head = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": 1, "model": body["model"]}
    usage = {
        "input_tokens": counts["input"],
        "output_tokens": counts["output"],
        "total_tokens": counts["input"] + counts["output"],
        "input_tokens_details": {"cached_tokens": counts["read"], "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    whole = head | {"status": "completed", "output": [item], "usage": usage}
    events = [
        {"type": "response.created", "response": head | {"status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        *deltas,
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
    ]
    return whole, [each | {"sequence_number": number} for number, each in enumerate(events)]


def _anthropic(body, counts, call_id, words):
    usage = {
        "input_tokens": counts["input"] - counts["read"],
        "cache_read_input_tokens": counts["read"],
        "cache_creation_input_tokens": 0,
        "output_tokens": counts["output"],
    }
    block = {"type": "text", "text": "".join(words)}
    opening = {"type": "text", "text": ""}
    deltas = [{"type": "text_delta", "text": word} for word in words]
    if call_id:
        block = opening = {"type": "tool_use", "id": call_id, "name": "read", "input": {}}
        deltas = []
    head = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": body["model"]}
    reason = "tool_use" if call_id else "end_turn"
    events = [
        {"type": "message_start", "message": head | {"content": [], "usage": usage | {"output_tokens": 1}}},
        {"type": "content_block_start", "index": 0, "content_block": opening},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {
            "type": "message_delta",
            "delta": {"stop_reason": reason},
            "usage": {"output_tokens": counts["output"]},
        },
        {"type": "message_stop"},
    ]
    return head | {"content": [block], "stop_reason": reason, "usage": usage}, events


_WRITERS = {"openai_chat": _chat, "openai_responses": _responses, "anthropic_messages": _anthropic}


@contextmanager
def providing(**options):
    with upstream() as server:
        yield Provider(server, **options)

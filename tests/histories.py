"""The requests behind Claude Code's logs, as far as a log shows them. It shares no code with our log reader."""

import gzip
import json
from contextlib import suppress


def _lines(path):
    for text in gzip.decompress(path.read_bytes()).split(b"\n"):
        with suppress(ValueError):
            yield json.loads(text)


def recorded_calls(path):
    """For each call of the main conversation: its messages, and the answer with its model and usage."""
    messages = []
    seen = set()
    waiting = set()
    for line in _lines(path):
        if line.get("subtype") == "compact_boundary":
            messages = []
            waiting = set()
        if line.get("type") not in ("user", "assistant") or line.get("isSidechain") or line["uuid"] in seen:
            continue
        seen.add(line["uuid"])
        message = line["message"]
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if message.get("model") == "<synthetic>":
            continue
        is_answer = message["role"] == "assistant"
        goes_on = is_answer and message["id"] in seen
        if is_answer and not goes_on:
            seen.add(message["id"])
            if waiting:  # The user interrupted these calls.
                results = [
                    {"type": "tool_result", "tool_use_id": name, "content": "-"} for name in sorted(waiting)
                ]
                _append(messages, "user", results)
                waiting = set()
            if messages:
                yield list(messages), message
        blocks = [
            block for block in blocks if block["type"] != "tool_result" or block["tool_use_id"] in waiting
        ]
        waiting -= {block.get("tool_use_id") for block in blocks}
        waiting |= {block["id"] for block in blocks if block["type"] == "tool_use"}
        if goes_on and len(messages) > 1 and messages[-1]["role"] == "user":
            # Results can be logged between the blocks of one answer.
            messages[-2] = {"role": "assistant", "content": messages[-2]["content"] + blocks}
        elif blocks:
            _append(messages, message["role"], blocks)


def _append(messages, role, blocks):
    if messages and messages[-1]["role"] == role:
        blocks = messages.pop()["content"] + blocks
    results_first = sorted(blocks, key=lambda block: block["type"] != "tool_result")
    messages.append({"role": role, "content": results_first})

"""A stand-in for Anthropic's counter and cache, written from its caching guide. It shares no code with ours."""

import json
from itertools import count

from tests.traces import span

MARK = {"type": "ephemeral"}


def blocks(request):
    contents = [
        request.get("tools", []),
        request.get("system", []),
        *(m["content"] for m in request["messages"]),
    ]
    return [
        block
        for content in contents
        for block in ([{"type": "text", "text": content}] if isinstance(content, str) else content)
    ]


class Claude:
    """Answers requests, and describes each call as OpenInference would."""

    _numbers = count(1)

    def __init__(self, model="claude-sonnet-4-5"):
        self.model = model
        self.kept = {}
        self.spans = []

    def usage(self, request, at=0, lasts=1):
        ends = []
        marks = []
        prefix = None
        size = 0
        position = 0
        last = None
        for block in blocks(request):
            text = json.dumps({key: value for key, value in block.items() if key != "cache_control"})
            kind = block.get("type")
            position += not (kind == last and kind in ("tool_use", "tool_result"))
            prefix = hash((prefix, text))
            size = size + len(text) * 10 // 36
            last = kind
            ends.append((prefix, size, position))
            if marker := block.get("cache_control"):
                marks.append((len(ends), marker))
        marks += [(len(ends), request["cache_control"])] if "cache_control" in request else []
        assert len(marks) <= 4
        read = kept = hourly = 0
        for end, _ in marks:
            for prefix, tokens, position in ends[:end]:
                ready, used, seconds = self.kept.get(prefix, (float("inf"), 0, 0))
                if ends[end - 1][2] - position < 20 and ready <= at <= used + seconds:
                    read = max(read, tokens)
                    self.kept[prefix] = (ready, at, seconds)
        for end, marker in marks:
            prefix, tokens, _ = ends[end - 1]
            if tokens > max(read, 1024):
                seconds = 3600 if marker.get("ttl") == "1h" else 300
                kept = tokens
                hourly = tokens - read if seconds == 3600 else hourly
                ready, used, held = self.kept.get(prefix, (0, 0, -1))
                self.kept[prefix] = (ready if at <= used + held else at + lasts, at, seconds)
        written = max(0, kept - read)
        return {
            "input_tokens": size + 3 - read - written,
            "output_tokens": 50,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "cache_creation": {"ephemeral_1h_input_tokens": hourly},
        }

    def answer(self, request, at=0, lasts=1):
        return {"model": self.model, "stop_reason": "end_turn", "usage": self.usage(request, at, lasts)}

    def send(self, request, at, lasts=1, **more):
        attributes = {
            "openinference.span.kind": "LLM",
            "llm.provider": "anthropic",
            "llm.model_name": self.model,
            "input.value": json.dumps({"model": self.model, **request}),
            "output.value": json.dumps(self.answer(request, at, lasts)),
        }
        self.spans.append(span(1, attributes | more, trace=next(self._numbers), at=at, lasts=lasts))


def step(number, size=4000, tool="read", calls=1):
    ids = [f"call_{number}_{each}" for each in range(calls)]
    uses = [
        block
        for name in ids
        for block in (
            {"type": "text", "text": f"Next, {name}."},
            {"type": "tool_use", "id": name, "name": tool, "input": {"path": f"/src/{name}"}},
        )
    ]
    filler = "some words here " * (size // 16)
    results = [{"type": "tool_result", "tool_use_id": name, "content": f"{name} {filler}"} for name in ids]
    return [{"role": "assistant", "content": uses}, {"role": "user", "content": results}]


def history(steps, first=0, task="Mend the build.", **options):
    return [{"role": "user", "content": task}, *(m for n in range(first, steps) for m in step(n, **options))]


def asking(messages, system="Follow the rules. " * 400, marker=MARK, **more):
    """With a breakpoint after the system prompt and one at the end, unless `marker` is None."""
    request = json.loads(
        json.dumps({"system": [{"type": "text", "text": system}], "messages": messages, **more})
    )
    if isinstance((last := request["messages"][-1])["content"], str):
        last["content"] = [{"type": "text", "text": last["content"]}]
    for block in (request["system"][0], last["content"][-1]) if marker else ():
        block["cache_control"] = marker
    return request

"""Small logs in each agent's format."""

import json
from datetime import UTC, datetime, timedelta
from itertools import count

START = datetime(2026, 2, 1, tzinfo=UTC)


def at(seconds):
    return (START + timedelta(seconds=seconds)).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def text(words):
    return {"type": "text", "text": words}


def use(call_id, name="Read", **arguments):
    return {
        "type": "tool_use",
        "id": call_id,
        "name": name,
        "input": arguments or {"file_path": f"/src/{call_id}"},
    }


def result(call_id, words):
    return {"type": "tool_result", "tool_use_id": call_id, "content": words}


class Lines:
    def __init__(self, start=0):
        self.lines = []
        self.clock = count(start)

    def text(self):
        return "".join(json.dumps(line) + "\n" for line in self.lines)


class ClaudeCode(Lines):
    def __init__(self, session="s1", start=0, **common):
        super().__init__(start)
        self.common = {"sessionId": session, "cwd": "/home/someone/shop", **common}
        self.last = None

    def line(self, kind, parent="last", **fields):
        uuid = f"{self.common['sessionId']}{self.common.get('agentId', '')}-{len(self.lines)}"
        links = {"uuid": uuid, "parentUuid": self.last if parent == "last" else parent}
        self.lines.append({"type": kind, **self.common, **links, "timestamp": at(next(self.clock)), **fields})
        self.last = uuid
        return uuid

    def user(self, *blocks, **fields):
        content = blocks[0] if isinstance(blocks[0], str) else list(blocks)
        return self.line("user", message={"role": "user", "content": content}, **fields)

    def answer(
        self,
        name,
        tokens,
        *blocks,
        output=50,
        read=0,
        written=0,
        stop="end_turn",
        model="claude-sonnet-4-5",
        usage=None,
        **fields,
    ):
        counts = {"input_tokens": tokens - read - written, "output_tokens": output}
        counts |= {"cache_read_input_tokens": read, "cache_creation_input_tokens": written, **(usage or {})}
        content = list(blocks) or [text(f"Answer {name}")]
        message = {
            "id": name,
            "role": "assistant",
            "model": model,
            "content": content,
            "stop_reason": stop,
            "usage": counts,
        }
        return self.line("assistant", message=message, **fields)

    def steps(self, number, size=900, start=20_000, first=0):
        """Tool calls whose results are of `size` characters, under a perfect cache."""
        for step in range(first, first + number):
            tokens, before = (start + (size // 3 + 90) * n for n in (step, step - 1))
            read = before if step else 0
            self.answer(
                f"msg_{self.common['sessionId']}_{step}",
                tokens,
                use(f"t{step}"),
                read=read,
                written=tokens - read,
            )
            self.user(result(f"t{step}", f"{step:0{size}}"))
        return self


class Codex(Lines):
    def __init__(self, thread, start=0, **meta):
        super().__init__(start)
        self.line(
            "session_meta",
            id=thread,
            cwd="C:\\work\\shop",
            base_instructions={"text": "Be careful. " * 50},
            **meta,
        )
        self.line("turn_context", model="gpt-5")

    def line(self, kind, **payload):
        self.lines.append({"timestamp": at(2 * next(self.clock)), "type": kind, "payload": payload})

    def item(self, **payload):
        self.line("response_item", **payload)

    def say(self, role, words):
        kind = "output_text" if role == "assistant" else "input_text"
        self.item(type="message", role=role, content=[{"type": kind, "text": words}])
        self.line("event_msg", type="user_message" if role == "user" else "agent_message", message=words)

    def count(self, total, last):
        usage = [{"input_tokens": n, "cached_input_tokens": 0, "output_tokens": 0} for n in (total, last)]
        self.line(
            "event_msg",
            type="token_count",
            info={"total_token_usage": usage[0], "last_token_usage": usage[1]},
        )


class Pi(Lines):
    def __init__(self, session="p1", version=3):
        super().__init__()
        self.version = version
        self.last = None
        self.lines.append(
            {"type": "session", "version": version, "id": session, "timestamp": at(0), "cwd": "/x/shop"}
        )

    def line(self, kind, parent="last", **fields):
        links = {"id": f"e{len(self.lines)}", "parentId": self.last if parent == "last" else parent}
        self.lines.append(
            {"type": kind, **(links if self.version > 1 else {}), "timestamp": at(next(self.clock)), **fields}
        )
        self.last = links["id"]
        return self.last

    def user(self, words, **fields):
        return self.line("message", message={"role": "user", "content": [text(words)]}, **fields)

    def answer(self, fresh, read=0, stop="stop", **more):
        usage = {"input": fresh, "output": 7 if fresh else 0, "cacheRead": read, "cacheWrite": 0}
        message = {
            "role": "assistant",
            "content": [text(f"Answer {len(self.lines)}")] * bool(fresh),
            "usage": usage,
        }
        message |= {"provider": "anthropic", "model": "claude-sonnet-4-5", "stopReason": stop}
        return self.line("message", message=message | more)


def one_of_each():
    """A small log in each format, of two calls."""
    claude = ClaudeCode()
    codex = Codex("t1")
    pi = Pi()
    claude.user("Begin, señor.")
    claude.steps(2, size=10)
    for total in (100, 250):
        codex.say("user", "Go on, señor.")
        codex.say("assistant", "Done.")
        codex.count(total, total - 100 or 100)
        pi.user("Go on, señor.")
        pi.answer(total)
    return {"claude": claude.text().encode(), "codex": codex.text().encode(), "pi": pi.text().encode()}

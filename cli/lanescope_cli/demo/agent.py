"""A simulated coding agent: long conversations of tool calls, with compactions, subagents and breaks for lunch.

Its sizes are set so that its window fills as real agents' do: about two fifths tool results and two fifths unseen.
"""

from collections.abc import Iterator
from random import Random

from lanescope.prompts.items import Caching, Item, Kind
from lanescope.prompts.tree import Node
from lanescope.telemetry.records import SIMULATED, CallRecord
from lanescope_collector.ingest.spans import ModelCall, Span

SERVICE = "sim-coder"
TASKS = ("billing-api", "storefront", "data-import")
UNSEEN_TOKENS = 35_000  # The system prompt and tool schemas.
COMPACT_AT = 155_000
LIFETIME = 300
# Each tool's share of the calls, and the median tokens of its arguments and of its result.
TOOLS = {
    "Read": (0.27, 60, 950),
    "Bash": (0.33, 80, 170),
    "Edit": (0.2, 280, 75),
    "Grep": (0.14, 75, 190),
    "Write": (0.03, 900, 50),
    "Task": (0.012, 250, 900),
}


class _Conversation:
    def __init__(self, rng: Random, now: float, model: str, unseen: int, **names: str) -> None:
        self.now = now
        self._rng = rng
        self._model = model
        self._unseen = unseen
        self.names = names
        self._tip: Node | None = None
        self.tokens = unseen
        self._cached = 0
        self._cached_at = now

    def add(
        self,
        kind: Kind,
        median: float,
        tool: str | None = None,
        call_id: str | None = None,
        target: int | None = None,
    ) -> int:
        size = min(
            25_000, max(5, round(median * self._rng.lognormvariate(0, 1.1 if kind == "tool_result" else 0.6)))
        )
        self._tip = Node(self._tip, Item(kind, self._rng.getrandbits(63), size, tool, call_id, target))
        self.tokens += size
        return size

    def compact(self) -> None:
        self._tip, self.tokens, self._cached = None, self._unseen, self._unseen
        self.add("compaction", 3500)

    def step(self, tool: str | None) -> Span:
        """One call, whose answer uses `tool` or ends the turn."""
        rng = self._rng
        tip = self._tip
        given = self.tokens
        start = self.now
        read = self._cached if start - self._cached_at <= LIFETIME else 0
        self._cached = given - 3
        self._cached_at = start
        output = sum(self.add(kind, median) for kind, median, chance in _SAID if rng.random() < chance)
        if tool:
            call = (
                tool,
                f"toolu_sim{rng.getrandbits(64):016x}",
                rng.randrange(60 if tool in ("Read", "Edit") else 2**31),
            )
            output += self.add("tool_call", TOOLS[tool][1], *call)
            self.add("tool_result", TOOLS[tool][2], *call)
        else:
            output += self.add("assistant", 200)
        self.now += 2 + output / 60
        record = CallRecord(
            provider="anthropic",
            model=self._model,
            input_tokens=given,
            output_tokens=output,
            cache_read_tokens=read,
            cache_write_tokens=given - 3 - read,
            **self.names,  # type: ignore[arg-type]
        )
        ids = f"{rng.getrandbits(128):032x}", f"{rng.getrandbits(64):016x}"
        described = ModelCall("simulated", record, tip, Caching(partial=True))
        resource = {"service.name": SERVICE, SIMULATED: True}
        return Span(
            *ids, None, "chat", round(start * 1e9), round(self.now * 1e9), {}, resource, call=described
        )


_SAID: tuple[tuple[Kind, int, float], ...] = (("thinking", 125, 0.65), ("assistant", 45, 0.4))


def simulate_agent(*, seed: object, start: float, seconds: float, lengths: tuple[int, ...]) -> Iterator[Span]:
    """A conversation of each length, spread over `seconds` from the Unix time `start`."""
    rng = Random(f"{seed}/{SERVICE}")
    for number, length in enumerate(lengths):
        names = {"conversation": f"{SERVICE}-{number + 1}", "task": TASKS[number % len(TASKS)]}
        began = start + seconds * (number + 0.3) / len(lengths)
        main = _Conversation(rng, began, "claude-sonnet-4-5", UNSEEN_TOKENS, **names)
        main.add("user", 150)
        for step in range(length):
            if main.tokens > COMPACT_AT:
                main.compact()
            tool = (
                None
                if rng.random() < 0.09
                else rng.choices(list(TOOLS), [each[0] for each in TOOLS.values()])[0]
            )
            yield main.step(tool)
            if tool == "Task":
                yield from _subagent(rng, main, step)
            elif tool is None:
                main.now += rng.uniform(400, 2400) if rng.random() < 0.25 else rng.uniform(10, 150)
                main.add("user", 50)


def _subagent(rng: Random, parent: _Conversation, step: int) -> Iterator[Span]:
    name = parent.names["conversation"]
    names = parent.names | {
        "conversation": f"{name}/{step}",
        "parent_conversation": name,
        "agent": "subagent",
    }
    child = _Conversation(rng, parent.now, "claude-haiku-4-5", UNSEEN_TOKENS // 2, **names)
    child.add("user", 250)
    for _ in range(rng.randint(5, 14)):
        yield child.step(rng.choice(("Read", "Grep")))
    parent.now = child.now

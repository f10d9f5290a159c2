"""A simulated coding agent: long conversations of tool calls, with compactions, subagents and breaks for lunch.

Its sizes are set so that its window fills as real agents' do: about two fifths tool results and two fifths unseen.
"""

from collections.abc import Iterator
from random import Random

from msgspec import Struct

from lanescope.prompts.items import Caching, Item, Kind
from lanescope.prompts.tree import Node
from lanescope.telemetry.records import SIMULATED, CallRecord
from lanescope_collector.ingest.spans import ModelCall, Span

SERVICE = "sim-coder"
TASKS = ("billing-api", "storefront", "data-import")
UNSEEN_TOKENS = 35_000  # The system prompt and tool schemas.
COMPACT_AT_TOKENS = 155_000
CACHE_LIFETIME_SECONDS = 300
UNCACHED_TOKENS = 3  # The end of each prompt is neither read from the cache nor written to it.
OUTPUT_TOKENS_PER_SECOND = 60
PROJECT_FILES = 60  # Read and Edit choose among so few files that they often repeat one.
END_OF_TURN_CHANCE = 0.09
LONG_BREAK_CHANCE = 0.25


class _Tool(Struct, frozen=True):
    """A tool's share of all tool calls, and the median sizes of its arguments and its result."""

    share: float
    argument_tokens: int
    result_tokens: int


TOOLS = {
    "Read": _Tool(share=0.27, argument_tokens=60, result_tokens=950),
    "Bash": _Tool(share=0.33, argument_tokens=80, result_tokens=170),
    "Edit": _Tool(share=0.2, argument_tokens=280, result_tokens=75),
    "Grep": _Tool(share=0.14, argument_tokens=75, result_tokens=190),
    "Write": _Tool(share=0.03, argument_tokens=900, result_tokens=50),
    "Task": _Tool(share=0.012, argument_tokens=250, result_tokens=900),
}


class _Labels(Struct, frozen=True):
    """The names that every call of a conversation is recorded under."""

    conversation: str
    task: str
    parent_conversation: str | None = None
    agent: str | None = None


class _Conversation:
    """A growing prompt with its clock and its cache entry. `tokens` is the unseen tokens plus those of every item."""

    def __init__(self, rng: Random, labels: _Labels, *, now: float, model: str, unseen_tokens: int) -> None:
        self.labels = labels
        self.now = now
        self.tokens = unseen_tokens
        self._rng = rng
        self._model = model
        self._unseen_tokens = unseen_tokens
        self._tip: Node | None = None
        self._cached_tokens = 0
        self._cached_at = now

    def add(
        self,
        kind: Kind,
        median_tokens: float,
        tool: str | None = None,
        call_id: str | None = None,
        target: int | None = None,
    ) -> int:
        """Append an item of a random size to the prompt, and return that size in tokens."""
        spread = 1.1 if kind == "tool_result" else 0.6
        tokens = round(median_tokens * self._rng.lognormvariate(0, spread))
        tokens = min(25_000, max(5, tokens))
        digest = self._rng.getrandbits(63)
        item = Item(kind=kind, digest=digest, tokens=tokens, tool=tool, tool_call_id=call_id, target=target)
        self._tip = Node(self._tip, item)
        self.tokens += tokens
        return tokens

    def compact(self) -> None:
        """Replace the history with a summary. Only the unseen start of the prompt stays cached."""
        self._tip = None
        self.tokens = self._unseen_tokens
        self._cached_tokens = self._unseen_tokens
        self.add("compaction", 3500)

    def step(self, tool: str | None) -> Span:
        """Simulate one call, and return its span. The answer calls `tool`, or ends the turn if that is None."""
        prompt_tip = self._tip
        input_tokens = self.tokens
        start = self.now
        is_cache_warm = start - self._cached_at <= CACHE_LIFETIME_SECONDS
        read_tokens = self._cached_tokens if is_cache_warm else 0
        self._cached_tokens = input_tokens - UNCACHED_TOKENS
        self._cached_at = start
        output_tokens = self._add_answer(tool)
        self.now += 2 + output_tokens / OUTPUT_TOKENS_PER_SECOND
        record = CallRecord(
            provider="anthropic",
            model=self._model,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cache_read_tokens=read_tokens,
            cache_write_tokens=self._cached_tokens - read_tokens,
            conversation=self.labels.conversation,
            task=self.labels.task,
            parent_conversation=self.labels.parent_conversation,
            agent=self.labels.agent,
        )
        return Span(
            trace_id=f"{self._rng.getrandbits(128):032x}",
            span_id=f"{self._rng.getrandbits(64):016x}",
            parent_span_id=None,
            name="chat",
            start_ns=round(start * 1e9),
            end_ns=round(self.now * 1e9),
            attributes={},
            resource={"service.name": SERVICE, SIMULATED: True},
            call=ModelCall("simulated", record, prompt_tip, Caching(partial=True)),
        )

    def _add_answer(self, tool: str | None) -> int:
        """Append the model's answer and any tool result, and return the answer's tokens."""
        rng = self._rng
        output_tokens = 0
        if rng.random() < 0.65:
            output_tokens += self.add("thinking", 125)
        if rng.random() < 0.4:
            output_tokens += self.add("assistant", 45)
        if tool:
            call_id = f"toolu_sim{rng.getrandbits(64):016x}"
            target = rng.randrange(PROJECT_FILES if tool in ("Read", "Edit") else 2**31)
            output_tokens += self.add("tool_call", TOOLS[tool].argument_tokens, tool, call_id, target)
            self.add("tool_result", TOOLS[tool].result_tokens, tool, call_id, target)
        else:
            output_tokens += self.add("assistant", 200)
        return output_tokens


def simulate_agent(*, seed: object, start: float, seconds: float, lengths: tuple[int, ...]) -> Iterator[Span]:
    """Yield the spans of one conversation for each number of calls in `lengths`.

    The conversations are spread over `seconds` from the Unix time `start`.
    """
    rng = Random(f"{seed}/{SERVICE}")
    for number, length in enumerate(lengths):
        labels = _Labels(conversation=f"{SERVICE}-{number + 1}", task=TASKS[number % len(TASKS)])
        began = start + seconds * (number + 0.3) / len(lengths)
        main = _Conversation(rng, labels, now=began, model="claude-sonnet-4-5", unseen_tokens=UNSEEN_TOKENS)
        main.add("user", 150)
        for step in range(length):
            if main.tokens > COMPACT_AT_TOKENS:
                main.compact()
            tool = _choose_tool(rng)
            yield main.step(tool)
            if tool == "Task":
                yield from _subagent(rng, main, step)
            elif tool is None:
                main.now += _user_pause_seconds(rng)
                main.add("user", 50)


def _choose_tool(rng: Random) -> str | None:
    """Return the tool that the next answer calls, or None if it ends the turn."""
    if rng.random() < END_OF_TURN_CHANCE:
        return None
    shares = [tool.share for tool in TOOLS.values()]
    return rng.choices(list(TOOLS), shares)[0]


def _user_pause_seconds(rng: Random) -> float:
    """Return how long the user takes to reply. A long break outlasts the cache."""
    if rng.random() < LONG_BREAK_CHANCE:
        return rng.uniform(400, 2400)
    return rng.uniform(10, 150)


def _subagent(rng: Random, parent: _Conversation, step: int) -> Iterator[Span]:
    """Yield the spans of a short subagent conversation, which the parent waits for."""
    labels = _Labels(
        conversation=f"{parent.labels.conversation}/{step}",
        task=parent.labels.task,
        parent_conversation=parent.labels.conversation,
        agent="subagent",
    )
    child = _Conversation(
        rng, labels, now=parent.now, model="claude-haiku-4-5", unseen_tokens=UNSEEN_TOKENS // 2
    )
    child.add("user", 250)
    for _ in range(rng.randint(5, 14)):
        yield child.step(rng.choice(("Read", "Grep")))
    parent.now = child.now

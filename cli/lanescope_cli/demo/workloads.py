"""What a simulated service offers the allocator, and the faults that can be planted in it."""

import hashlib
from functools import lru_cache
from random import Random
from typing import Any

from msgspec import Struct

from lanescope import Candidate, Policy, TokenCount
from lanescope.vocabulary import Lane, Trust

REQUIRED = 1000  # A candidate with this priority must be sent.


class Fault(Struct, frozen=True):
    """A planted problem. It affects `share` of the requests from `start` to `end`, which are fractions of the run."""

    kind: str  # The finding that it should raise.
    share: float = 1.0
    size: float = 0  # The slope or the offset, for faults in counting.
    start: float = 0.0
    end: float = 1.0
    policy: dict[str, Any] = {}  # If given, the fault is this change of policy.


class Workload(Struct, frozen=True, kw_only=True):
    """The traffic of one simulated service."""

    service: str
    provider: str = "openai"
    model: str = "gpt-5-mini"
    requests: int = 500
    scale: float = 1.0  # Multiplies every size.
    noise: float = 0.003  # The counter's error, as a share of the request.
    mishaps: float = 0.0  # The chance, per request, of each kind of harmless one-off fault.
    faults: tuple[Fault, ...] = ()
    run_tokens: int | None = None  # The token budget of each conversation.

    def policy(self, changes: dict[str, Any]) -> Policy:
        """Return the service's policy, with `changes` applied."""

        def size(tokens: int) -> int:
            return round(tokens * self.scale)

        maximums = {
            "instructions": 2400,
            "demonstrations": 1200,
            "evidence": 4000,
            "memory": 600,
            "tools": 2000,
        }
        lanes: dict[str, Any] = {lane: {"max_tokens": size(tokens)} for lane, tokens in maximums.items()}
        lanes["conversation"] = {"max_tokens": size(7000), "order": "recent", "eviction_step": size(2000)}
        reserves = {"output": size(1000), "protocol": 30, "safety": size(300)}
        base = {
            "release": f"{self.service}-v1",
            "context_window": size(20_000),
            "reserves": reserves,
            "lanes": lanes,
        }
        return Policy.from_dict(base).override(changes)


@lru_cache(maxsize=4096)
def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


class _CandidateList:
    """Builds one request's candidates. Each one's position is its index in the list."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self.candidates: list[Candidate] = []

    def add(
        self, name: str, lane: Lane, *, tokens: float, priority: int, content: str = "", utility: float = 0.5
    ) -> None:
        """Append a candidate. Its digest is made from `content`, or from its name if there is none."""
        digest = _digest(f"{self._workload.service}/{content or name}")
        count = TokenCount(
            tokens=max(1, round(tokens * self._workload.scale)),
            method="local_tokenizer",
            counter_release="simulated-1",
            counted_content_sha256=digest,
        )
        stable = lane in ("tools", "instructions", "demonstrations")
        speaker: Trust = "user" if lane == "conversation" else "untrusted"
        candidate = Candidate(
            id=name,
            lane=lane,
            trust="instruction" if stable else speaker,
            placement="stable_prefix" if stable else "variable_body",
            required=priority == REQUIRED,
            priority=priority,
            utility_microunits=1000 * round(1000 * utility),
            original_position=len(self.candidates),
            content_sha256=digest,
            provenance_sha256=_digest(name),
            token_count=count,
        )
        self.candidates.append(candidate)


def offer(
    workload: Workload, rng: Random, conversation: str, message_tokens: list[int], active: set[str]
) -> list[Candidate]:
    """Return one request's candidates.

    `message_tokens` holds the size of each message so far, with the question last. `active` holds the kinds of fault
    that affect this request.
    """
    offered = _CandidateList(workload)
    add = offered.add
    for index, tool in enumerate(("search", "lookup", "escalate")):
        add(f"tool:{tool}", "tools", tokens=180 + 40 * index, priority=900)
    system_text = f"system at {rng.random()}" if "prefix_break" in active else ""
    add("system", "instructions", tokens=900, priority=REQUIRED, content=system_text)
    add("examples", "demonstrations", tokens=500, priority=800)
    for index, tokens in enumerate(message_tokens[:-1]):
        add(f"turn:{index}", "conversation", tokens=tokens, priority=500, content=f"{conversation}/{index}")

    note_count = 9 if "stranded_capacity" in active else 2
    for index in range(note_count):
        add(f"note:{index}", "memory", tokens=100, priority=400, content=f"{conversation}/note/{index}")
    if "oversized_item" in active:
        add("customer-history", "memory", tokens=rng.uniform(900, 2400), priority=400, content=conversation)

    article_count = 24 if "lane_starvation" in active else rng.randint(3, 6)
    for article in rng.sample(range(200), article_count):
        # An article has the same size whenever it is retrieved.
        tokens = 300 + article * 37 % 300
        add(f"article:{article}", "evidence", tokens=tokens, priority=600, utility=rng.uniform(0.2, 0.9))
    if "duplicate_content" in active:
        for copy in range(8):
            add(f"mirror:{copy}", "evidence", tokens=450, priority=600, content="mirrored page", utility=0.95)

    if "required_overflow" in active:
        add(
            "attachment",
            "conversation",
            tokens=rng.uniform(7200, 9000),
            priority=REQUIRED,
            content=conversation,
        )
    last = len(message_tokens) - 1
    add(
        f"turn:{last}",
        "conversation",
        tokens=message_tokens[last],
        priority=REQUIRED,
        content=f"{conversation}/{last}",
    )
    return offered.candidates

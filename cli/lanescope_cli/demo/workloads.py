"""What a simulated service offers the allocator, and the faults that can be planted in it."""

import hashlib
from functools import lru_cache
from random import Random
from typing import Any

from msgspec import Struct

from lanescope import Candidate, Policy, TokenCount
from lanescope.vocabulary import Lane, Trust


class Fault(Struct, frozen=True):
    """Affects `share` of the requests in the part of the run from `start` to `end`."""

    kind: str  # The finding that it should raise.
    share: float = 1.0
    size: float = 0  # The slope or the offset, for faults in counting.
    start: float = 0.0
    end: float = 1.0
    policy: dict[str, Any] = {}  # If given, the fault is this change of policy.


class Workload(Struct, frozen=True, kw_only=True):
    service: str
    provider: str = "openai"
    model: str = "gpt-5-mini"
    requests: int = 500
    scale: float = 1.0  # Multiplies every size.
    noise: float = 0.003  # The counter's error, as a share of the request.
    mishaps: float = 0.0  # How often each of several harmless one-offs happens.
    faults: tuple[Fault, ...] = ()
    run_tokens: int | None = None  # A budget for each conversation.

    def policy(self, changes: dict[str, Any]) -> Policy:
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


def offer(
    workload: Workload, rng: Random, conversation: str, turns: list[int], active: set[str]
) -> list[Candidate]:
    """One request's candidates. `turns` holds the size of each message so far, the question last."""
    made: list[Candidate] = []

    def add(
        name: str, lane: Lane, tokens: float, priority: int, content: str = "", utility: float = 0.5
    ) -> None:
        digest = _digest(f"{workload.service}/{content or name}")
        count = TokenCount(max(1, round(tokens * workload.scale)), "local_tokenizer", "simulated-1", digest)
        stable = lane in ("tools", "instructions", "demonstrations")
        speaker: Trust = "user" if lane == "conversation" else "untrusted"
        candidate = Candidate(
            id=name,
            lane=lane,
            trust="instruction" if stable else speaker,
            placement="stable_prefix" if stable else "variable_body",
            required=priority == 1000,
            priority=priority,
            utility_microunits=1000 * round(1000 * utility),
            original_position=len(made),
            content_sha256=digest,
            provenance_sha256=_digest(name),
            token_count=count,
        )
        made.append(candidate)

    for index, tool in enumerate(("search", "lookup", "escalate")):
        add(f"tool:{tool}", "tools", 180 + 40 * index, 900)
    add("system", "instructions", 900, 1000, f"system at {rng.random()}" if "prefix_break" in active else "")
    add("examples", "demonstrations", 500, 800)
    for index, tokens in enumerate(turns[:-1]):
        add(f"turn:{index}", "conversation", tokens, 500, f"{conversation}/{index}")
    for index in range(9 if "stranded_capacity" in active else 2):
        add(f"note:{index}", "memory", 100, 400, f"{conversation}/note/{index}")
    if "oversized_item" in active:
        add("customer-history", "memory", rng.uniform(900, 2400), 400, conversation)
    articles = rng.sample(range(200), 24 if "lane_starvation" in active else rng.randint(3, 6))
    for article in articles:
        add(f"article:{article}", "evidence", 300 + article * 37 % 300, 600, utility=rng.uniform(0.2, 0.9))
    for copy in range(8 if "duplicate_content" in active else 0):
        add(f"mirror:{copy}", "evidence", 450, 600, "mirrored page", utility=0.95)
    if "required_overflow" in active:
        add("attachment", "conversation", rng.uniform(7200, 9000), 1000, conversation)
    add(f"turn:{len(turns) - 1}", "conversation", turns[-1], 1000, f"{conversation}/{len(turns) - 1}")
    return made

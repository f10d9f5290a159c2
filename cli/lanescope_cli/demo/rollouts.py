"""Two simulated rollouts, through the real `fit`: one that saves money and does no harm, and one that is stopped."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

from prometheus_client import CollectorRegistry

from lanescope import Budgeter, Policy, Rollout, Usage
from lanescope.vocabulary import LANES
from lanescope_cli.demo.recorder import SimulatedTracing
from lanescope_collector.ingest.spans import Span

MODEL = "gpt-4.1"
WINDOW_TOKENS = 128_000
CHARACTERS_PER_TOKEN = 4
MIN_CACHED_TOKENS = 1024
CACHE_BLOCK_TOKENS = 128
CACHE_SECONDS = 1800
MAX_STEPS = 14
# The agent needs the result from this many steps back. Without it, it usually reads that file again.
NEEDED_STEPS_BACK = 2
REREAD_CHANCE = 0.7
_WORDS = (
    "order",
    "parcel",
    "refund",
    "invoice",
    "account",
    "within",
    "days",
    "the",
    "of",
    "is",
    "sent",
    "to",
)
Message = dict[str, Any]


class _Service:
    """One simulated service, with its clock, its provider and its rollout."""

    def __init__(self, name: str, seed: object) -> None:
        self.name = name
        self.rng = Random(f"{seed}/{name}")
        self.recorder = SimulatedTracing(self.rng, name)
        self.instructions = self.text(1280)
        self._cache: dict[int, float] = {}  # When each prefix was last used, by its hash.

    def budgeter(self, *, live: Policy | None, candidate: Policy, share: float) -> Budgeter:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            file: dict[str, Any] = {"share": share}
            for role, policy in (("live", live), ("candidate", candidate)):
                if policy:
                    file[role] = f"{role}.json"
                    (folder / file[role]).write_text(json.dumps(policy.to_dict()))
            (folder / "rollout.json").write_text(json.dumps(file))
            rollout = Rollout(folder / "rollout.json")
            rollout.close()
        return Budgeter(rollout, tracer_provider=self.recorder.tracing, registry=CollectorRegistry())

    def text(self, tokens: int) -> str:
        return " ".join(self.rng.choices(_WORDS, k=3 * tokens // 4))

    def call(
        self,
        budgeter: Budgeter,
        conversation: str,
        messages: list[Message],
        evidence: list[str] | None = None,
    ) -> tuple[list[Message], str | None]:
        """Make one call, and return the messages that were sent and the call's id."""
        self.recorder.now += self.rng.uniform(4, 20)
        context = budgeter.fit(
            messages, system=self.instructions, evidence=evidence, conversation=conversation
        )
        with context.call(provider="openai", model=MODEL) as call:
            sent: list[Message] = context.openai_chat()["messages"]
            call.record(self._usage(sent))
        return sent, call.id

    def take_spans(self) -> list[Span]:
        spans = self.recorder.spans
        self.recorder.spans = []
        return spans

    def _usage(self, sent: list[Message]) -> Usage:
        now = self.recorder.now
        prefix = 0
        shared_tokens = 0
        for message in sent:
            prefix = hash((prefix, json.dumps(message)))
            if prefix in self._cache and now - self._cache[prefix] <= CACHE_SECONDS:
                shared_tokens += _tokens([message])
            self._cache[prefix] = now
        read_tokens = shared_tokens - shared_tokens % CACHE_BLOCK_TOKENS
        return Usage(
            input_tokens=_tokens(sent),
            output_tokens=self.rng.randint(60, 240),
            cache_read_tokens=read_tokens if read_tokens >= MIN_CACHED_TOKENS else 0,
            output_truncated=False,
        )


def simulate_rollouts(*, seed: object, start: float, seconds: float) -> Iterator[Span]:
    """Yield the spans of both services, which run for `seconds` from the Unix time `start`."""
    yield from _fewer_passages(_Service("sim-helpdesk", seed), start, seconds)
    yield from _short_memory(_Service("sim-fixer", seed), start, seconds / 6)


def _fewer_passages(service: _Service, start: float, seconds: float) -> Iterator[Span]:
    """A help desk leaves out the last of the passages that it retrieves, and its answers are rated the same."""
    candidate = _policy("sim-helpdesk-v2").override(
        {"lanes": {"evidence": {"max_tokens": 1950, "overflow_expected": True}}}
    )
    budgeter = service.budgeter(live=None, candidate=candidate, share=0.5)
    conversations = 240
    for number in range(conversations):
        service.recorder.now = start + seconds * number / conversations
        messages: list[Message] = []
        for _ in range(service.rng.randint(2, 3)):
            messages.append({"role": "user", "content": service.text(40)})
            passages = [service.text(400) for _ in range(6)]
            _, call_id = service.call(budgeter, f"{service.name}-{number}", messages, passages)
            messages.append({"role": "assistant", "content": service.text(120)})
        budgeter.score(call_id, min(1, service.rng.gauss(0.8, 0.1)), name="rating")
        yield from service.take_spans()


def _short_memory(service: _Service, start: float, seconds: float) -> Iterator[Span]:
    """An agent keeps only its latest tool result. Each call is smaller, but it has to read its files again."""
    live = _policy("sim-fixer-v1")
    candidate = _policy("sim-fixer-v2").override(
        {"lanes": {"conversation": {"max_tokens": 2600}}, "clear": {"when": "full", "keep_steps": 1}}
    )
    on_trial = service.budgeter(live=live, candidate=candidate, share=0.5)
    stopped = service.budgeter(live=live, candidate=candidate, share=0)
    conversations = 56
    for number in range(conversations):
        service.recorder.now = start + seconds * number / conversations
        budgeter = on_trial if number < conversations - 4 else stopped
        _fix_a_bug(service, budgeter, f"{service.name}-{number}")
        yield from service.take_spans()


def _fix_a_bug(service: _Service, budgeter: Budgeter, conversation: str) -> None:
    messages: list[Message] = [{"role": "user", "content": service.text(80)}]
    results: list[Message] = []
    steps_left = service.rng.randint(4, 6)
    while steps_left and len(results) < MAX_STEPS:
        sent, _ = service.call(budgeter, conversation, messages)
        has_lost_one = any(result not in sent for result in results[-NEEDED_STEPS_BACK:])
        if not has_lost_one or service.rng.random() > REREAD_CHANCE:
            steps_left -= 1
        call_id = f"call_{conversation}_{len(results)}"
        function = {"name": "read_file", "arguments": json.dumps({"path": f"src/module_{steps_left}.py"})}
        results.append({"role": "tool", "tool_call_id": call_id, "content": service.text(1500)})
        messages.append(
            {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]}
        )
        messages.append(results[-1])


def _policy(release: str) -> Policy:
    return Policy.from_dict(
        {
            "release": release,
            "model": MODEL,
            "counter": "calibrated",
            "context_window": WINDOW_TOKENS,
            "reserves": {"output": 400, "safety": 400},
            "lanes": {lane: {"max_tokens": WINDOW_TOKENS // 2} for lane in LANES},
        }
    )


def _tokens(messages: list[Message]) -> int:
    return sum(len(json.dumps(message)) // CHARACTERS_PER_TOKEN for message in messages)

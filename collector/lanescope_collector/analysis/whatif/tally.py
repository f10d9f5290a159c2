"""Adds up what happened under one policy."""

import heapq
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from msgspec import Struct, field

from lanescope.models.rules import Models
from lanescope.selection.policy import Policy
from lanescope.vocabulary import LANES, REASONS
from lanescope_collector.analysis.whatif.bills import Bill
from lanescope_collector.calls.record import StoredCall

Sums = Any  # A Counter, whose type does not allow for dollars.
MOST_CHANGED = 10
_DOLLARS = ("usd", "recorded_usd", "reread_usd")
# These tell of the requests that were looked at, and are never scaled.
_AS_FOUND = ("same_policy", "reproduced", "solved", "too_large", "regret", "with_regret")


class ReplaySettings(Struct, frozen=True):
    """What both sides of a replay are measured by."""

    models: Models
    must_keep: frozenset[str] = frozenset()
    bucket_ns: int = 2**62  # Of the timeline.


class Changed(NamedTuple):
    moved_tokens: int
    allocation_id: str
    row: dict[str, Any]


class Tally(Struct):
    totals: Sums = field(default_factory=Counter)
    conversations: Sums = field(default_factory=Counter)  # Dollars.
    timeline: Sums = field(default_factory=Counter)
    most_changed: list[Changed] = []

    def update(self, other: "Tally") -> None:
        self.totals.update(other.totals)
        self.conversations.update(other.conversations)
        self.timeline.update(other.timeline)
        both = self.most_changed + other.most_changed
        self.most_changed = heapq.nlargest(MOST_CHANGED, both, key=lambda each: each[:2])

    def scale(self, counts: float, dollars: float) -> None:
        """From a sample to all that it was drawn from."""
        for name, value in self.totals.items():
            if name in _DOLLARS:
                self.totals[name] = value * dollars
            elif name not in _AS_FOUND:
                self.totals[name] = round(value * counts)
        for bucket, name in self.timeline:
            if name == "usd":
                self.timeline[bucket, name] *= dollars

    def charge(self, call: StoredCall, bill: Bill, bucket_ns: int) -> None:
        totals = self.totals
        bucket = call.start_ns - call.start_ns % bucket_ns
        totals["calls"] += 1
        self.timeline[bucket, "calls"] += 1
        self.timeline[bucket, "tokens"] += bill.tokens
        if bill.read is not None:
            totals["billed_tokens"] += bill.tokens
            totals["read_tokens"] += bill.read
        if bill.usd is not None:
            totals["priced_calls"] += 1
            totals["usd"] += bill.usd
            totals["recorded_usd"] += call.input_cost_usd or 0
            self.timeline[bucket, "usd"] += bill.usd
            if call.known_conversation:
                self.conversations[call.service, call.known_conversation] += bill.usd

    def revisit(self, bill: Bill | None, sizes: list[int]) -> None:
        self.totals["revisits"] += len(sizes)
        if bill:
            self.totals["reread_usd"] += bill.reread_usd(len(sizes), sum(sizes))

    @property
    def cost(self) -> float:
        """With rereads. Where nothing has a price, tokens stand in."""
        totals = self.totals
        if totals["priced_calls"]:
            return float(totals["usd"] + totals["reread_usd"])
        return token_cost(totals["selected_tokens"], totals["reusable_tokens"])

    def figures(self) -> dict[str, float | None]:
        totals = self.totals

        def ratio(top: str, bottom: str, unit: float = 1) -> float | None:
            return totals[top] / unit / totals[bottom] if totals[bottom] else None

        return {
            "input_cost_usd": totals["usd"] if totals["priced_calls"] else None,
            "selected_tokens": ratio("selected_tokens", "requests"),
            "token_hit_rate": ratio("read_tokens", "billed_tokens"),
            "reusable_rate": ratio("reusable_tokens", "selected_tokens"),
            **{name: totals[name] for name in _COUNTS},
            "drop_rate": ratio("drops", "candidates"),
            "history_drop_rate": ratio("dropped_history_tokens", "history_tokens"),
            "starved_rate": totals["starved"] / served
            if (served := totals["requests"] - totals["failures"])
            else None,
            "utility": ratio("utility", "allocations", 1e6),
            "stranded_tokens": ratio("stranded_tokens", "allocations"),
        }


_COUNTS = ("cleared", "revisits", "failures", "truncated_answers", "over_window", "must_keep_lost", "drops")


def token_cost(tokens: float, reusable: float) -> float:
    """A token that can be read from the cache counts for a tenth."""
    return tokens - 0.9 * reusable


class WindowLimits:
    """Knows when a policy claims a larger window than the model has."""

    def __init__(self, models: Models) -> None:
        self._limits = cache(models.limits_of)

    def is_over(self, policy: Policy, call: StoredCall, otherwise: int | None = None) -> bool:
        """A policy that names a larger model is narrowed to each call's own. `otherwise` is for a model not known."""
        window = self._limits(call.provider, call.answered).context_window or otherwise
        named = self._limits(None, policy.model).context_window or 0
        return bool(window and policy.context_window > max(window, named))


def by_lane(before: Tally, after: Tally) -> Iterable[dict[str, Any]]:
    for lane in LANES:
        for what in ("starved", *REASONS):
            counts = {"before": before.totals[lane, what], "after": after.totals[lane, what]}
            if any(counts.values()):
                yield {"lane": lane, "event": what, **counts}

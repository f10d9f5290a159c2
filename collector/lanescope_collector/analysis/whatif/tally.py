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
from lanescope_collector.calls.bills import Bill
from lanescope_collector.calls.record import StoredCall

# A Counter. Its own type allows only integers, and these hold dollars too.
Sums = Any
MOST_CHANGED = 10
# Utility is stored in millionths.
MICROUNITS = 1e6
# Where nothing has a price, a token that can be read from the cache is taken to cost this much less.
CACHE_DISCOUNT = 0.9
_DOLLARS = ("usd", "recorded_usd", "reread_usd")
# These describe the requests that were examined, so they are not scaled up from a sample.
_NEVER_SCALED = ("same_policy", "reproduced", "solved", "too_large", "regret", "with_regret")
_COUNTS = (
    "cleared",
    "revisits",
    "failures",
    "truncated_answers",
    "over_window",
    "must_keep_lost",
    "drops",
    "added_compactions",
    "capped_results",
)


class ReplaySettings(Struct, frozen=True):
    """The settings that both sides of a replay are measured by."""

    models: Models
    must_keep: frozenset[str] = frozenset()
    # The width of a bucket of the timeline. The default puts all calls into one.
    bucket_ns: int = 2**62


class ChangedRequest(NamedTuple):
    """A request that the policy changes, with its row for the report."""

    moved_tokens: int
    allocation_id: str
    row: dict[str, Any]

    def sort_key(self) -> tuple[int, str]:
        return self.moved_tokens, self.allocation_id


class Tally(Struct):
    """The sums of one side of a replay. `most_changed` is always sorted, with the largest change first."""

    totals: Sums = field(default_factory=Counter)  # By name, or by lane and event.
    conversations: Sums = field(default_factory=Counter)  # Dollars, by service and conversation.
    timeline: Sums = field(default_factory=Counter)  # By bucket and name.
    most_changed: list[ChangedRequest] = []

    def update(self, other: "Tally") -> None:
        """Add another tally to this one."""
        self.totals.update(other.totals)
        self.conversations.update(other.conversations)
        self.timeline.update(other.timeline)
        self.add_changed(other.most_changed)

    def scale(self, count_factor: float, dollar_factor: float) -> None:
        """Scale a sample's sums up to the traffic that it was drawn from."""
        for name, value in self.totals.items():
            if name in _DOLLARS:
                self.totals[name] = value * dollar_factor
            elif name not in _NEVER_SCALED:
                self.totals[name] = round(value * count_factor)
        for bucket, name in self.timeline:
            if name == "usd":
                self.timeline[bucket, name] *= dollar_factor

    def add_changed(self, requests: list[ChangedRequest]) -> None:
        both = self.most_changed + requests
        self.most_changed = heapq.nlargest(MOST_CHANGED, both, key=ChangedRequest.sort_key)

    def add_bill(self, call: StoredCall, bill: Bill, bucket_ns: int) -> None:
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

    def add_revisits(self, bill: Bill | None, sizes: list[int]) -> None:
        self.totals["revisits"] += len(sizes)
        if bill:
            self.totals["reread_usd"] += bill.reread_usd(len(sizes), sum(sizes))

    @property
    def cost(self) -> float:
        """The input cost in dollars, including rereads. Where nothing has a price, it is in tokens."""
        totals = self.totals
        if totals["priced_calls"]:
            return float(totals["usd"] + totals["reread_usd"])
        return token_cost(totals["selected_tokens"], totals["reusable_tokens"])

    def figures(self) -> dict[str, float | None]:
        """Return the figures that a replay reports for one side."""
        totals = self.totals
        served = totals["requests"] - totals["failures"]

        def ratio(numerator: str, denominator: str, unit: float = 1) -> float | None:
            return totals[numerator] / unit / totals[denominator] if totals[denominator] else None

        return {
            "input_cost_usd": totals["usd"] if totals["priced_calls"] else None,
            "selected_tokens": ratio("selected_tokens", "requests"),
            "token_hit_rate": ratio("read_tokens", "billed_tokens"),
            "reusable_rate": ratio("reusable_tokens", "selected_tokens"),
            **{name: totals[name] for name in _COUNTS},
            "drop_rate": ratio("drops", "candidates"),
            "history_drop_rate": ratio("dropped_history_tokens", "history_tokens"),
            "starved_rate": totals["starved"] / served if served else None,
            "utility": ratio("utility", "allocations", MICROUNITS),
            "stranded_tokens": ratio("stranded_tokens", "allocations"),
        }


def token_cost(tokens: float, reusable_tokens: float) -> float:
    """Return a cost in tokens, for traffic that has no prices."""
    return tokens - CACHE_DISCOUNT * reusable_tokens


class WindowLimits:
    """Detects a policy that claims a larger window than the model has."""

    def __init__(self, models: Models) -> None:
        self._limits = cache(models.limits_of)

    def is_over(self, policy: Policy, call: StoredCall, fallback_window: int | None = None) -> bool:
        """Return whether the policy's window is too large for the call. `fallback_window` is for an unknown model."""
        call_window = self._limits(call.provider, call.answered).context_window or fallback_window
        if not call_window:
            return False
        # A policy that names a larger model is narrowed to each call's own, so that model's window is allowed too.
        named_window = self._limits(None, policy.model).context_window or 0
        return policy.context_window > max(call_window, named_window)


def by_lane(before: Tally, after: Tally) -> Iterable[dict[str, Any]]:
    """Yield a row for each lane and event that either side has counted."""
    for lane in LANES:
        for event in ("starved", *REASONS):
            counts = {"before": before.totals[lane, event], "after": after.totals[lane, event]}
            if any(counts.values()):
                yield {"lane": lane, "event": event, **counts}

"""Adds up what happened under one policy."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any

from msgspec import Struct, field

from lanescope.models.rules import Models
from lanescope.selection.policy import Policy
from lanescope.vocabulary import LANES, REASONS
from lanescope_collector.analysis.whatif.bills import Bill
from lanescope_collector.analysis.whatif.calls import Call

Sums = Any  # A Counter, whose type does not allow for dollars.


class Terms(Struct, frozen=True):
    """What both sides of a replay are measured by."""

    models: Models
    must_keep: frozenset[str] = frozenset()
    bucket_ns: int = 2**62  # Of the timeline.


class Tally(Struct):
    totals: Sums = field(default_factory=Counter)
    conversations: Sums = field(default_factory=Counter)  # Dollars.
    timeline: Sums = field(default_factory=Counter)

    def update(self, other: "Tally") -> None:
        for name in self.__struct_fields__:
            getattr(self, name).update(getattr(other, name))

    def charge(self, call: Call, bill: Bill, bucket_ns: int) -> None:
        totals, bucket = self.totals, call.start_ns - call.start_ns % bucket_ns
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
            if call.conversation:
                self.conversations[call.service, call.conversation] += bill.usd

    def revisit(self, bill: Bill | None, sizes: list[int]) -> None:
        self.totals["revisits"] += len(sizes)
        if bill:
            self.totals["reread_usd"] += bill.reread_usd(len(sizes), sum(sizes))

    @property
    def cost(self) -> float:
        """With rereads. Where nothing has a price, tokens stand in, and one that is read counts for a tenth."""
        totals = self.totals
        if totals["priced_calls"]:
            return float(totals["usd"] + totals["reread_usd"])
        return float(totals["selected_tokens"] - 0.9 * totals["reusable_tokens"])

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
            "starved_rate": totals["starved"] / served
            if (served := totals["requests"] - totals["failures"])
            else None,
            "utility": ratio("utility", "allocations", 1e6),
            "stranded_tokens": ratio("stranded_tokens", "allocations"),
        }


_COUNTS = ("cleared", "revisits", "failures", "truncated_answers", "over_window", "must_keep_lost", "drops")


class Windows:
    """Knows when a policy claims a larger window than the model has."""

    def __init__(self, models: Models) -> None:
        self._limits = cache(models.limits_of)

    def is_over(self, policy: Policy, call: Call, otherwise: int | None = None) -> bool:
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

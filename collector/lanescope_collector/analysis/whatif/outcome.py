"""What one request sends under a policy, in the same form whether it is known by its items or by its candidates."""

from collections.abc import Callable, Hashable

from msgspec import Struct

from lanescope.selection.policy import Policy
from lanescope_collector.analysis.whatif.bills import Draft
from lanescope_collector.analysis.whatif.rerun import Decisions


class Outcome(Struct, kw_only=True):
    policy: Policy | None = None  # None if none was in force.
    error: str | None = None
    draft: Draft | None = None  # None if nothing would be sent.
    identity: object = None  # Two outcomes of one request send the same if this is equal.
    # The tokens of its first so many items. For candidates they are our own count, as in the allocation.
    selected: Callable[[int], int] = lambda items: 0
    counts: dict[Hashable, int] = {}  # What it adds to a tally.
    revisits: list[int] = []  # For each revisit that it is the first to hold, the tokens to read again.
    cache_lifetime: str | None = None  # None leaves it as recorded.
    moved: Callable[[int], int] | None = (
        None  # Where a point of the recorded prompt lies in this one, in tokens.
    )
    decisions: Decisions | None = None

"""What one request sends under a policy, in the same form whether it is known by its items or by its candidates."""

from collections.abc import Callable, Hashable

from msgspec import Struct

from lanescope.selection.policy import Policy
from lanescope_collector.analysis.whatif.rerun import Decisions
from lanescope_collector.calls.bills import Draft


class Outcome(Struct, kw_only=True):
    # None if no policy was in force.
    policy: Policy | None = None
    error: str | None = None
    # None if nothing would be sent.
    draft: Draft | None = None
    # The prompt of an extra call that comes first, to compact the history.
    summarised: Draft | None = None
    # Two outcomes of one request send the same prompt if their identities are equal.
    identity: object = None
    # Gives the tokens of the first n items. For candidates these are our own count, as in the allocation.
    selected_tokens: Callable[[int], int] = lambda items: 0
    # What the request adds to a tally.
    counts: dict[Hashable, int] = {}
    # For each revisit that this request is the first to hold, the tokens that would be read again.
    revisits: list[int] = []
    # None leaves the lifetime as recorded.
    cache_lifetime: str | None = None
    # Gives where a point of the recorded prompt lies in this one, in tokens.
    edited_offset: Callable[[int], int] | None = None
    # Only a request that is known by its candidates has these.
    decisions: Decisions | None = None

    def differs_from(self, other: "Outcome") -> bool:
        """Return whether two outcomes of one request send different prompts, or fail differently."""
        return self.identity != other.identity or self.error != other.error

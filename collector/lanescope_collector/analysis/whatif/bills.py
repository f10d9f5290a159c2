"""What a call would be billed for: the cache model's reads, held to what the recording shows of the cache."""

from collections.abc import Callable, Hashable, Iterable
from functools import cache

from msgspec import Struct
from msgspec.structs import replace

from lanescope.models.cost import Counts, input_cost
from lanescope.models.prices import write_rates
from lanescope.models.rules import Cache, Models
from lanescope.prompts.cache import PromptCache, Sent, expected_read, lifetime_of
from lanescope.prompts.items import Breakpoint, Caching
from lanescope.prompts.misses import TOLERANCE
from lanescope.prompts.requests import lifetime
from lanescope.prompts.tree import Node
from lanescope.selection.policy import Policy
from lanescope_collector.analysis.whatif.calls import Call

# A lifetime is the least that a provider promises. A call that found the cache this much later does so in replay too.
GRACE_SECONDS = 60


class Draft(Struct):
    """A prompt that a call sent, or would send. Sizes are in the provider's tokens."""

    tip: Node
    tokens: int
    tokens_before: Callable[[int], int]  # Its first so many items.
    marks: Iterable[int] | None  # The numbers of items that breakpoints follow. None leaves them as recorded.
    unchanged: int  # The tokens at its start that are as recorded.
    is_recorded: bool


class Seen(Struct, frozen=True):
    """What the recording shows of the cache, beyond the model."""

    rule: Cache
    seconds: int
    most: int | None  # A miss that the model cannot explain happens under any policy.
    least: int  # What a conversation's first call read was left by calls that are not replayed.


class Bill(Struct, frozen=True, gc=False):
    tokens: int
    read: int | None
    usd: float | None
    read_price: float = 0.0  # For each token.
    write_price: float = 0.0

    def reread_usd(self, revisits: int, tokens: int) -> float:
        """One more call for each revisit, and what was cleared written again."""
        return revisits * self.tokens * self.read_price + tokens * self.write_price


class Caches:
    """One side's caches. Give it calls in the order that they were sent."""

    def __init__(self) -> None:
        self._routes: dict[Hashable, PromptCache] = {}

    def bill(self, call: Call, draft: Draft, seen: Seen, policy: Policy | None) -> Bill:
        asked, rule = lifetime(policy.cache_lifetime) if policy else None, seen.rule
        offered = rule.long_lifetime_seconds and asked in (rule.lifetime_seconds, rule.long_lifetime_seconds)
        seconds = asked if asked and offered else seen.seconds
        return _bill(
            call, draft, seen, seconds, self.read(call, draft, rule, seconds, seconds == seen.seconds)
        )

    def read(self, call: Call, draft: Draft, rule: Cache, seconds: int, usual: bool) -> int:
        """By the model alone. `usual` says that the lifetime is the recorded one."""
        if call.accumulated:
            return 0
        if (route := self._routes.get(_route(call))) is None:
            route = self._routes[_route(call)] = PromptCache(rule)
        grace = GRACE_SECONDS if usual and 2 * (call.read_tokens or 0) > call.input_tokens else 0
        usage = (call.read_tokens, call.written_tokens) if draft.is_recorded else (None, None)
        caching = call.caching if usual and draft.marks is None else _asking(call.caching, draft, seconds)
        sent = Sent(
            call.start_ns,
            call.start_ns + call.duration_ns,
            draft.tip,
            caching,
            draft.tokens,
            seconds,
            *usage,
            grace,
        )
        return expected_read(sent, draft.tokens_before, route.send(sent), rule)


class Recording:
    """Runs the model on the calls as they were, in the order that they were sent."""

    def __init__(self, models: Models) -> None:
        self._rule, self._caches = cache(models.cache_of), Caches()
        self._seconds: dict[Hashable, int] = {}
        self._serves: dict[Hashable, bool] = {}

    def see(self, call: Call, draft: Draft) -> tuple[Seen, Bill]:
        rule, route, read = self._rule(call.provider, call.answered), _route(call), call.read_tokens or 0
        thread = (route, call.thread or call.id)
        earlier = self._seconds.get(thread)
        written = call.written_tokens or 0, call.written_1h_tokens or 0
        seconds = self._seconds[thread] = lifetime_of(call.caching, *written, rule, earlier)
        expected = self._caches.read(call, draft, rule, seconds, True)
        missed = read < expected - max(rule.block_tokens, TOLERANCE * expected)
        if read or missed:
            self._serves[route] = bool(read) or self._serves.get(route, False)
        dead = call.read_tokens is None or not self._serves.get(route, True)
        seen = Seen(rule, seconds, read if missed or dead else None, 0 if earlier else read)
        return seen, _bill(call, draft, seen, seconds, expected)


def _route(call: Call) -> Hashable:
    return call.service, call.provider, call.model, call.caching.key


def _asking(caching: Caching, draft: Draft, seconds: int) -> Caching:
    marks = caching.breakpoints and [mark.items for mark in caching.breakpoints]
    if draft.marks is not None:
        marks = sorted({items for items in draft.marks if items})
    return replace(caching, breakpoints=marks and tuple(map(Breakpoint, marks)), seconds=seconds)


def _bill(call: Call, draft: Draft, seen: Seen, seconds: int, expected: int) -> Bill:
    if call.accumulated:  # The provider ran a loop of its own, which no model of ours follows.
        return Bill(call.input_tokens, call.read_tokens, call.input_cost_usd)
    read = max(expected, min(seen.least, draft.unchanged) if seconds >= seen.seconds else 0)
    read = min(read, draft.tokens if seen.most is None else seen.most)
    known = None if call.read_tokens is None else read
    if (rates := call.rates) is None:
        return Bill(draft.tokens, known, None)
    written = _written(call, draft, seen.rule, read)
    hourly = (call.written_1h_tokens or 0) / call.written_tokens if call.written_tokens else seconds == 3600
    if seconds != seen.seconds:
        short, long = write_rates(rates, seen.rule.long_lifetime_seconds or 0)
        rates, hourly = rates._replace(cache_write=long if seconds > seen.rule.lifetime_seconds else short), 0
    usd = input_cost(Counts(draft.tokens, 0, read, written, hourly * written), rates)
    write_price = rates.cache_write_1h if hourly else rates.cache_write
    return Bill(
        draft.tokens,
        known,
        usd,
        (rates.cache_read if read or written else rates.input) / 1e6,
        write_price / 1e6,
    )


def _written(call: Call, draft: Draft, rule: Cache, read: int) -> int:
    if call.written_tokens is None or (rule.writes == "everywhere" and not call.written_tokens):
        return 0
    cached = (call.read_tokens or 0) + call.written_tokens
    if draft.marks is not None and rule.writes == "breakpoints":
        cached = draft.tokens_before(max(draft.marks, default=0))
        return max(0, cached - read) if cached >= rule.min_tokens else 0
    return max(0, draft.tokens - read - (call.input_tokens - cached)) if cached else 0

"""Works out a call's input bill from the cache model's reads, corrected by what the recording shows."""

from collections.abc import Hashable

from msgspec import Struct
from msgspec.structs import replace

from lanescope.models.cost import Counts, input_cost
from lanescope.models.prices import write_rates
from lanescope.models.rules import Cache, Models
from lanescope.prompts.items import Breakpoint, Caching
from lanescope.prompts.misses import TOLERANCE
from lanescope_collector.calls.caches import Caches, SizedPrompt, route_of
from lanescope_collector.calls.record import StoredCall

# A lifetime is the least that a provider promises. A call that found the cache this much later does so in replay too.
GRACE_SECONDS = 60
# Where the allocator changed a prompt, the size of what stayed is only estimated. A read that falls short of the
# expected one by less than this share is not taken for a miss.
ALLOCATED_TOLERANCE = 0.2
HOUR_SECONDS = 3600
TOKENS_PER_RATE = 1e6


class Draft(SizedPrompt, kw_only=True):
    """A prompt as it would be sent."""

    # Cache breakpoints, each as the number of items before it. None leaves them as recorded.
    marks: list[int] | None
    # The tokens at its start that are as recorded.
    unchanged: int


class CacheEvidence(Struct, frozen=True):
    """What a recorded call shows about the cache, beyond what the cache model predicts."""

    lifetime_seconds: int
    # A miss that the model cannot explain happens under any policy, so no more than this is read.
    max_read: int | None
    # What a conversation's first call read was left by calls that are not replayed, so at least this is read.
    min_read: int
    # Where a conversation passes from one source to another, the model cannot match its prompts. The call is then
    # taken to read all but this many tokens, as it did.
    unread: int | None


class Bill(Struct, frozen=True, gc=False):
    """What one call's input is billed for."""

    tokens: int
    read: int | None  # Tokens read from the cache. None if the provider does not report them.
    usd: float | None  # None if the model has no price.
    read_price: float = 0.0  # Both prices are in dollars for one token.
    write_price: float = 0.0

    def reread_usd(self, revisits: int, tokens: int) -> float:
        """Return the cost of one more call for each revisit, and of writing the cleared `tokens` again."""
        return revisits * self.tokens * self.read_price + tokens * self.write_price


class _PreviousCall(Struct, frozen=True, gc=False):
    origin: Hashable  # Its route and its source.
    tokens: int


class Biller:
    """Bills the calls on one side of a replay.

    Invariant: the modelled caches hold what the calls so far have left in them. So calls must be given in the order
    that they were sent.
    """

    def __init__(self, models: Models) -> None:
        self._caches = Caches(models)
        self._previous: dict[Hashable, _PreviousCall] = {}
        # For each route that has had a hit or a miss: whether it has ever had a hit.
        self._has_hit: dict[Hashable, bool] = {}

    def as_recorded(self, call: StoredCall, draft: Draft, source: Hashable) -> tuple[CacheEvidence, Bill]:
        """Return what a recorded call shows about the cache, and its modelled bill.

        Prompts from one `source` are made of the same kind of items, so only those can be matched with each other.
        """
        rule = self._caches.rule(call)
        route = route_of(call)
        origin = (route, source)
        read = call.cache_read_tokens or 0
        seconds = self._caches.recorded_lifetime(call)
        expected = self._expected_read(call, draft, seconds, is_recorded_lifetime=True)
        thread = (call.service, call.provider, call.model, call.thread or call.key)
        previous = self._previous.get(thread)
        self._previous[thread] = _PreviousCall(origin, draft.tokens)

        previous_tokens = previous.tokens if previous else 0
        ends_inside_previous = expected < previous_tokens - rule.block_tokens
        tolerance = ALLOCATED_TOLERANCE if call.allocation_id and ends_inside_previous else TOLERANCE
        missed = read < expected - max(rule.block_tokens, tolerance * expected)
        if read:
            self._has_hit[route] = True
        elif missed:
            self._has_hit.setdefault(route, False)
        has_no_cache = call.cache_read_tokens is None or not self._has_hit.get(route, True)
        changed_origin = previous is not None and previous.origin != origin
        evidence = CacheEvidence(
            lifetime_seconds=seconds,
            max_read=read if missed or has_no_cache else None,
            min_read=read if previous is None else 0,
            unread=draft.tokens - read if changed_origin else None,
        )
        return evidence, _bill(call, draft, evidence, rule, seconds=seconds, expected_read=expected)

    def bill(self, call: StoredCall, draft: Draft, evidence: CacheEvidence, asked: int | None) -> Bill:
        """Return the call's bill if it had sent `draft`, and had `asked` for a cache lifetime of that many seconds."""
        rule = self._caches.rule(call)
        seconds = evidence.lifetime_seconds
        offered = (rule.lifetime_seconds, rule.long_lifetime_seconds)
        if asked and rule.long_lifetime_seconds and asked in offered:
            seconds = asked
        is_recorded_lifetime = seconds == evidence.lifetime_seconds
        expected = self._expected_read(call, draft, seconds, is_recorded_lifetime=is_recorded_lifetime)
        return _bill(call, draft, evidence, rule, seconds=seconds, expected_read=expected)

    def _expected_read(
        self, call: StoredCall, draft: Draft, seconds: int, *, is_recorded_lifetime: bool
    ) -> int:
        """Send `draft` to the cache model, and return the tokens that it reads by that model alone."""
        if call.accumulated:
            return 0
        was_mostly_read = 2 * (call.cache_read_tokens or 0) > (call.input_tokens or 0)
        grace = GRACE_SECONDS if is_recorded_lifetime and was_mostly_read else 0
        caching = call.caching
        if not is_recorded_lifetime or draft.marks is not None:
            caching = _caching_for(caching, draft, seconds)
        return self._caches.send(call, draft, caching, seconds, grace)[1]


def _caching_for(recorded: Caching, draft: Draft, seconds: int) -> Caching:
    """Return the recorded cache settings with the draft's breakpoints, all of them with the given lifetime."""
    if draft.marks is not None:
        marks = sorted({items for items in draft.marks if items})
    elif recorded.breakpoints is not None:
        marks = [mark.items for mark in recorded.breakpoints]
    else:
        return replace(recorded, seconds=seconds)
    return replace(recorded, breakpoints=tuple(map(Breakpoint, marks)), seconds=seconds)


def _bill(
    call: StoredCall, draft: Draft, evidence: CacheEvidence, rule: Cache, *, seconds: int, expected_read: int
) -> Bill:
    counts = call.counts()
    if call.accumulated:
        # The provider ran a tool loop of its own, which the cache model cannot follow.
        return Bill(tokens=counts.input, read=call.cache_read_tokens, usd=call.input_cost_usd)
    read = expected_read
    if seconds >= evidence.lifetime_seconds:
        read = max(read, min(evidence.min_read, draft.unchanged))
    if evidence.unread is not None:
        read = max(read, draft.tokens - evidence.unread)
    read = min(read, draft.tokens if evidence.max_read is None else evidence.max_read)
    reported_read = None if call.cache_read_tokens is None else read
    rates = call.rates
    if rates is None:
        return Bill(tokens=draft.tokens, read=reported_read, usd=None)

    written = _written_tokens(call, draft, rule, read)
    # This is the share of the writes that are billed at the one-hour rate.
    hourly_share: float
    if seconds != evidence.lifetime_seconds:
        short_rate, long_rate = write_rates(rates, rule.long_lifetime_seconds or 0)
        rates = rates._replace(cache_write=long_rate if seconds > rule.lifetime_seconds else short_rate)
        hourly_share = 0
    elif counts.written:
        hourly_share = counts.written_1h / counts.written
    else:
        hourly_share = 1 if seconds == HOUR_SECONDS else 0
    billed = Counts(
        input=draft.tokens, output=0, read=read, written=written, written_1h=hourly_share * written
    )
    read_rate = rates.cache_read if read or written else rates.input
    write_rate = rates.cache_write_1h if hourly_share else rates.cache_write
    return Bill(
        tokens=draft.tokens,
        read=reported_read,
        usd=input_cost(billed, rates),
        read_price=read_rate / TOKENS_PER_RATE,
        write_price=write_rate / TOKENS_PER_RATE,
    )


def _written_tokens(call: StoredCall, draft: Draft, rule: Cache, read: int) -> int:
    """Return the tokens that the call would be billed for writing to the cache."""
    if call.cache_write_tokens is None:
        return 0
    if rule.writes == "everywhere" and not call.cache_write_tokens:
        return 0
    if draft.marks is not None and rule.writes == "breakpoints":
        cached = draft.tokens_before(max(draft.marks, default=0))
        return max(0, cached - read) if cached >= rule.min_tokens else 0
    cached = (call.cache_read_tokens or 0) + call.cache_write_tokens
    never_cached = (call.input_tokens or 0) - cached
    return max(0, draft.tokens - read - never_cached) if cached else 0

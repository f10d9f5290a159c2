"""What a call would be billed for: the cache model's reads, held to what the recording shows of the cache."""

from collections.abc import Hashable

from msgspec import Struct
from msgspec.structs import replace

from lanescope.models.cost import Counts, input_cost
from lanescope.models.prices import write_rates
from lanescope.models.rules import Cache, Models
from lanescope.prompts.items import Breakpoint, Caching
from lanescope.prompts.misses import TOLERANCE
from lanescope.prompts.requests import lifetime
from lanescope_collector.calls.caches import Caches, SizedPrompt, route_of
from lanescope_collector.calls.record import StoredCall

# A lifetime is the least that a provider promises. A call that found the cache this much later does so in replay too.
GRACE_SECONDS = 60
# Where the allocator changed a prompt, the size of what stayed is only estimated. To fall short by less is no miss.
ALLOCATED_TOLERANCE = 0.2


class Draft(SizedPrompt, kw_only=True):
    marks: list[int] | None  # The numbers of items that breakpoints follow. None leaves them as recorded.
    unchanged: int  # The tokens at its start that are as recorded.


class CacheEvidence(Struct, frozen=True):
    """What the recording shows of the cache, beyond the model."""

    seconds: int
    most: int | None  # A miss that the model cannot explain happens under any policy.
    least: int  # What a conversation's first call read was left by calls that are not replayed.
    # Where a conversation passes from one source to another, the model cannot match its prompts. The call is then
    # taken to read all but this many tokens, as it did.
    unread: int | None


class Bill(Struct, frozen=True, gc=False):
    tokens: int
    read: int | None
    usd: float | None
    read_price: float = 0.0  # For each token.
    write_price: float = 0.0

    def reread_usd(self, revisits: int, tokens: int) -> float:
        """One more call for each revisit, and what was cleared written again."""
        return revisits * self.tokens * self.read_price + tokens * self.write_price


class Biller:
    """One side of a replay. Give it calls in the order that they were sent."""

    def __init__(self, models: Models) -> None:
        self._caches = Caches(models)
        self._latest: dict[Hashable, tuple[Hashable, int]] = {}  # Each conversation's source, and its input.
        self._serves: dict[Hashable, bool] = {}

    def as_recorded(self, call: StoredCall, draft: Draft, source: Hashable) -> tuple[CacheEvidence, Bill]:
        """Prompts from one `source` are made of the same kind of items."""
        rule = self._caches.rule(call)
        route = route_of(call)
        read = call.cache_read_tokens or 0
        seconds = self._caches.recorded_lifetime(call)
        expected = self._expected_read(call, draft, seconds, is_usual=True)
        thread = (call.service, call.provider, call.model, call.thread or call.key)
        earlier, earlier_tokens = self._latest.get(thread, (None, 0))
        self._latest[thread] = ((route, source), draft.tokens)
        is_inside_a_prompt = expected < earlier_tokens - rule.block_tokens
        tolerance = ALLOCATED_TOLERANCE if call.allocation_id and is_inside_a_prompt else TOLERANCE
        missed = read < expected - max(rule.block_tokens, tolerance * expected)
        if read or missed:
            self._serves[route] = bool(read) or self._serves.get(route, False)
        is_dead = call.cache_read_tokens is None or not self._serves.get(route, True)
        seen = CacheEvidence(
            seconds=seconds,
            most=read if missed or is_dead else None,
            least=read if earlier is None else 0,
            unread=draft.tokens - read if earlier not in (None, (route, source)) else None,
        )
        return seen, _bill(call, draft, seen, rule, seconds, expected)

    def bill(self, call: StoredCall, draft: Draft, seen: CacheEvidence, cache_lifetime: str | None) -> Bill:
        rule = self._caches.rule(call)
        asked = lifetime(cache_lifetime)
        offered = rule.long_lifetime_seconds and asked in (rule.lifetime_seconds, rule.long_lifetime_seconds)
        seconds = asked if asked and offered else seen.seconds
        expected = self._expected_read(call, draft, seconds, is_usual=seconds == seen.seconds)
        return _bill(call, draft, seen, rule, seconds, expected)

    def _expected_read(self, call: StoredCall, draft: Draft, seconds: int, *, is_usual: bool) -> int:
        """By the model alone. `is_usual` says that the lifetime is the recorded one."""
        if call.accumulated:
            return 0
        found_the_cache = 2 * (call.cache_read_tokens or 0) > (call.input_tokens or 0)
        grace = GRACE_SECONDS if is_usual and found_the_cache else 0
        caching = call.caching if is_usual and draft.marks is None else _asking(call.caching, draft, seconds)
        return self._caches.send(call, draft, caching, seconds, grace)[1]


def _asking(caching: Caching, draft: Draft, seconds: int) -> Caching:
    marks = caching.breakpoints and [mark.items for mark in caching.breakpoints]
    if draft.marks is not None:
        marks = sorted({items for items in draft.marks if items})
    return replace(caching, breakpoints=marks and tuple(map(Breakpoint, marks)), seconds=seconds)


def _bill(
    call: StoredCall, draft: Draft, seen: CacheEvidence, rule: Cache, seconds: int, expected: int
) -> Bill:
    counts = call.counts()
    if call.accumulated:  # The provider ran a loop of its own, which no model of ours follows.
        return Bill(counts.input, call.cache_read_tokens, call.input_cost_usd)
    read = expected
    if seconds >= seen.seconds:
        read = max(read, min(seen.least, draft.unchanged))
    if seen.unread is not None:
        read = max(read, draft.tokens - seen.unread)
    read = min(read, draft.tokens if seen.most is None else seen.most)
    known = None if call.cache_read_tokens is None else read
    if (rates := call.rates) is None:
        return Bill(draft.tokens, known, None)
    written = _written(call, draft, rule, read)
    hourly = counts.written_1h / counts.written if counts.written else seconds == 3600
    if seconds != seen.seconds:
        short, long = write_rates(rates, rule.long_lifetime_seconds or 0)
        rates = rates._replace(cache_write=long if seconds > rule.lifetime_seconds else short)
        hourly = 0
    return Bill(
        tokens=draft.tokens,
        read=known,
        usd=input_cost(Counts(draft.tokens, 0, read, written, hourly * written), rates),
        read_price=(rates.cache_read if read or written else rates.input) / 1e6,
        write_price=(rates.cache_write_1h if hourly else rates.cache_write) / 1e6,
    )


def _written(call: StoredCall, draft: Draft, rule: Cache, read: int) -> int:
    if call.cache_write_tokens is None or (rule.writes == "everywhere" and not call.cache_write_tokens):
        return 0
    if draft.marks is not None and rule.writes == "breakpoints":
        cached = draft.tokens_before(max(draft.marks, default=0))
        return max(0, cached - read) if cached >= rule.min_tokens else 0
    cached = (call.cache_read_tokens or 0) + call.cache_write_tokens
    never_cached = (call.input_tokens or 0) - cached
    return max(0, draft.tokens - read - never_cached) if cached else 0

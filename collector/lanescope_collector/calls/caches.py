"""Feeds calls to the cache model: one cache for each route, and each conversation's lifetime."""

from collections.abc import Callable, Hashable
from functools import cache

from msgspec import Struct

from lanescope.models.rules import Cache, Models
from lanescope.prompts.cache import PromptCache, SentPrompt, expected_read, lifetime_of
from lanescope.prompts.items import Caching
from lanescope.prompts.tree import Node
from lanescope_collector.calls.record import StoredCall


class SizedPrompt(Struct):
    """What a call sent, or would send. Sizes are in the provider's tokens."""

    tip: Node
    tokens: int
    tokens_before: Callable[[int], int]  # Gives the size of the first N items.
    is_recorded: bool = True


def route_of(call: StoredCall) -> Hashable:
    """Calls can share a prefix only within one service and model, and only if their items were digested alike."""
    return call.service, call.provider, call.model, call.caching.key, call.prompt_node is None


class Caches:
    """Holds a model of each route's cache. Calls must be given in the order they were sent."""

    def __init__(self, models: Models) -> None:
        self._rules = cache(models.cache_of)
        self._caches: dict[Hashable, PromptCache] = {}
        self._lifetimes: dict[Hashable, int] = {}

    def rule(self, call: StoredCall) -> Cache:
        return self._rules(call.provider, call.answered)

    def recorded_lifetime(self, call: StoredCall) -> int:
        """Return the call's cache lifetime in seconds. A call that wrote nothing inherits the previous call's."""
        thread = (route_of(call), call.thread or call.key)
        written = call.cache_write_tokens or 0
        written_1h = call.cache_write_1h_tokens or 0
        seconds = lifetime_of(call.caching, written, written_1h, self.rule(call), self._lifetimes.get(thread))
        self._lifetimes[thread] = seconds
        return seconds

    def send(
        self, call: StoredCall, prompt: SizedPrompt, caching: Caching, seconds: int, grace_seconds: int = 0
    ) -> tuple[SentPrompt, int]:
        """Return the call as the cache sees it, and the tokens that the model expects it to read."""
        rule = self.rule(call)
        route = route_of(call)
        if route not in self._caches:
            self._caches[route] = PromptCache(rule)
        sent = SentPrompt(
            start_ns=call.start_ns,
            end_ns=call.start_ns + call.duration_ns,
            tip=prompt.tip,
            caching=caching,
            input_tokens=prompt.tokens,
            lifetime_seconds=seconds,
            read_tokens=call.cache_read_tokens if prompt.is_recorded else None,
            written_tokens=call.cache_write_tokens if prompt.is_recorded else None,
            grace_seconds=grace_seconds,
        )
        lookup = self._caches[route].send(sent)
        return sent, expected_read(sent, prompt.tokens_before, lookup, rule)

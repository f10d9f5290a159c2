"""An item is one block of a prompt, known by its digest. No text is kept."""

from typing import Literal, get_args

from msgspec import Struct

# Spans hold a kind's index, so the set may only grow at its end.
Kind = Literal[
    "tool_schema", "system", "user", "assistant", "thinking",
    "tool_call", "tool_result", "media", "compaction", "other",
]  # fmt: skip
KINDS: tuple[Kind, ...] = get_args(Kind)
STABLE_KINDS = frozenset({"tool_schema", "system"})
MAX_ITEMS = 50_000
MAX_NAME = 128


class Item(Struct, frozen=True, gc=False):
    """One block of a prompt, such as a text or a tool result, without its content."""

    kind: Kind
    digest: int  # 64 bits, signed. It leaves out position and cache markers.
    tokens: int  # Estimated from the content alone.
    tool: str | None = None
    tool_call_id: str | None = None
    target: int | None = None  # A digest of the file that a tool call is about, or else of its arguments.


class Breakpoint(Struct, frozen=True, array_like=True):
    """A request to cache the prompt up to some item."""

    items: int  # How many items it follows.
    seconds: int | None = None  # The lifetime asked for. None means the provider's default.


class Caching(Struct, frozen=True, omit_defaults=True):
    """What a request says, besides its items, that bears on the cache."""

    breakpoints: tuple[Breakpoint, ...] | None = None  # None if the source cannot show them.
    seconds: int | None = None  # A lifetime asked for the whole request.
    settings: int | None = None  # A digest of the settings that invalidate a cache.
    thinking_budget: int | None = None
    key: int | None = None  # Identifies the digest key. Items under different keys are never compared.
    partial: bool = False  # The source leaves out the prompt's start, as agents' logs do.

    @property
    def longest(self) -> int | None:
        """The longest lifetime that was asked for, in seconds."""
        lifetimes = [mark.seconds for mark in self.breakpoints or () if mark.seconds]
        if self.seconds:
            lifetimes.append(self.seconds)
        return max(lifetimes, default=None)


class Prompt(Struct, frozen=True):
    """All that is recorded of one request: its items, and what it asks of the cache."""

    items: list[Item]
    caching: Caching

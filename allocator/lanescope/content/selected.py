"""What passes from the application to selection, and from selection to rendering."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from lanescope.content.receipts import CountedContent
from lanescope.content.shorten import Edit

Section = Literal["tools", "system", "preamble", "demonstrations", "history", "notes", "current"]
# A message is known again by its index and its tokens. Its digest would change when a cache marker moves.
MessagePlace = tuple[int, int]
Summarise = Callable[[list[Any]], str]


class FitArguments(Struct, frozen=True, kw_only=True):
    """The content that `fit` was given."""

    messages: Sequence[Any]
    plain_input: bool = False  # `messages` was one string.
    system: Any = None
    tools: Sequence[Any] = ()
    demonstrations: Sequence[Any] = ()
    memory: Sequence[Any] = ()
    evidence: Sequence[Any] = ()
    # Evidence or memory was passed, if only an empty list, so earlier requests may have held some.
    retrieves: bool = False
    summaries: Mapping[int, str] = {}
    media_tokens: Mapping[int, int] = {}
    pin: Sequence[int | str] = ()
    optional_pin: Sequence[int | str] = ()  # A scope's pins, which need not match every request in it.
    # The questions in front of which earlier requests had this evidence and memory. Laying it out adds to the set.
    evidence_places: set[MessagePlace] | None = None
    # The request was intercepted, from a program that knows nothing of the policy. Only steps may
    # then be cut, and nothing is translated or added that the policy does not ask for.
    on_wire: bool = False


class Piece(Struct, gc=False):
    """One message, tool or chunk that is ready to be rendered."""

    body: Any  # A fresh copy.
    counted: CountedContent | None  # None if it could not be counted.
    index: int | None = None  # In the list that it was given in.
    edit: Edit | None = None


class Selected(Struct):
    """The content that a manifest chose, by section, in render order."""

    sections: dict[Section, list[Piece]]
    plain_input: bool
    as_given: bool  # Nothing was chosen: this is all that the application gave.
    edited: bool = False  # Something before the latest step may differ from what an earlier call sent.
    on_wire: bool = False  # See `FitArguments.on_wire`.
    # Where the cleared part of the history ended on the previous call, and where it ends now.
    settled: list[Piece] = []

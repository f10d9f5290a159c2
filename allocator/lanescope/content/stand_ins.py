"""What is sent in place of the steps that were cut: a marker, or the caller's summary of them."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

from msgspec import Struct

from lanescope.content.forms import history_room
from lanescope.content.receipts import CountedContent, Receipts
from lanescope.content.selected import Piece, Summarise
from lanescope.content.shorten import head_and_tail
from lanescope.content.wire import to_bytes
from lanescope.errors import InvalidInput
from lanescope.host import forks
from lanescope.selection.policy import Policy

MARKER = "[Earlier steps were removed here, to fit the context window.]"
HEADING = "[Earlier steps were removed here. In short:]\n"
MAX_SUMMARY_TOKENS = 2000
MAX_SUMMARY_SHARE = 1 / 8  # Of the room that the history has.
MAX_SUMMARIES = 1000
# A summary that is too long is cut to this share of the length that should fit, so that few tries are needed.
_SHRINK_MARGIN = 0.9
# A dropped message is identified by its index and the digest of its content.
_MessageKey = tuple[int, str]


def stand_in(receipts: Receipts, text: str = MARKER) -> Piece:
    """Return a counted user message that holds `text`."""
    body = {"role": "user", "content": text}
    return Piece(body, receipts.count("message", to_bytes(body, "the summary"), "the summary"))


def tokens_of(piece: Piece) -> int:
    assert piece.counted
    return piece.counted.receipt.tokens


def marks_cuts(policy: Policy) -> bool:
    """Return whether a marker is sent in place of the steps that are cut."""
    return bool(policy.keep_first_user or policy.clear)


def room_for_stand_in(receipts: Receipts, policy: Policy, *, summarised: bool) -> int:
    """Return the tokens to reserve for the marker or the summary."""
    if not (summarised or marks_cuts(policy)):
        return 0
    room = tokens_of(stand_in(receipts))
    if summarised:
        room += min(MAX_SUMMARY_TOKENS, int(MAX_SUMMARY_SHARE * history_room(policy)))
    return room


def summary_within(receipts: Receipts, text: str, room: int) -> Piece:
    """Return the summary `text`, shortened to fit `room` tokens, or the plain marker if none of it fits."""
    characters = len(text)
    while True:
        piece = stand_in(receipts, HEADING + head_and_tail(text, characters))
        tokens = tokens_of(piece)
        if tokens <= room:
            return piece
        if not characters:
            return stand_in(receipts)
        characters = int(_SHRINK_MARGIN * characters * room / tokens)


class _CutSummary(Struct, frozen=True):
    covers: frozenset[_MessageKey]
    text: str


class Summaries:
    """Remembers each conversation's latest summary, so that `summarise` is called once for each cut.

    A later cut is summarised from the earlier summary and the messages that were dropped since.
    """

    def __init__(self) -> None:
        self._latest: OrderedDict[Hashable, _CutSummary] = OrderedDict()
        self._lock = forks.Lock()

    def text_for(
        self,
        owner: Hashable,
        dropped: dict[int, CountedContent],
        messages: Sequence[Any],
        summarise: Summarise,
    ) -> str:
        """Return a summary of the `dropped` messages. There is at least one, and they are in order.

        They are keyed by their index in `messages`. `owner` keeps tenants and named conversations apart.
        """
        dropped_keys = [(index, counted.receipt.counted_content_sha256) for index, counted in dropped.items()]
        covers = frozenset(dropped_keys)
        # The first dropped answer stays the same as the cut grows, so it tells unnamed conversations apart.
        # The first dropped question does not: an earlier question can be kept now and dropped later.
        answer_keys = [(index, sha256) for index, sha256 in dropped_keys if dropped[index].role != "user"]
        key = (owner, answer_keys[0] if answer_keys else dropped_keys[0])
        with self._lock:
            earlier = self._latest.get(key)

        if earlier and earlier.covers == covers:
            text = earlier.text
        else:
            to_summarise: list[Any] = []
            new_keys = dropped_keys
            if earlier and earlier.covers < covers:
                to_summarise.append({"role": "user", "content": HEADING + earlier.text})
                new_keys = [message_key for message_key in dropped_keys if message_key not in earlier.covers]
            to_summarise.extend(messages[index] for index, _ in new_keys)
            text = summarise(to_summarise)
            if not isinstance(text, str):
                advice = "If it has to await something, call fit in a thread."
                raise InvalidInput(
                    "invalid_request", f"summarise must return a str, not a {type(text).__name__}. {advice}"
                )

        with self._lock:
            self._latest[key] = _CutSummary(covers, text)
            self._latest.move_to_end(key)
            if len(self._latest) > MAX_SUMMARIES:
                self._latest.popitem(last=False)
        return text

"""What is sent in place of the steps that were cut: a marker, or the caller's summary of them."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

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
SUMMARY_TOKENS = 2000
MAX_SUMMARIES = 1000


def stand_in(receipts: Receipts, text: str = MARKER) -> Piece:
    body = {"role": "user", "content": text}
    return Piece(body, receipts.count("message", to_bytes(body, "the summary"), "the summary"))


def tokens_of(piece: Piece) -> int:
    assert piece.counted
    return piece.counted.receipt.tokens


def marks_cuts(policy: Policy) -> bool:
    """Whether a marker stands in for what is cut."""
    return bool(policy.keep_first_user or policy.clear)


def room_for_stand_in(receipts: Receipts, policy: Policy, summarised: bool) -> int:
    if not (summarised or marks_cuts(policy)):
        return 0
    most = history_room(policy) // 8
    return tokens_of(stand_in(receipts)) + summarised * min(SUMMARY_TOKENS, most)


def summary_within(receipts: Receipts, text: str, room: int) -> Piece:
    characters = len(text)
    while (
        tokens := tokens_of(piece := stand_in(receipts, HEADING + head_and_tail(text, characters)))
    ) > room:
        if not characters:
            return stand_in(receipts)
        characters = int(0.9 * characters * room / tokens)
    return piece


class Summaries:
    """Asks once for each cut. A later cut is summarised from the earlier summary and the messages cut since."""

    def __init__(self) -> None:
        self._known: OrderedDict[Hashable, tuple[set[tuple[int, str]], str]] = OrderedDict()
        self._lock = forks.Lock()

    def of(
        self,
        owner: Hashable,
        dropped: dict[int, CountedContent],
        messages: Sequence[Any],
        summarise: Summarise,
    ) -> str:
        cut = [(index, each.receipt.counted_content_sha256) for index, each in dropped.items()]
        # A question can go long after its first answer, so that answer is what names a conversation's cuts.
        key = (owner, next((each for each in cut if dropped[each[0]].role != "user"), cut[0]))
        with self._lock:
            before, text = self._known.get(key, (set(), ""))
        if before != set(cut):
            before = before if before < set(cut) else set()
            earlier = [{"role": "user", "content": HEADING + text}] * bool(before)
            text = summarise(earlier + [messages[each[0]] for each in cut if each not in before])
            if not isinstance(text, str):
                advice = "For one that must await, call fit in a thread."
                raise InvalidInput(
                    "invalid_request", f"summarise must return a str, not a {type(text).__name__}. {advice}"
                )
        with self._lock:
            self._known[key] = (set(cut), text)
            self._known.move_to_end(key)
            if len(self._known) > MAX_SUMMARIES:
                self._known.popitem(last=False)
        return text

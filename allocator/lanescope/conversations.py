"""What a Budgeter remembers of each conversation's last call: its count, and where its history was cut."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence

from msgspec import Struct

from lanescope import forks
from lanescope.content.receipts import Counted
from lanescope.counters.calibration import Billed
from lanescope.selection.manifest import HistoryCut

MAX_CONVERSATIONS = 10_000


class Mark(Struct, frozen=True):
    """A history at one length. Sizes stand in for its content, since an application may move its cache markers."""

    key: Hashable
    messages: int
    sizes: int


class Last(Struct, frozen=True):
    mark: Mark
    billed: Billed | None
    history: HistoryCut | None


class Conversations:
    def __init__(self) -> None:
        self._last: OrderedDict[Hashable, Last] = OrderedDict()
        self._lock = forks.Lock()

    def find(self, name: str | None, messages: Sequence[Counted]) -> tuple[Mark, Last | None]:
        """With no name, a conversation is known by how it opens, and only while it grows."""
        sizes = tuple([each.receipt.tokens for each in messages])
        opening = next((each for each in messages if each.role != "system"), None)
        key = name or (opening and opening.receipt.counted_content_sha256,)
        last = self._last.get(key)
        if last and hash(sizes[: last.mark.messages]) != last.mark.sizes:
            last = Last(last.mark, last.billed, None) if name else None
        return Mark(key, len(sizes), hash(sizes)), last

    def keep(self, last: Last) -> None:
        with self._lock:
            self._last[last.mark.key] = last
            self._last.move_to_end(last.mark.key)
            if len(self._last) > MAX_CONVERSATIONS:
                self._last.popitem(last=False)

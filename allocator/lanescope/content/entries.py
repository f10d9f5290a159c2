"""Encodes and counts the content behind each candidate."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from lanescope.content.forms import SmallerForm
from lanescope.content.receipts import CountedContent, Kind, Receipts
from lanescope.content.rereads import Reread
from lanescope.content.selected import FitArguments, Section
from lanescope.content.shorten import Restored, result_content
from lanescope.content.wire import plain_copy, to_bytes
from lanescope.prompts.itemizer import Itemizer


class Entry(Struct, gc=False):
    """The content behind one candidate."""

    section: Section
    value: Any  # The application's own object.
    data: bytes  # Its JSON at the time when it was counted.
    plain: Any  # The same, as dicts and lists that nothing changes.
    counted: CountedContent
    index: int | None = None  # Its index in the application's list of messages or tools.
    forms: tuple[SmallerForm, ...] = ()


class EntryMaker:
    """Makes the entries of one request."""

    def __init__(self, receipts: Receipts, given: FitArguments, itemizer: Itemizer) -> None:
        self._receipts = receipts
        self._given = given
        self._itemizer = itemizer

    def make(
        self,
        section: Section,
        kind: Kind,
        value: Any,
        name: str,
        index: int | None = None,
        media_tokens: int | None = None,
    ) -> Entry:
        """Encode and count `value`. Error messages call it `name`."""
        data = to_bytes(value, name)
        counted = self._receipts.count(kind, data, name, media_tokens, self._itemizer)
        # Content from the wire was parsed for this request alone.
        plain = value if self._given.on_wire else plain_copy(value)
        return Entry(section, value, data, plain, counted, index)

    def restored(self, index: int, rereads: Sequence[Reread], section: Section = "history") -> Entry:
        """Return an entry for the message at `index`, with the earlier text of each of `rereads` added."""
        messages = self._given.messages
        contents = {
            reread.call_id: result_content(messages[reread.first_index], reread.first_call_id)
            for reread in rereads
        }
        restored_message = Restored(contents)(messages[index])
        return self.make(section, "message", restored_message, f"messages[{index}]", index)

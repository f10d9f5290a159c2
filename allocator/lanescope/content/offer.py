"""All that one request could hold, and the content that a manifest selects from it.

This code runs for every message of every request, so its loops avoid extra calls and objects.
"""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lanescope.content.entries import Entry, EntryMaker
from lanescope.content.receipts import CountedContent, Receipts
from lanescope.content.rereads import Reread
from lanescope.content.selected import FitArguments, Piece, Selected
from lanescope.content.wire import to_bytes
from lanescope.errors import LanescopeError
from lanescope.selection.candidate import Candidate
from lanescope.selection.manifest import Manifest

# The quotes or braces around an item's JSON may vanish when it is merged with its neighbours.
_JSON_DELIMITER_BYTES = 2
_decode = msgspec.json.Decoder().decode


class Offer(Struct, frozen=True, eq=False, kw_only=True):
    """Everything that one request could hold, in render order.

    `candidates[i]` is what selection sees of `entries[i]`, and a manifest's decisions are in the same order.
    """

    candidates: list[Candidate]
    entries: list[Entry]
    messages: list[CountedContent]  # The history, as it was given.
    current_turn_start: int  # An index in `messages`.
    rereads: Mapping[int, Sequence[Reread]]  # By the index of the message that says "unchanged".
    restored_tokens: int  # The tokens of the earlier text that those messages are offered with.
    schema_tokens: int
    prefix_tokens: int  # The tokens of the tools, the instructions and the demonstrations.
    may_shrink: bool  # Old steps may be cleared or summarised.
    given: FitArguments
    receipts: Receipts
    maker: EntryMaker

    @property
    def unmeasured(self) -> int:
        """The number of entries whose size only the provider knows."""
        return sum([not entry.counted.measured for entry in self.entries])

    @property
    def old_thinking_tokens(self) -> int:
        """The tokens of signed thinking in earlier turns, which some models leave out of the prompt."""
        return sum([message.signed_tokens for message in self.messages[: self.current_turn_start]])

    def resolve(
        self, manifest: Manifest | None, stand_in: Piece | None = None, *, read_only: bool = False
    ) -> Selected:
        """Return the content that `manifest` selected, or all that was offered if it is None.

        `stand_in` is inserted where the last dropped step was. Each piece is a copy, which rendering is free to change,
        unless the caller promises that it is `read_only`.
        """
        selected = Selected(
            sections={},
            plain_input=self.given.plain_input,
            as_given=manifest is None,
            edited=self.given.retrieves,
            on_wire=self.given.on_wire,
        )
        history_cut = manifest.history if manifest else None
        # The last piece of the cleared part of the history, as of the previous call and as of this one.
        previous_cleared_end: Piece | None = None
        cleared_end: Piece | None = None
        gap_section: list[Piece] | None = None
        gap_position = 0
        # The ids of the calls whose results have so far been dropped or shortened.
        missing_results: set[str] = set()

        for position, (entry, candidate) in enumerate(zip(self.entries, self.candidates, strict=True)):
            drop_reason = None
            form = 0  # 0 is the whole content, and 1 is its first smaller form.
            if manifest:
                drop_reason = manifest.decisions[position].reason
                form = manifest.decisions[position].form
            if self.rereads and (drop_reason or form):
                missing_results.update(entry.counted.results)
            if drop_reason or candidate.rejected:
                selected.edited = True
                if candidate.step:
                    gap_section = selected.sections.setdefault(entry.section, [])
                    gap_position = len(gap_section)
                continue

            if entry.index in self.rereads and candidate.step and not form:
                entry = self._restore_missing(entry, missing_results)
            body = entry.plain if read_only else msgspec.to_builtins(entry.plain, str_keys=True)
            piece = Piece(body, entry.counted, entry.index)
            if form:
                smaller = entry.forms[form - 1]
                selected.edited = True
                piece = Piece(smaller.edit(piece.body), smaller.counted, entry.index, smaller.edit)
            selected.sections.setdefault(entry.section, []).append(piece)

            if history_cut and candidate.step and candidate.step.number < history_cut.shrunk:
                cleared_end = piece
                if candidate.step.number < history_cut.shrunk_before:
                    previous_cleared_end = piece

        if gap_section is not None and stand_in:
            gap_section.insert(gap_position, replace(stand_in, body=dict(stand_in.body)))
        if self.may_shrink:
            selected.settled = [piece for piece in (previous_cleared_end, cleared_end) if piece]
        return selected

    def dropped(self, manifest: Manifest) -> dict[int, CountedContent]:
        """Return the messages of the history that were cut, by index."""
        return {
            entry.index: entry.counted
            for entry, decision in zip(self.entries, manifest.decisions, strict=True)
            if decision.reason and decision.lane == "conversation" and entry.index is not None
        }

    def selected_bytes(self, manifest: Manifest) -> dict[str, int]:
        """Return the least number of bytes that each selected candidate adds to a request, by id."""
        sizes = {}
        for entry, decision in zip(self.entries, manifest.decisions, strict=True):
            if decision.reason is not None:
                continue
            data = entry.data
            if decision.form:
                smaller = entry.forms[decision.form - 1]
                data = to_bytes(smaller.edit(_decode(data)), decision.id)
            sizes[decision.id] = len(data) - _JSON_DELIMITER_BYTES
        return sizes

    def check_unchanged(self, manifest: Manifest | None) -> None:
        """Raise if the application has changed any selected content since it was counted."""
        if self.given.on_wire:
            return  # It was parsed for this request alone.
        for position, entry in enumerate(self.entries):
            if manifest and manifest.decisions[position].reason:
                continue
            name = self.candidates[position].id
            if to_bytes(entry.value, name) != entry.data:
                message = f"{name!r} was changed after it was counted. Call fit again."
                raise LanescopeError("count_content_mismatch", message)

    def _restore_missing(self, entry: Entry, missing_results: set[str]) -> Entry:
        """Return `entry` with only the earlier text that the prompt lacks, and take that off `missing_results`."""
        assert entry.index is not None
        needed = [reread for reread in self.rereads[entry.index] if reread.first_call_id in missing_results]
        missing_results.difference_update(reread.first_call_id for reread in needed)
        return self.maker.restored(entry.index, needed, entry.section)

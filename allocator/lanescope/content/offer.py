"""Turns an application's content into candidates, and turns a manifest back into content.

This code runs for every message of every request, so its loops avoid extra calls and objects.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lanescope.content.candidates import PRIORITY, instruction_candidate, message_candidate
from lanescope.content.chunks import quoted, read_chunks
from lanescope.content.forms import FormMaker, SmallerForm
from lanescope.content.receipts import CountedContent, Kind, Receipts
from lanescope.content.rereads import Reread, find_rereads
from lanescope.content.selected import FitArguments, Piece, Section, Selected
from lanescope.content.shorten import Restored, result_content
from lanescope.content.steps import Structure, find_structure
from lanescope.content.unchanged import example_messages
from lanescope.content.wire import plain_copy, to_bytes
from lanescope.errors import LanescopeError
from lanescope.prompts.itemizer import Itemizer
from lanescope.selection.candidate import Candidate, check_count
from lanescope.selection.digests import digest
from lanescope.selection.manifest import Manifest
from lanescope.selection.policy import Policy
from lanescope.vocabulary import Lane

# A last step that takes more than this share of its room is also offered as excerpts. The wide margin is for
# retrieved text, and for the provider counting more than we do.
_SAFE_SHARE_OF_ROOM = 0.25
# The quotes or braces around an item's JSON may vanish when it is merged with its neighbours.
_JSON_DELIMITER_BYTES = 2
_STABLE_SECTIONS = ("tools", "system", "preamble", "demonstrations")
_decode = msgspec.json.Decoder().decode


class _Entry(Struct, gc=False):
    """The content behind one candidate."""

    section: Section
    value: Any  # The application's own object.
    data: bytes  # Its JSON at the time when it was counted.
    plain: Any  # The same, as dicts and lists that nothing changes.
    counted: CountedContent
    index: int | None = None  # Its index in the application's list of messages or tools.
    forms: tuple[SmallerForm, ...] = ()


class Offer:
    """Everything that one request could hold, in render order.

    `candidates[i]` is what selection sees of `_entries[i]`, and a manifest's decisions are in the same order.
    Nothing changes after construction.
    """

    def __init__(self, receipts: Receipts, policy: Policy, given: FitArguments, itemizer: Itemizer) -> None:
        self.receipts = receipts
        self.on_wire = given.on_wire
        self._policy = policy
        self._given = given
        self._itemizer = itemizer
        self.candidates: list[Candidate] = []
        self._entries: list[_Entry] = []
        lists = (given.messages, given.tools, given.evidence, given.memory, given.demonstrations)
        check_count(sum(map(len, lists)))

        history = []
        for index, message in enumerate(given.messages):
            media_tokens = given.media_tokens.get(index)
            history.append(
                self._entry("history", "message", message, f"messages[{index}]", index, media_tokens)
            )
        self.messages = [entry.counted for entry in history]
        structure = find_structure(self.messages, given, keep_first_user=bool(policy.keep_first_user))
        self._current_turn_start = structure.current_turn_start

        # A result that only says "unchanged" is offered with the earlier text that it refers to. That reserves
        # room for the text, in case the earlier result is cleared or cut.
        self._rereads = find_rereads(self.messages) if given.on_wire else {}
        self.restored_tokens = 0
        for index, rereads in self._rereads.items():
            history[index] = self._restored(index, rereads)
            self.restored_tokens += (
                history[index].counted.receipt.tokens - self.messages[index].receipt.tokens
            )

        self._add_tools(structure)
        self.schema_tokens = self._tokens_so_far()
        first_step_start = structure.steps[0][0] if structure.steps else len(history)
        self._add_instructions(history[:first_step_start])
        self._add_demonstrations()
        self.prefix_tokens = self._tokens_so_far()
        self._add_conversation(history, structure, first_step_start)

    @property
    def unmeasured(self) -> int:
        """The number of entries whose size only the provider knows."""
        return sum([not entry.counted.measured for entry in self._entries])

    @property
    def old_thinking_tokens(self) -> int:
        """The tokens of signed thinking in earlier turns, which some models leave out of the prompt."""
        return sum([message.signed_tokens for message in self.messages[: self._current_turn_start]])

    def resolve(
        self, manifest: Manifest | None, stand_in: Piece | None = None, *, read_only: bool = False
    ) -> Selected:
        """Return the content that `manifest` selected, or all that was offered if it is None.

        `stand_in` is inserted where the last dropped step was. Each piece is a copy, which rendering is free to change,
        unless the caller promises that it is `read_only`.
        """
        selected = Selected(
            sections={},
            plain_input=self._given.plain_input,
            as_given=manifest is None,
            edited=self._given.retrieves,
            on_wire=self.on_wire,
        )
        history_cut = manifest.history if manifest else None
        # The last piece of the cleared part of the history, as of the previous call and as of this one.
        previous_cleared_end: Piece | None = None
        cleared_end: Piece | None = None
        gap_section: list[Piece] | None = None
        gap_position = 0
        # The ids of the calls whose results have so far been dropped or shortened.
        missing_results: set[str] = set()

        for position, (entry, candidate) in enumerate(zip(self._entries, self.candidates, strict=True)):
            drop_reason = None
            form = 0  # 0 is the whole content, and 1 is its first smaller form.
            if manifest:
                drop_reason = manifest.decisions[position].reason
                form = manifest.decisions[position].form
            if self._rereads and (drop_reason or form):
                missing_results.update(entry.counted.results)
            if drop_reason or candidate.rejected:
                selected.edited = True
                if candidate.step:
                    gap_section = selected.sections.setdefault(entry.section, [])
                    gap_position = len(gap_section)
                continue

            if entry.index in self._rereads and candidate.step and not form:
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
        if self._policy.clear or self._given.summaries:
            selected.settled = [piece for piece in (previous_cleared_end, cleared_end) if piece]
        return selected

    def dropped(self, manifest: Manifest) -> dict[int, CountedContent]:
        """Return the messages of the history that were cut, by index."""
        return {
            entry.index: entry.counted
            for entry, decision in zip(self._entries, manifest.decisions, strict=True)
            if decision.reason and decision.lane == "conversation" and entry.index is not None
        }

    def selected_bytes(self, manifest: Manifest) -> dict[str, int]:
        """Return the least number of bytes that each selected candidate adds to a request, by id."""
        sizes = {}
        for entry, decision in zip(self._entries, manifest.decisions, strict=True):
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
        if self.on_wire:
            return  # It was parsed for this request alone.
        for position, entry in enumerate(self._entries):
            if manifest and manifest.decisions[position].reason:
                continue
            name = self.candidates[position].id
            if to_bytes(entry.value, name) != entry.data:
                message = f"{name!r} was changed after it was counted. Call fit again."
                raise LanescopeError("count_content_mismatch", message)

    def _tokens_so_far(self) -> int:
        return sum([candidate.token_count.tokens for candidate in self.candidates])

    def _entry(
        self,
        section: Section,
        kind: Kind,
        value: Any,
        name: str,
        index: int | None = None,
        media_tokens: int | None = None,
    ) -> _Entry:
        """Encode and count `value`. Error messages call it `name`."""
        data = to_bytes(value, name)
        counted = self.receipts.count(kind, data, name, media_tokens, self._itemizer)
        # Content from the wire was parsed for this request alone.
        plain = value if self.on_wire else plain_copy(value)
        return _Entry(section, value, data, plain, counted, index)

    def _restored(self, index: int, rereads: Sequence[Reread], section: Section = "history") -> _Entry:
        """Return an entry for the message at `index`, with the earlier text of each of `rereads` added."""
        messages = self._given.messages
        contents = {
            reread.call_id: result_content(messages[reread.first_index], reread.first_call_id)
            for reread in rereads
        }
        restored_message = Restored(contents)(messages[index])
        return self._entry(section, "message", restored_message, f"messages[{index}]", index)

    def _restore_missing(self, entry: _Entry, missing_results: set[str]) -> _Entry:
        """Return `entry` with only the earlier text that the prompt lacks, and take that off `missing_results`."""
        assert entry.index is not None
        needed = [reread for reread in self._rereads[entry.index] if reread.first_call_id in missing_results]
        missing_results.difference_update(reread.first_call_id for reread in needed)
        return self._restored(entry.index, needed, entry.section)

    def _add_instructions(self, preamble: list[_Entry]) -> None:
        """Add the `system` argument, and the `preamble`: the system messages before the first step."""
        system = self._given.system
        if system is not None:
            entry = self._entry("system", "message", {"role": "system", "content": system}, "system")
            self._add(entry, "system", lane="instructions", required=True)
        for entry in preamble:
            entry.section = "preamble"
            is_first_instruction = entry.index == 0 and system is None
            name = "system" if is_first_instruction else f"system:{entry.index}"
            self._add_instruction(entry, name)

    def _add_instruction(self, entry: _Entry, name: str) -> None:
        lane: Lane = "tools" if entry.counted.declares_tools else "instructions"
        self._add(entry, name, lane=lane, required=True)

    def _add(self, entry: _Entry, name: str, *, lane: Lane, required: bool, group: str | None = None) -> None:
        """Add a tool, an instruction or a demonstration."""
        stable = entry.section in _STABLE_SECTIONS
        position = len(self._entries)
        self.candidates.append(
            instruction_candidate(entry.counted, name, lane, stable, required, position, group)
        )
        self._entries.append(entry)

    def _add_tools(self, structure: Structure) -> None:
        last_step = structure.steps[-1] if structure.steps else []
        tools_in_use = {tool for index in last_step for _, tool in self.messages[index].calls}
        entries = [
            self._entry("tools", "tool", tool, f"tools[{index}]", index)
            for index, tool in enumerate(self._given.tools)
        ]
        has_deferred_tools = any(entry.counted.deferred for entry in entries)
        names = set()
        for entry in entries:
            name = entry.counted.name
            # A provider's built-in tools are named by their type, which two of them can share.
            if self.on_wire and name in names:
                name = f"{name}#{entry.index}"
            names.add(name)
            # The model can reach deferred tools only through the tool that searches for them.
            is_tool_search = has_deferred_tools and "search" in name and not entry.counted.deferred
            required = self.on_wire or name in tools_in_use or is_tool_search
            self._add(entry, f"tool:{name}", lane="tools", required=required)

    def _add_demonstrations(self) -> None:
        """Add the demonstrations. Each question is grouped with its answers, so that they stay or go together."""
        examples = 0
        for index, demonstration in enumerate(self._given.demonstrations):
            for offset, message in enumerate(example_messages(demonstration)):
                entry = self._entry("demonstrations", "message", message, f"demonstrations[{index}]")
                is_question = entry.counted.role == "user" and not entry.counted.results
                if is_question or examples == 0:
                    examples += 1
                group = f"demo:{examples - 1}"
                self._add(entry, f"demo:{index}:{offset}", lane="demonstrations", required=False, group=group)

    def _add_conversation(self, history: list[_Entry], structure: Structure, first_step_start: int) -> None:
        """Add the messages from the first step on, with the retrieved text before the current turn."""
        # The provider ignores everything before the last message that restarts the history.
        restart = max((index for index, message in enumerate(self.messages) if message.restarts), default=0)
        tool_by_call_id = {call_id: tool for message in self.messages for call_id, tool in message.calls}
        self._add_forms(history, structure, restart, FormMaker(self.receipts, self._policy, tool_by_call_id))
        step_by_index = {index: number for number, step in enumerate(structure.steps) for index in step}
        retrieved_place = self._place_for_retrieved(structure)
        for index, entry in enumerate(history[first_step_start:], first_step_start):
            if index == retrieved_place:
                self._add_retrieved()
            entry.section = "history" if index < retrieved_place else "current"
            step_number = step_by_index.get(index)
            if step_number is None:
                self._add_instruction(entry, f"turn:{index}")
                continue
            step = structure.steps[step_number]
            position = len(self._entries)
            group_start = step[0] if len(step) > 1 else None
            priority = PRIORITY["history" if index < structure.current_turn_start else "current"]
            required = step_number in structure.required
            pinned = step_number in structure.pinned
            ignored = index < restart
            answered_tools = tuple([tool_by_call_id[call_id] for call_id in entry.counted.results])
            forms = tuple([(form.counted, form.kind) for form in entry.forms])
            # The arguments are positional because keywords would make the cache's key slower to build.
            candidate = message_candidate(
                entry.counted,
                index,
                position,
                step_number,
                group_start,
                priority,
                required,
                pinned,
                ignored,
                answered_tools,
                forms,
            )
            self.candidates.append(candidate)
            self._entries.append(entry)
        if not structure.steps:
            self._add_retrieved()

    def _add_forms(self, history: list[_Entry], structure: Structure, restart: int, maker: FormMaker) -> None:
        """Give each message its smaller forms: the one for when it is old, and excerpts if its step is too large."""
        max_item_tokens = self._policy.lanes["conversation"].max_item_tokens
        summaries = self._given.summaries
        for number, step in enumerate(structure.steps):
            if number in structure.pinned or step[-1] < restart:
                continue
            excerpt_room = max_item_tokens
            if max_item_tokens:
                step_tokens = sum([history[index].counted.receipt.tokens for index in step])
                if step_tokens <= max_item_tokens:
                    excerpt_room = None
            if excerpt_room is None and number == len(structure.steps) - 1:
                excerpt_room = self._room_for_last_step(history, structure)
            for index in step:
                entry = history[index]
                entry.forms = maker.when_old(entry.data, entry.counted, summaries.get(index), index)
                if excerpt_room is not None and entry.counted.results:
                    entry.forms = maker.excerpts(entry.data, entry.counted, excerpt_room) + entry.forms

    def _room_for_last_step(self, history: list[_Entry], structure: Structure) -> int | None:
        """Return the tokens that other required content leaves for the last step, or None if it surely fits."""
        required_tokens = {}
        for number in structure.required:
            step = structure.steps[number]
            required_tokens[number] = sum([history[index].counted.receipt.tokens for index in step])
        last_step_tokens = required_tokens.pop(len(structure.steps) - 1)
        lane_max = self._policy.lanes["conversation"].max_tokens
        room = min(lane_max, self._policy.input_capacity - self.prefix_tokens)
        room -= sum(required_tokens.values())
        return room if last_step_tokens > _SAFE_SHARE_OF_ROOM * room else None

    def _place_for_retrieved(self, structure: Structure) -> int:
        """Return the index of the message that memory and evidence go in front of.

        A framework can add a user's message in the middle of a tool loop. The cache holds only if they stay where
        the scope's first call had them.
        """
        places = self._given.evidence_places
        if places is None or not structure.steps:
            return structure.current_turn_start
        for step in structure.steps:
            message = self.messages[step[0]]
            if message.role == "user" and (step[0], message.receipt.tokens) in places:
                return step[0]
        index = structure.current_turn_start
        places.add((index, self.messages[index].receipt.tokens))
        return index

    def _add_retrieved(self) -> None:
        """Add memory and evidence. They change with each question, so they follow the history, which is cached."""
        self._add_chunks(self._given.memory, "memory")
        self._add_chunks(self._given.evidence, "evidence")

    def _add_chunks(self, given: Sequence[Any], lane: Lane) -> None:
        id_counts: Counter[str] = Counter()
        if given:
            id_counts.update(candidate.id for candidate in self.candidates)
        for chunk, utility in read_chunks(given, lane):
            # Two retrievers can return one id, and so can two chunks of one document.
            id_counts[chunk.id] += 1
            occurrence = id_counts[chunk.id]
            entry = self._entry("notes", "text", quoted(chunk, lane), chunk.id)
            # The digest is of the text alone, so that one passage under two ids is seen as a duplicate.
            content = digest(chunk.text)
            candidate = Candidate(
                id=chunk.id if occurrence == 1 else f"{chunk.id}#{lane}{occurrence}",
                lane=lane,
                trust="untrusted",
                placement="variable_body",
                required=chunk.required,
                priority=PRIORITY[lane] if chunk.priority is None else chunk.priority,
                utility_microunits=utility,
                original_position=len(self._entries),
                content_sha256=content,
                provenance_sha256=digest([lane, chunk.id]),
                token_count=replace(entry.counted.receipt, counted_content_sha256=content),
                source_range=chunk.source_range,
                rejected=chunk.rejected,
            )
            self._entries.append(entry)
            self.candidates.append(candidate)

"""Lays out an application's content as candidates, in the order that it would be rendered.

This code runs for every message of every request, so its loops avoid extra calls and objects.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from lanescope.content.candidates import PRIORITY, instruction_candidate, message_candidate
from lanescope.content.chunks import quoted, read_chunks
from lanescope.content.entries import Entry, EntryMaker
from lanescope.content.forms import FormMaker
from lanescope.content.offer import Offer
from lanescope.content.receipts import CountedContent, Receipts
from lanescope.content.rereads import find_rereads
from lanescope.content.selected import FitArguments
from lanescope.content.steps import Structure, find_structure
from lanescope.content.unchanged import example_messages
from lanescope.prompts.itemizer import Itemizer
from lanescope.selection.candidate import Candidate, check_count
from lanescope.selection.digests import digest
from lanescope.selection.policy import Policy
from lanescope.vocabulary import Lane

# A last step that takes more than this share of its room is also offered as excerpts. The wide margin is for
# retrieved text, and for the provider counting more than we do.
_SAFE_SHARE_OF_ROOM = 0.25
_STABLE_SECTIONS = ("tools", "system", "preamble", "demonstrations")


def lay_out(receipts: Receipts, policy: Policy, given: FitArguments, itemizer: Itemizer) -> Offer:
    """Count all that `fit` was given, and offer it for selection."""
    lists = (given.messages, given.tools, given.evidence, given.memory, given.demonstrations)
    check_count(sum(map(len, lists)))
    return _Layout(receipts, policy, given, itemizer).build()


class _Layout:
    """An offer while it is being put together. `_candidates[i]` is what selection sees of `_entries[i]`."""

    def __init__(self, receipts: Receipts, policy: Policy, given: FitArguments, itemizer: Itemizer) -> None:
        self._receipts = receipts
        self._policy = policy
        self._given = given
        self._maker = EntryMaker(receipts, given, itemizer)
        self._messages: list[CountedContent] = []
        self._candidates: list[Candidate] = []
        self._entries: list[Entry] = []
        self._prefix_tokens = 0

    def build(self) -> Offer:
        given = self._given
        history = []
        for index, message in enumerate(given.messages):
            media_tokens = given.media_tokens.get(index)
            history.append(
                self._maker.make("history", "message", message, f"messages[{index}]", index, media_tokens)
            )
        self._messages = [entry.counted for entry in history]
        structure = find_structure(self._messages, given, keep_first_user=bool(self._policy.keep_first_user))

        # A result that only says "unchanged" is offered with the earlier text that it refers to. That reserves
        # room for the text, in case the earlier result is cleared or cut.
        rereads = find_rereads(self._messages) if given.on_wire else {}
        restored_tokens = 0
        for index, rereads_of_message in rereads.items():
            history[index] = self._maker.restored(index, rereads_of_message)
            restored_tokens += history[index].counted.receipt.tokens - self._messages[index].receipt.tokens

        self._add_tools(structure)
        schema_tokens = self._tokens_so_far()
        first_step_start = structure.steps[0][0] if structure.steps else len(history)
        self._add_instructions(history[:first_step_start])
        self._add_demonstrations()
        self._prefix_tokens = self._tokens_so_far()
        self._add_conversation(history, structure, first_step_start)
        return Offer(
            candidates=self._candidates,
            entries=self._entries,
            messages=self._messages,
            current_turn_start=structure.current_turn_start,
            rereads=rereads,
            restored_tokens=restored_tokens,
            schema_tokens=schema_tokens,
            prefix_tokens=self._prefix_tokens,
            may_shrink=bool(self._policy.clear or given.summaries),
            given=given,
            receipts=self._receipts,
            maker=self._maker,
        )

    def _tokens_so_far(self) -> int:
        return sum([candidate.token_count.tokens for candidate in self._candidates])

    def _add_instructions(self, preamble: list[Entry]) -> None:
        """Add the `system` argument, and the `preamble`: the system messages before the first step."""
        system = self._given.system
        if system is not None:
            entry = self._maker.make("system", "message", {"role": "system", "content": system}, "system")
            self._add(entry, "system", lane="instructions", required=True)
        for entry in preamble:
            entry.section = "preamble"
            is_first_instruction = entry.index == 0 and system is None
            name = "system" if is_first_instruction else f"system:{entry.index}"
            self._add_instruction(entry, name)

    def _add_instruction(self, entry: Entry, name: str) -> None:
        lane: Lane = "tools" if entry.counted.declares_tools else "instructions"
        self._add(entry, name, lane=lane, required=True)

    def _add(self, entry: Entry, name: str, *, lane: Lane, required: bool, group: str | None = None) -> None:
        """Add a tool, an instruction or a demonstration."""
        stable = entry.section in _STABLE_SECTIONS
        position = len(self._entries)
        self._candidates.append(
            instruction_candidate(entry.counted, name, lane, stable, required, position, group)
        )
        self._entries.append(entry)

    def _add_tools(self, structure: Structure) -> None:
        last_step = structure.steps[-1] if structure.steps else []
        tools_in_use = {tool for index in last_step for _, tool in self._messages[index].calls}
        entries = [
            self._maker.make("tools", "tool", tool, f"tools[{index}]", index)
            for index, tool in enumerate(self._given.tools)
        ]
        has_deferred_tools = any(entry.counted.deferred for entry in entries)
        names = set()
        for entry in entries:
            name = entry.counted.name
            # A provider's built-in tools are named by their type, which two of them can share.
            if self._given.on_wire and name in names:
                name = f"{name}#{entry.index}"
            names.add(name)
            # The model can reach deferred tools only through the tool that searches for them.
            is_tool_search = has_deferred_tools and "search" in name and not entry.counted.deferred
            required = self._given.on_wire or name in tools_in_use or is_tool_search
            self._add(entry, f"tool:{name}", lane="tools", required=required)

    def _add_demonstrations(self) -> None:
        """Add the demonstrations. Each question is grouped with its answers, so that they stay or go together."""
        examples = 0
        for index, demonstration in enumerate(self._given.demonstrations):
            for offset, message in enumerate(example_messages(demonstration)):
                entry = self._maker.make("demonstrations", "message", message, f"demonstrations[{index}]")
                is_question = entry.counted.role == "user" and not entry.counted.results
                if is_question or examples == 0:
                    examples += 1
                group = f"demo:{examples - 1}"
                self._add(entry, f"demo:{index}:{offset}", lane="demonstrations", required=False, group=group)

    def _add_conversation(self, history: list[Entry], structure: Structure, first_step_start: int) -> None:
        """Add the messages from the first step on, with the retrieved text before the current turn."""
        # The provider ignores everything before the last message that restarts the history.
        restart = max((index for index, message in enumerate(self._messages) if message.restarts), default=0)
        tool_by_call_id = {call_id: tool for message in self._messages for call_id, tool in message.calls}
        self._add_forms(history, structure, restart, FormMaker(self._receipts, self._policy, tool_by_call_id))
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
            self._candidates.append(candidate)
            self._entries.append(entry)
        if not structure.steps:
            self._add_retrieved()

    def _add_forms(self, history: list[Entry], structure: Structure, restart: int, maker: FormMaker) -> None:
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

    def _room_for_last_step(self, history: list[Entry], structure: Structure) -> int | None:
        """Return the tokens that other required content leaves for the last step, or None if it surely fits."""
        required_tokens = {}
        for number in structure.required:
            step = structure.steps[number]
            required_tokens[number] = sum([history[index].counted.receipt.tokens for index in step])
        last_step_tokens = required_tokens.pop(len(structure.steps) - 1)
        lane_max = self._policy.lanes["conversation"].max_tokens
        room = min(lane_max, self._policy.input_capacity - self._prefix_tokens)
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
            message = self._messages[step[0]]
            if message.role == "user" and (step[0], message.receipt.tokens) in places:
                return step[0]
        index = structure.current_turn_start
        places.add((index, self._messages[index].receipt.tokens))
        return index

    def _add_retrieved(self) -> None:
        """Add memory and evidence. They change with each question, so they follow the history, which is cached."""
        self._add_chunks(self._given.memory, "memory")
        self._add_chunks(self._given.evidence, "evidence")

    def _add_chunks(self, given: Sequence[Any], lane: Lane) -> None:
        id_counts: Counter[str] = Counter()
        if given:
            id_counts.update(candidate.id for candidate in self._candidates)
        for chunk, utility in read_chunks(given, lane):
            # Two retrievers can return one id, and so can two chunks of one document.
            id_counts[chunk.id] += 1
            occurrence = id_counts[chunk.id]
            entry = self._maker.make("notes", "text", quoted(chunk, lane), chunk.id)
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
            self._candidates.append(candidate)

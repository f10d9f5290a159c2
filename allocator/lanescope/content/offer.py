"""Lays an application's content out as candidates, and finds the selected content again."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lanescope.content.chunks import quoted, read_chunks
from lanescope.content.forms import FormMaker, SmallerForm
from lanescope.content.receipts import CountedContent, Kind, Receipts
from lanescope.content.rereads import Reread, find_rereads
from lanescope.content.selected import FitArguments, Piece, Section, Selected
from lanescope.content.shorten import Restored, result_content
from lanescope.content.steps import Structure, structure
from lanescope.content.unchanged import example_messages
from lanescope.content.wire import to_bytes
from lanescope.errors import LanescopeError
from lanescope.prompts.itemizer import Itemizer, safe_name
from lanescope.selection.candidate import Candidate, Form, FormKind, Step, StepKind, check_count
from lanescope.selection.digests import digest
from lanescope.selection.manifest import Manifest
from lanescope.selection.policy import Policy
from lanescope.vocabulary import Lane

# The stable prefix ranks first, so that a large retrieval cannot cost the cache.
PRIORITY = {"instructions": 1000, "tools": 900, "demonstrations": 800, "current": 700}
PRIORITY |= {"evidence": 600, "history": 500, "memory": 400}
UTILITY = 500_000  # For content that has no score.
_STABLE = ("tools", "system", "preamble", "demonstrations")
_decode = msgspec.json.Decoder().decode


class _Entry(Struct, gc=False):
    section: Section
    value: Any
    data: bytes
    counted: CountedContent
    index: int | None = None
    forms: tuple[SmallerForm, ...] = ()


class Offer:
    """Everything that one request could hold, in render order."""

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
        turns = [
            self._entry(
                "history", "message", each, f"messages[{index}]", index, given.media_tokens.get(index)
            )
            for index, each in enumerate(given.messages)
        ]
        self.messages = [entry.counted for entry in turns]
        shape = structure(self.messages, given.pin, bool(policy.keep_first_user), given.on_wire)
        self._current = shape.current
        self._rereads = find_rereads(self.messages) if given.on_wire else {}
        # A note is offered with the text that it may need, so that there is room for it whatever is cleared.
        self.restored_tokens = 0
        for index, rereads in self._rereads.items():
            turns[index] = self._restored(index, rereads)
            self.restored_tokens += turns[index].counted.receipt.tokens - self.messages[index].receipt.tokens
        last = shape.steps[-1] if shape.steps else ()
        self._add_tools({name for index in last for _, name in self.messages[index].calls})
        self.schema_tokens = sum([each.token_count.tokens for each in self.candidates])
        if given.system is not None:
            message = {"role": "system", "content": given.system}
            self._add(self._entry("system", "message", message, "system"), "system", "instructions", True)
        first = shape.steps[0][0] if shape.steps else len(turns)
        for entry in turns[:first]:
            entry.section = "preamble"
            name = "system" if entry.index == 0 and given.system is None else f"system:{entry.index}"
            self._add_instruction(entry, name)
        self._add_demonstrations()
        self.prefix_tokens = sum([each.token_count.tokens for each in self.candidates])
        self._add_conversation(turns, shape, first)

    @property
    def unmeasured(self) -> int:
        return sum([not entry.counted.measured for entry in self._entries])

    @property
    def old_thinking_tokens(self) -> int:
        return sum([message.signed_tokens for message in self.messages[: self._current]])

    def resolve(self, manifest: Manifest | None, stand_in: Piece | None = None) -> Selected:
        """With no manifest, all that was offered. `stand_in` goes where the last step was dropped."""
        selected = Selected(
            sections={},
            plain_input=self._given.plain_input,
            as_given=manifest is None,
            edited=self._given.retrieves,
            on_wire=self.on_wire,
        )
        sections = selected.sections
        history = manifest and manifest.history
        marks = (history.shrunk_before, history.shrunk) if history else (0, 0)
        settled: list[Piece | None] = [None, None]
        gap = None
        lost: set[str] = set()  # The calls whose results the prompt does not hold whole so far.
        for place, (entry, candidate) in enumerate(zip(self._entries, self.candidates, strict=True)):
            reason, form = (
                (None, 0)
                if not manifest
                else (manifest.decisions[place].reason, manifest.decisions[place].form)
            )
            rereads = self._rereads.get(entry.index or 0, ()) if candidate.step else ()
            if self._rereads and (reason or form):
                lost.update(entry.counted.results)
            if reason or candidate.rejected:
                selected.edited = True
                if candidate.step:
                    gap = (pieces := sections.setdefault(entry.section, []), len(pieces))
                continue
            if rereads and not form:
                needed = [reread for reread in rereads if reread.first_call_id in lost]
                lost.difference_update(reread.first_call_id for reread in needed)
                entry = self._restored(entry.index or 0, needed, entry.section)
            if to_bytes(entry.value, candidate.id) != entry.data:
                message = f"{candidate.id!r} was changed after it was counted. Call fit again."
                raise LanescopeError("count_content_mismatch", message)
            piece = Piece(_decode(entry.data), entry.counted, entry.index)
            if form:
                smaller = entry.forms[form - 1]
                selected.edited = True
                piece = Piece(smaller.edit(piece.body), smaller.counted, entry.index, smaller.edit)
            sections.setdefault(entry.section, []).append(piece)
            if candidate.step and candidate.step.number < marks[1]:
                settled = [piece if candidate.step.number < marks[0] else settled[0], piece]
        if gap and stand_in:
            gap[0].insert(gap[1], replace(stand_in, body=dict(stand_in.body)))
        if self._policy.clear or self._given.summaries:
            selected.settled = [piece for piece in settled if piece]
        return selected

    def dropped(self, manifest: Manifest) -> dict[int, CountedContent]:
        """The messages of the history that were cut, by index."""
        return {
            entry.index: entry.counted
            for entry, decision in zip(self._entries, manifest.decisions, strict=True)
            if decision.reason and decision.lane == "conversation" and entry.index is not None
        }

    def sizes(self, manifest: Manifest) -> dict[str, int]:
        """The bytes that each selected item adds to a request, at least."""
        return {
            each.id: len(
                to_bytes(entry.forms[each.form - 1].edit(_decode(entry.data)), each.id)
                if each.form
                else entry.data
            )
            - 2
            for entry, each in zip(self._entries, manifest.decisions, strict=True)
            if each.reason is None
        }

    def _entry(
        self,
        section: Section,
        kind: Kind,
        value: Any,
        name: str,
        index: int | None = None,
        media: int | None = None,
    ) -> _Entry:
        data = to_bytes(value, name)
        return _Entry(
            section, value, data, self.receipts.count(kind, data, name, media, self._itemizer), index
        )

    def _restored(self, index: int, rereads: Sequence[Reread], section: Section = "history") -> _Entry:
        """The message at `index`, with the text that those of its notes point to."""
        messages = self._given.messages
        contents = {
            reread.call_id: result_content(messages[reread.first_index], reread.first_call_id)
            for reread in rereads
        }
        return self._entry(
            section, "message", Restored(contents)(messages[index]), f"messages[{index}]", index
        )

    def _add_instruction(self, entry: _Entry, name: str) -> None:
        self._add(entry, name, "tools" if entry.counted.declares_tools else "instructions", True)

    def _add(self, entry: _Entry, name: str, lane: Lane, required: bool, group: str | None = None) -> None:
        self.candidates.append(
            _fixed(entry.counted, name, lane, entry.section in _STABLE, required, len(self._entries), group)
        )
        self._entries.append(entry)

    def _add_tools(self, in_use: set[str]) -> None:
        tools = [
            self._entry("tools", "tool", tool, f"tools[{i}]", i) for i, tool in enumerate(self._given.tools)
        ]
        defers = any(entry.counted.deferred for entry in tools)
        names = set()
        for entry in tools:
            name = entry.counted.name
            if self.on_wire and name in names:  # Two of a provider's own tools can be of one type.
                name = f"{name}#{entry.index}"
            names.add(name)
            finds = defers and "search" in name and not entry.counted.deferred
            self._add(entry, f"tool:{name}", "tools", self.on_wire or name in in_use or finds)

    def _add_demonstrations(self) -> None:
        example = -1
        for index, each in enumerate(self._given.demonstrations):
            for offset, message in enumerate(example_messages(each)):
                entry = self._entry("demonstrations", "message", message, f"demonstrations[{index}]")
                if example < 0 or (entry.counted.role == "user" and not entry.counted.results):
                    example += 1
                self._add(entry, f"demo:{index}:{offset}", "demonstrations", False, f"demo:{example}")

    def _add_conversation(self, turns: list[_Entry], shape: Structure, first: int) -> None:
        start = max((index for index, each in enumerate(self.messages) if each.restarts), default=0)
        tools = {name: tool for each in self.messages for name, tool in each.calls}
        self._add_forms(turns, shape, start, FormMaker(self.receipts, self._policy, tools))
        numbers = {index: number for number, step in enumerate(shape.steps) for index in step}
        for index, entry in enumerate(turns[first:], first):
            if index == shape.current:
                self._add_notes()
            entry.section = "history" if index < shape.current else "current"
            if (number := numbers.get(index)) is None:
                self._add_instruction(entry, f"turn:{index}")
                continue
            step = shape.steps[number]
            counted = entry.counted
            place = (
                index,
                len(self._entries),
                number,
                step[0] if len(step) > 1 else None,
                PRIORITY[entry.section],
            )
            fate = (number in shape.required, number in shape.pinned, index < start)
            answered = tuple([tools[name] for name in counted.results])
            self.candidates.append(
                _turn(counted, place, fate, answered, tuple([(f.counted, f.kind) for f in entry.forms]))
            )
            self._entries.append(entry)
        if not shape.steps:
            self._add_notes()

    def _add_forms(self, turns: list[_Entry], shape: Structure, start: int, maker: FormMaker) -> None:
        lane = self._policy.lanes["conversation"]
        summaries = self._given.summaries
        for number, step in enumerate(shape.steps):
            if number in shape.pinned or step[-1] < start:
                continue
            limit = lane.max_item_tokens
            if limit and sum([turns[index].counted.receipt.tokens for index in step]) <= limit:
                limit = None
            if limit is None and number == len(shape.steps) - 1:
                limit = self._room_for_last_step(turns, shape)
            for index in step:
                entry = turns[index]
                entry.forms = maker.when_old(entry.data, entry.counted, summaries.get(index), index)
                if limit is not None and entry.counted.results:
                    entry.forms = maker.excerpts(entry.data, entry.counted, limit) + entry.forms

    def _room_for_last_step(self, turns: list[_Entry], shape: Structure) -> int | None:
        """None if it is sure to fit whole. A wide margin is left for notes, and for the provider's own count."""
        sizes = {
            n: sum([turns[index].counted.receipt.tokens for index in shape.steps[n]]) for n in shape.required
        }
        last = sizes.pop(len(shape.steps) - 1)
        prefix = sum([each.token_count.tokens for each in self.candidates])
        room = min(self._policy.lanes["conversation"].max_tokens, self._policy.input_capacity - prefix)
        room -= sum(sizes.values())
        return room if 4 * last > room else None

    def _add_notes(self) -> None:
        """Retrieved text changes with every question, so it goes after the history, which the cache can keep."""
        self._add_chunks(self._given.memory, "memory")
        self._add_chunks(self._given.evidence, "evidence")

    def _add_chunks(self, given: Sequence[Any], lane: Lane) -> None:
        taken = Counter(candidate.id for candidate in self.candidates) if given else Counter()
        for chunk, utility in read_chunks(given, lane):
            taken[chunk.id] += 1  # Two retrievers can return one id, and so can two chunks of one document.
            entry = self._entry("notes", "text", quoted(chunk, lane), chunk.id)
            # The digest is of the text alone, so that one passage under two ids is seen as a duplicate.
            content = digest(chunk.text)
            candidate = Candidate(
                id=chunk.id if taken[chunk.id] == 1 else f"{chunk.id}#{lane}{taken[chunk.id]}",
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


# A history repeats from one request to the next, and so do its candidates.
@lru_cache(maxsize=4096)
def _fixed(
    counted: CountedContent,
    name: str,
    lane: Lane,
    stable: bool,
    required: bool,
    position: int,
    group: str | None,
) -> Candidate:
    return Candidate(
        id=name,
        lane=lane,
        trust="instruction",
        placement="stable_prefix" if stable else "variable_body",
        required=required,
        priority=PRIORITY[lane],
        utility_microunits=UTILITY,
        original_position=position,
        content_sha256=counted.receipt.counted_content_sha256,
        provenance_sha256=digest([lane, name]),
        token_count=counted.receipt,
        group=group,
        modality=counted.modality,
    )


@lru_cache(maxsize=32_768)
def _turn(
    counted: CountedContent,
    place: tuple[int, int, int, int | None, int],
    fate: tuple[bool, bool, bool],
    answered: tuple[str, ...],
    forms: tuple[tuple[CountedContent, FormKind | None], ...],
) -> Candidate:
    (index, position, number, group, priority) = place
    (required, pinned, ignored) = fate
    name = f"turn:{index}"
    content = counted.receipt.counted_content_sha256
    ids, tools = zip(*counted.calls, strict=True) if counted.calls else (counted.results, answered)
    kind: StepKind = "user" if counted.role == "user" else "assistant"
    kind = "tool_result" if counted.results else "tool_call" if counted.calls else kind
    speaks = bool(counted.results) and counted.speaks
    return Candidate(
        id=name,
        lane="conversation",
        trust="untrusted" if counted.results else "user",
        placement="variable_body",
        required=required,
        priority=priority,
        utility_microunits=UTILITY,
        original_position=position,
        content_sha256=content,
        provenance_sha256=digest(["conversation", name]),
        token_count=replace(counted.receipt, tokens=0) if ignored else counted.receipt,
        group=None if group is None else f"turn:{group}",
        fallbacks=tuple(
            Form(each.receipt.counted_content_sha256, content, each.receipt) for each, _ in forms
        ),
        modality=counted.modality,
        step=Step(number, kind, _names(tools), _names(ids), speaks, pinned, forms[-1][1] if forms else None),
    )


def _names(values: Sequence[str]) -> tuple[str, ...]:
    return tuple([safe_name(value) or "?" for value in values])

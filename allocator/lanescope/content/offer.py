"""Lays an application's content out as candidates, and finds the selected content again."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from lanescope.content import shorten
from lanescope.content.chunks import quoted, read_chunks
from lanescope.content.receipts import Counted, Receipts
from lanescope.content.selected import Section, Selected
from lanescope.content.turns import structure
from lanescope.content.wire import Json, to_bytes
from lanescope.errors import InvalidInput, LanescopeError
from lanescope.selection.candidate import Candidate, Form
from lanescope.selection.digests import digest
from lanescope.selection.manifest import Decision, Manifest
from lanescope.vocabulary import Lane, Trust

# The stable prefix ranks first, so that a large retrieval cannot cost the cache.
PRIORITY = {"instructions": 1000, "tools": 900, "demonstrations": 800, "current": 700}
PRIORITY |= {"evidence": 600, "history": 500, "memory": 400}
UTILITY = 500_000  # For content that has no score.
_STABLE = ("tools", "system", "preamble", "demonstrations")


class _Item(Struct, gc=False):
    section: Section
    value: Any
    counted: Counted
    summary: str | None = None


class Offer:
    """Everything that one request could hold. Add to it in render order."""

    def __init__(self, receipts: Receipts) -> None:
        self.receipts = receipts
        self.candidates: list[Candidate] = []
        self._items: list[_Item] = []
        self._plain_input = False

    def lay_out(
        self,
        messages: Sequence[Any] | str,
        *,
        system: Any,
        tools: Sequence[Any],
        demonstrations: Sequence[Any],
        memory: Sequence[Any],
        evidence: Sequence[Any],
        summaries: Mapping[int, str],
        media_tokens: Mapping[int, int],
    ) -> None:
        if isinstance(messages, str):
            self._plain_input, messages = True, [{"role": "user", "content": messages}]
        count = self.receipts.count
        counted = [count("message", m, f"messages[{i}]", media_tokens.get(i)) for i, m in enumerate(messages)]
        shape = structure(counted)
        self._add_tools(tools, {name for index in shape.required for _, name in counted[index].calls})
        if system is not None:
            message = {"role": "system", "content": system}
            self._add_instruction("system", "system", message, count("message", message, "system"))
        first = 0
        while first < len(counted) and counted[first].role == "system":
            name = "system" if first == 0 and system is None else f"system:{first}"
            self._add_instruction(name, "preamble", messages[first], counted[first])
            first += 1
        self._add_demonstrations(demonstrations)

        def add_turns(indexes: range, section: Section) -> None:
            for index in indexes:
                item = _Item(section, messages[index], counted[index])
                if counted[index].role == "system":
                    self._add_instruction(f"turn:{index}", section, item.value, item.counted)
                    continue
                required = index in shape.required
                summary = None
                if index in summaries and not required:
                    item.summary = summaries[index]
                    summary = self.receipts.summary(
                        item.value, item.counted, item.summary, f"messages[{index}]"
                    )
                trust: Trust = "untrusted" if item.counted.results else "user"
                group = shape.groups.get(index)
                self._add(
                    item, f"turn:{index}", "conversation", trust, required, PRIORITY[section], group, summary
                )

        add_turns(range(first, shape.current), "history")
        # Retrieved text changes with every question, so it goes after the history, which the cache can keep.
        self._add_chunks(memory, "memory")
        self._add_chunks(evidence, "evidence")
        add_turns(range(shape.current, len(counted)), "current")

    def _add_tools(self, tools: Sequence[Any], in_use: set[str]) -> None:
        for index, tool in enumerate(tools):
            item = _Item("tools", tool, self.receipts.count("tool", tool, f"tools[{index}]"))
            name = item.counted.name
            self._add(item, f"tool:{name}", "tools", "instruction", name in in_use, PRIORITY["tools"])

    def _add_instruction(self, name: str, section: Section, message: Any, counted: Counted) -> None:
        self._add(
            _Item(section, message, counted),
            name,
            "instructions",
            "instruction",
            True,
            PRIORITY["instructions"],
        )

    def _add_demonstrations(self, demonstrations: Sequence[Any]) -> None:
        example = -1
        for index, entry in enumerate(demonstrations):
            for offset, message in enumerate(_demonstration(entry)):
                counted = self.receipts.count("message", message, f"demonstrations[{index}]")
                if example < 0 or (counted.role == "user" and not counted.results):
                    example += 1
                item = _Item("demonstrations", message, counted)
                name, priority = f"demo:{index}:{offset}", PRIORITY["demonstrations"]
                self._add(item, name, "demonstrations", "instruction", False, priority, f"demo:{example}")

    def _add_chunks(self, given: Sequence[Any], lane: Lane) -> None:
        taken = Counter(candidate.id for candidate in self.candidates) if given else Counter()
        for chunk, utility in read_chunks(given, lane):
            taken[chunk.id] += 1  # Two retrievers can return one id, and so can two chunks of one document.
            text = quoted(chunk, lane)
            item = _Item("notes", text, self.receipts.count("text", text, chunk.id))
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
                original_position=len(self._items),
                content_sha256=content,
                provenance_sha256=digest([lane, chunk.id]),
                token_count=replace(item.counted.receipt, counted_content_sha256=content),
                source_range=chunk.source_range,
                rejected=chunk.rejected,
            )
            self._items.append(item)
            self.candidates.append(candidate)

    def _add(
        self,
        item: _Item,
        name: str,
        lane: Lane,
        trust: Trust,
        required: bool,
        priority: int,
        group: str | None = None,
        summary: Form | None = None,
    ) -> None:
        stable, position = item.section in _STABLE, len(self._items)
        self._items.append(item)
        self.candidates.append(
            _candidate(item.counted, name, lane, trust, stable, required, priority, position, group, summary)
        )

    def resolve(self, manifest: Manifest) -> Selected:
        selected = Selected({}, 0, self._plain_input)
        for item, decision, body in self._chosen(manifest):
            if decision.form <= len(item.counted.cuts):
                selected.media_tokens += item.counted.media_tokens
            selected.sections.setdefault(item.section, []).append(body)
        return selected

    def sizes(self, manifest: Manifest) -> dict[str, int]:
        """The bytes that each selected item adds to a request, at least."""
        return {
            decision.id: len(to_bytes(body, decision.id)) - 2 for _, decision, body in self._chosen(manifest)
        }

    def _chosen(self, manifest: Manifest) -> Iterator[tuple[_Item, Decision, Any]]:
        for item, decision in zip(self._items, manifest.decisions, strict=True):
            if decision.reason is not None:
                continue
            data = to_bytes(item.value, decision.id)
            if hashlib.sha256(data).hexdigest() != item.counted.receipt.counted_content_sha256:
                message = f"{decision.id!r} was changed after it was counted. Call fit again."
                raise LanescopeError("count_content_mismatch", message)
            body: Json = msgspec.json.decode(data)
            if decision.form > len(item.counted.cuts):
                body = shorten.summarised(body, item.summary or "")
            elif decision.form:
                body = shorten.head_and_tail(body, item.counted.cuts[decision.form - 1])
            yield item, decision, body


def _demonstration(entry: Any) -> Sequence[Any]:
    """A message, a list of messages, a (question, answer) pair, or one example as text."""
    if isinstance(entry, str):
        return [{"role": "user", "content": entry}]
    if not isinstance(entry, list | tuple):
        return [entry]
    if all(isinstance(side, str) for side in entry):
        if len(entry) != 2:
            raise InvalidInput(
                "invalid_message", "a demonstration of strings must be a (question, answer) pair."
            )
        return [{"role": "user", "content": entry[0]}, {"role": "assistant", "content": entry[1]}]
    return entry


# A history repeats from one request to the next, and so do its candidates.
@lru_cache(maxsize=16_384)
def _candidate(
    counted: Counted,
    name: str,
    lane: Lane,
    trust: Trust,
    stable: bool,
    required: bool,
    priority: int,
    position: int,
    group: str | None,
    summary: Form | None,
) -> Candidate:
    return Candidate(
        id=name,
        lane=lane,
        trust=trust,
        placement="stable_prefix" if stable else "variable_body",
        required=required,
        priority=priority,
        utility_microunits=UTILITY,
        original_position=position,
        content_sha256=counted.receipt.counted_content_sha256,
        provenance_sha256=digest([lane, name]),
        token_count=counted.receipt,
        group=group,
        fallbacks=counted.fallbacks + ((summary,) if summary else ()),
        modality=counted.modality,
    )

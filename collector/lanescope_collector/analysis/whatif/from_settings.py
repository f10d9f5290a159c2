"""Outcomes for an agent's calls under other settings of its own: when it compacts, its cache lifetime, its tools' caps."""

from bisect import bisect_right
from collections.abc import Hashable
from itertools import accumulate, takewhile

from msgspec import Struct
from msgspec.structs import replace

from lanescope.prompts.items import STABLE_KINDS, Item
from lanescope.prompts.tree import Node
from lanescope_collector.analysis.whatif.outcome import Outcome
from lanescope_collector.analysis.whatif.recorded_prompt import Change
from lanescope_collector.calls.bills import Draft
from lanescope_collector.calls.record import StoredCall

# After a compaction, the input is a conversation's first one plus this much: the summary, and files that are read again.
# It is the 90th percentile of real compactions, so that a saving is not overstated.
DEFAULT_RESTART_TOKENS = 20_000


class AgentSettings(Struct, frozen=True, kw_only=True):
    """Settings that an agent's user can change. None leaves one as it was recorded."""

    compact_at: int | None = None
    cache_lifetime: str | None = None
    subagent_cache_lifetime: str | None = None
    max_result_tokens: int | None = None
    restart_tokens: int | None = None  # Left out, it comes from the traffic's own compactions.


class _Compaction(Struct, frozen=True):
    """The latest compaction that the settings added to a conversation."""

    cut: int  # The recorded items before this position are replaced, apart from the tools and instructions.
    last_digest: int  # That of the last item that was replaced.
    restart_tokens: int  # The size of the prompt that replaced them.
    summary: Node


class _AdjustedPrompt:
    """Follows one conversation.

    Invariant: `_nodes` is the latest recorded prompt. `_ends[n]` is the size of its first n items under the cap, and
    `_recorded_ends[n]` without it. `_tips[n]` is the node that is sent for the recorded item at `cut + n`.
    """

    def __init__(self, settings: AgentSettings, first_tokens: int) -> None:
        self._settings = settings
        self._first_tokens = first_tokens
        self._nodes: list[Node] = []
        self._ends = [0]
        self._recorded_ends = [0]
        self._unseen = 0
        self._compaction: _Compaction | None = None
        self._tips: list[Node] = []

    def apply(self, change: Change) -> int:
        """Move to the next recorded prompt, and return how many new results the cap shortens."""
        known_ids = {node.id for node in self._nodes[change.kept :]}
        sizes = [self._capped(node.item, size) for node, size in zip(change.nodes, change.sizes, strict=True)]
        self._unseen = change.unseen
        self._nodes[change.kept :] = change.nodes
        self._ends[change.kept :] = accumulate(sizes, initial=self._ends[change.kept])
        self._recorded_ends[change.kept :] = accumulate(
            change.sizes, initial=self._recorded_ends[change.kept]
        )
        if self._compaction:
            self._follow_compaction(self._compaction, change.kept)
        new_sizes = zip(change.nodes, sizes, change.sizes, strict=True)
        return sum(size < whole and node.id not in known_ids for node, size, whole in new_sizes)

    def compact(self, threshold: int) -> None:
        """Replace the whole history with a summary."""
        # A log that begins midway has a large first input. The limits leave room to grow before the next compaction.
        start_tokens = min(self._first_tokens, threshold // 2)
        added_tokens = min(self._settings.restart_tokens or DEFAULT_RESTART_TOKENS, threshold // 4)
        last = self._nodes[-1]
        stable = list(takewhile(lambda node: node.item.kind in STABLE_KINDS, self._nodes))
        summary = Node(stable[-1] if stable else None, Item("compaction", last.id, added_tokens))
        self._compaction = _Compaction(
            len(self._nodes), last.item.digest, start_tokens + added_tokens, summary
        )
        self._tips = []

    def draft(self) -> Draft:
        """Describe the prompt as it would be sent now. The draft can be used only until the next `apply`."""
        compaction = self._compaction
        if compaction is None:
            tokens = self._unseen + self._ends[-1]
            return Draft(
                tip=self._nodes[-1],
                tokens=tokens,
                tokens_before=lambda items: self._unseen + self._ends[items],
                marks=None,
                unchanged=tokens,
                is_recorded=self._ends[-1] == self._recorded_ends[-1],
            )

        def tokens_before(items: int) -> int:
            if items < compaction.summary.depth:
                return min(self._unseen + self._ends[items], compaction.restart_tokens)
            position = compaction.cut + items - compaction.summary.depth
            return compaction.restart_tokens + self._ends[position] - self._ends[compaction.cut]

        tip = self._tips[-1] if self._tips else compaction.summary
        return Draft(
            tip=tip,
            tokens=tokens_before(tip.depth),
            tokens_before=tokens_before,
            marks=None,
            unchanged=tokens_before(compaction.summary.depth - 1),
            is_recorded=False,
        )

    def adjusted_offset(self, recorded_offset: int) -> int:
        """Return where a point of the recorded prompt lies in this one. Both are in tokens from the start."""
        if recorded_offset <= self._unseen:
            return recorded_offset
        position = bisect_right(self._recorded_ends, recorded_offset - self._unseen) - 1
        compaction = self._compaction
        if compaction is None:
            return recorded_offset - (self._recorded_ends[position] - self._ends[position])
        if position < compaction.cut:
            return min(recorded_offset, self._first_tokens, compaction.restart_tokens)
        return compaction.restart_tokens + self._ends[position] - self._ends[compaction.cut]

    def _capped(self, item: Item, tokens: int) -> int:
        cap = self._settings.max_result_tokens
        return min(tokens, cap) if cap and item.kind == "tool_result" else tokens

    def _follow_compaction(self, compaction: _Compaction, kept: int) -> None:
        """Bring `_tips` up to date. If the history was rewritten before the cut, look for the cut again."""
        if kept < compaction.cut:
            latest_first = reversed(range(len(self._nodes)))
            found = next(
                (at for at in latest_first if self._nodes[at].item.digest == compaction.last_digest), None
            )
            was_compacted = any(node.item.kind == "compaction" for node in self._nodes[kept:])
            is_unmoved = found == compaction.cut - 1
            if found is None or (was_compacted and not is_unmoved):
                # The agent has compacted or gone back by itself, so its own prompt takes over.
                self._compaction = None
                return
            compaction = replace(compaction, cut=found + 1)
            self._compaction = compaction
        del self._tips[max(0, kept - compaction.cut) :]
        for node in self._nodes[compaction.cut + len(self._tips) :]:
            self._tips.append(Node(self._tips[-1] if self._tips else compaction.summary, node.item))


class AdjustedItems:
    """Applies an agent's settings to each conversation."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._prompts: dict[int | None, _AdjustedPrompt] = {}

    def send(self, call: StoredCall, change: Change) -> Outcome:
        settings = self._settings
        is_first = call.thread not in self._prompts
        if is_first:
            self._prompts[call.thread] = _AdjustedPrompt(settings, call.input_tokens or 0)
        prompt = self._prompts[call.thread]
        counts: dict[Hashable, int] = {"capped_results": prompt.apply(change)}
        draft = prompt.draft()
        summarised = None
        if settings.compact_at and draft.tokens > settings.compact_at and not is_first:
            summarised = draft
            prompt.compact(settings.compact_at)
            draft = prompt.draft()
            counts["added_compactions"] = 1
        return Outcome(
            draft=draft,
            summarised=summarised,
            identity=draft.tip.id if draft.is_recorded else (draft.tip.id, draft.tokens),
            selected_tokens=draft.tokens_before,
            counts=counts,
            cache_lifetime=settings.subagent_cache_lifetime
            if call.parent_conversation
            else settings.cache_lifetime,
            edited_offset=None if draft.is_recorded else prompt.adjusted_offset,
        )

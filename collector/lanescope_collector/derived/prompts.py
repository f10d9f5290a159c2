"""Loads the prompts of stored calls: from their nodes or, for a call that sent no items, from its candidates."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from lanescope.models.rules import Models
from lanescope_collector.calls.record import read_calls
from lanescope_collector.derived.candidates import StoredSelections
from lanescope_collector.derived.recent import RecentWork
from lanescope_collector.derived.thread_walk import WalkedCall
from lanescope_collector.store.reader import Reader

STREAMED_CALLS = 8192


def walked_calls(rows: pa.Table, models: Models) -> list[WalkedCall]:
    return [WalkedCall(call) for call in read_calls(rows, models)]


class PromptLoader:
    """Gives calls their prompts. What it reads is kept in `recent`, so that later calls share it."""

    def __init__(self, reader: Reader, models: Models, recent: RecentWork) -> None:
        self._reader = reader
        self._models = models
        self._recent = recent
        self.selections = StoredSelections(reader, recent.selections, recent.nodes)

    def stream(self, query: str) -> Iterator[WalkedCall]:
        """Yield a query's calls with their prompts, a batch at a time, since all of them may not fit in memory."""
        for batch in self._reader.batches(query, size=STREAMED_CALLS):
            self._recent.trim_prompts()
            yield from self.load(walked_calls(pa.table(batch), self._models))

    def load(self, given: Sequence[WalkedCall]) -> list[WalkedCall]:
        """Load the calls' prompts, and return those calls that have one."""
        calls = [walked.call for walked in given]
        nodes = self._recent.nodes
        wanted = [call.prompt_node for call in calls if call.prompt_node is not None]
        unsent = [prompt for call in calls for prompt in call.unsent.values()]
        wanted += [prompt.node for prompt in unsent]
        nodes |= self._reader.store.nodes.load(wanted, known=nodes)
        for prompt in unsent:
            prompt.tip = nodes.get(prompt.node)
        self.selections.load(call for call in calls if call.prompt_node is None)
        for call in calls:
            if call.prompt_node is None:
                call.tip = self.selections.prompt(call)
            else:
                call.tip = nodes.get(call.prompt_node)
        return [walked for walked in given if walked.call.tip]

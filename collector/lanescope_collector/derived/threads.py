"""Puts calls into threads. A thread is a conversation, whether or not its sender named one."""

from collections.abc import Iterable

from lanescope.prompts.digests import Digester
from lanescope.prompts.items import STABLE_KINDS
from lanescope.prompts.tree import Node, upwards
from lanescope_collector.calls.record import StoredCall

MAX_RIVALS = 8  # Of the calls that end in the same item, only this many of the latest are compared.
_digest = Digester()


def named_thread(call: StoredCall) -> int | None:
    return _digest(f"{call.service}\0{call.conversation}") if call.conversation else None


class Threads:
    """A call with no conversation id continues the thread whose latest prompt it carries on from."""

    def __init__(self, earlier: Iterable[StoredCall]) -> None:
        self._by_last_item: dict[tuple[str, int], list[StoredCall]] = {}
        self._latest: dict[int | None, StoredCall] = {}
        for call in earlier:
            if call.tip and not call.conversation:
                self._note(call, call.tip)

    def assign(self, call: StoredCall) -> None:
        """Set the call's thread. Calls must be given in the order they were sent."""
        call.thread = named_thread(call)
        if call.thread is None and call.tip:
            if before := self._continued(call, call.tip):
                call.thread = before.thread
                call.inferred_conversation = before.inferred_conversation
            else:
                call.thread = _digest(f"{call.trace_id}{call.call_id}")
                # An application that calls `allocate` itself would have named a conversation if it had one.
                call.inferred_conversation = (
                    f"inferred-{call.thread % 2**48:012x}" if call.prompt_node else None
                )
            self._note(call, call.tip)

    def _note(self, call: StoredCall, tip: Node) -> None:
        self._latest[call.thread] = call
        rivals = self._by_last_item.setdefault((call.service, tip.item.digest), [])
        rivals[:] = [call, *rivals[: MAX_RIVALS - 1]]

    def _continued(self, call: StoredCall, tip: Node) -> StoredCall | None:
        """Return the earlier call that this one continues, if there is one."""
        for node in upwards(tip):
            # The same lone question again is another conversation. A longer prompt again is a retry.
            if node is tip and (not tip.parent or tip.parent.item.kind in STABLE_KINDS):
                continue
            for rival in self._by_last_item.get((call.service, node.item.digest), ()):
                assert rival.tip
                if self._latest[rival.thread] is not rival:
                    continue
                if rival.tip.id == node.id:
                    return rival
                if node is not tip and _mostly_within(rival.tip, tip):
                    return rival
        return None


def _mostly_within(earlier: Node, later: Node) -> bool:
    """Return whether at least half of the earlier prompt's history is in the later prompt.

    This finds a conversation whose start has changed, as when a system prompt holds the time, or a window slides.
    """
    history = [node.item.digest for node in upwards(earlier) if node.item.kind not in STABLE_KINDS]
    kept = {node.item.digest for node in upwards(later)}.intersection(history)
    return 2 * len(kept) >= len(set(history))

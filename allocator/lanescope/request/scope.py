"""What `Budgeter.scope` gives to the calls inside it."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from lanescope.content.selected import FitArguments, MessagePlace
from lanescope.spend.run import RunBudget


class CallScope(Struct, frozen=True, kw_only=True):
    """The labels, budgets and content of one scope, with those of the scopes around it."""

    conversation: str | None = None
    # The outermost conversation that was named. An agent's subagents take its arm in a rollout.
    root_conversation: str | None = None
    tenant: str | None = None
    task: str | None = None
    runs: tuple[RunBudget, ...] = ()
    evidence: tuple[Any, ...] | None = None
    memory: tuple[Any, ...] | None = None
    pin: tuple[int | str, ...] = ()
    # These are the questions in front of which calls have placed this scope's evidence and memory.
    evidence_places: set[MessagePlace] = set()

    @property
    def has_content(self) -> bool:
        return bool(self.evidence or self.memory)

    def nest(self, inner: "CallScope") -> "CallScope":
        """Return the scope inside `inner`. Its labels replace these, and everything else is added."""
        new_runs = [run for run in inner.runs if run not in self.runs]
        return CallScope(
            conversation=inner.conversation or self.conversation,
            root_conversation=self.root_conversation or inner.conversation,
            tenant=inner.tenant or self.tenant,
            task=inner.task or self.task,
            runs=(*self.runs, *new_runs),
            evidence=_joined(self.evidence, inner.evidence),
            memory=_joined(self.memory, inner.memory),
            pin=self.pin + inner.pin,
            evidence_places=inner.evidence_places if inner.has_content else self.evidence_places,
        )

    def add_to(self, given: FitArguments) -> FitArguments:
        """Return one request's content with this scope's added."""
        if self.pin:
            given = replace(given, optional_pin=self.pin)
        if self.evidence is None and self.memory is None:
            return given
        return replace(
            given,
            evidence=_joined(self.evidence, given.evidence) or (),
            memory=_joined(self.memory, given.memory) or (),
            retrieves=True,
            # A request's own evidence belongs to its latest question.
            evidence_places=None if given.evidence or given.memory else self.evidence_places,
        )


def _joined(first: Sequence[Any] | None, second: Sequence[Any] | None) -> tuple[Any, ...] | None:
    if first is None and second is None:
        return None
    return (*(first or ()), *(second or ()))

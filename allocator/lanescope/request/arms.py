"""Gives each request the policy of its arm, and keeps a fitter for each policy that is in force."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from lanescope.content.receipts import Receipts
from lanescope.content.selected import FitArguments, Summarise
from lanescope.counters.calibrated import Calibrated
from lanescope.errors import LanescopeError
from lanescope.host import forks
from lanescope.request.context import Context, put_beside
from lanescope.request.fitting import FitSettings, Fitter
from lanescope.request.prepared import Sinks
from lanescope.request.unnamed import UnnamedConversations
from lanescope.rollouts.following import Rollout
from lanescope.rollouts.stage import Stage
from lanescope.selection.candidate import Candidate
from lanescope.selection.policy import LanePolicy, Policy, Reserves
from lanescope.spend import Ledger
from lanescope.telemetry.allocations import Origin
from lanescope.telemetry.emitter import guard
from lanescope.telemetry.records import UNCHANGED
from lanescope.vocabulary import LANES

_UNLIMITED_TOKENS = 2**30
_STANDBY_OUTPUT_TOKENS = 4096


class ChosenArm(Struct, frozen=True):
    """How one request is to be fitted."""

    fitter: Fitter
    origin: Origin
    beside: Fitter | None = None  # A candidate that is in shadow, while `fitter` is enforced.
    # No policy is in force. The fitter is only there to give `fit` a Context, and is in shadow.
    is_standby: bool = False

    def fit(self, given: FitArguments, summarise: Summarise | None = None) -> Context:
        context = self.fitter.fit(self.origin, given, summarise)
        if self.beside:
            with guard:
                put_beside(context, self.beside.fit(self._origin_beside, given, summarise))
        return context

    def allocate(self, candidates: Sequence[Candidate]) -> Context:
        context = self.fitter.allocate(self.origin, candidates)
        if self.beside:
            # The failure of a candidate in shadow is recorded, and must not reach the application.
            with suppress(LanescopeError):
                self.beside.allocate(self._origin_beside, candidates)
        return context

    @property
    def _origin_beside(self) -> Origin:
        return replace(self.origin, shadow=True, beside_live=True)


class _InForce(Struct, frozen=True):
    """A stage with its fitters. It is replaced whole, so a request never sees half of a change."""

    stage: Stage
    live: Fitter | None
    candidate: Fitter | None
    default: Fitter  # The live one, or else the candidate, or else the last that there was.


class Arms:
    """Chooses the policy for each request. With `shadow`, nothing is enforced, whatever the rollout says."""

    def __init__(
        self, source: Stage | Rollout, sinks: Sinks, settings: FitSettings, *, shadow: bool = False
    ) -> None:
        self.sinks = sinks
        self._source = source
        self._settings = settings
        self._shadow = shadow
        self._given_counter_receipts = None if settings.counter is None else Receipts(settings.counter)
        self._receipts_for = lru_cache(maxsize=16)(self._make_receipts)
        self._unnamed = UnnamedConversations()
        self._lock = forks.Lock()
        self._in_force = self._enter(self._stage, known=[])
        if isinstance(source, Rollout) and sinks.emitter.metrics:
            source.count_errors_with(sinks.emitter.metrics.count_reload_error)

    @property
    def policy(self) -> Policy:
        return self._current().default.policy

    def set_ledger(self, ledger: Ledger | None) -> None:
        self.sinks.ledger = ledger
        for fitter in _fitters_of(self._in_force):
            fitter.shared.ledger = ledger

    def choose(self, origin: Origin, root_conversation: str | None, messages: Sequence[Any]) -> ChosenArm:
        """Return how to fit a request. A subagent names the `root_conversation` whose arm it takes.

        A request that names no conversation takes the arm of the earlier request that its `messages` continue.
        """
        now = self._current()
        if self._shadow:
            return ChosenArm(now.candidate or now.default, replace(origin, shadow=True))
        conversation = root_conversation or origin.conversation
        if conversation is None and now.stage.has_arms:
            # A message that cannot be read is left to the fit, which knows whether to fail open.
            with suppress(Exception):
                conversation = self._unnamed.name_of(origin.tenant, messages)
        assignment = now.stage.assign(conversation)
        if assignment:
            origin = replace(origin, assignment=assignment)
        if now.candidate and assignment and assignment.arm == "candidate":
            return ChosenArm(now.candidate, origin)
        if now.live:
            return ChosenArm(now.live, origin, beside=now.candidate)
        return ChosenArm(now.default, replace(origin, shadow=True), is_standby=now.candidate is None)

    @property
    def _stage(self) -> Stage:
        return self._source if isinstance(self._source, Stage) else self._source.stage

    def _current(self) -> _InForce:
        if self._in_force.stage is not self._stage:
            with self._lock:
                self._in_force = self._enter(self._stage, known=_fitters_of(self._in_force))
        return self._in_force

    def _enter(self, stage: Stage, known: list[Fitter]) -> _InForce:
        """Return a stage's fitters. A policy that stays in force keeps its own, with all that it has learned."""

        def fitter_for(policy: Policy) -> Fitter:
            same = [fitter for fitter in known if fitter.policy == policy]
            return same[0] if same else Fitter(policy, self.sinks, self._settings, self._receipts_for)

        live = fitter_for(stage.live) if stage.live else None
        candidate = fitter_for(stage.candidate) if stage.candidate else None
        default = live or candidate or (known[0] if known else fitter_for(_standby_policy()))
        with guard:
            self._start_metrics(stage)
        return _InForce(stage, live, candidate, default)

    def _start_metrics(self, stage: Stage) -> None:
        metrics = self.sinks.emitter.metrics
        if metrics and stage.live:
            metrics.release_label(stage.live.release, shadow=self._shadow)
        if metrics and stage.candidate:
            metrics.release_label(stage.candidate.release, shadow=self._shadow or not stage.share)

    def _make_receipts(self, model: str | None) -> Receipts:
        """Return the given counter's receipts, which serve every model, or else new calibrated ones."""
        return self._given_counter_receipts or Receipts(Calibrated(model))


def _fitters_of(in_force: _InForce) -> list[Fitter]:
    return [fitter for fitter in (in_force.default, in_force.live, in_force.candidate) if fitter]


def _standby_policy() -> Policy:
    """Return a policy that keeps everything."""
    return Policy(
        release=UNCHANGED,
        context_window=_UNLIMITED_TOKENS,
        reserves=Reserves(output=_STANDBY_OUTPUT_TOKENS),
        lanes=dict.fromkeys(LANES, LanePolicy(max_tokens=_UNLIMITED_TOKENS)),
        counter="calibrated",
    )

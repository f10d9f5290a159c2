"""Drives the real allocator, SDK and budgets through seeded traffic. Only the provider and the clock are made up."""

from collections.abc import Iterator
from contextlib import suppress
from random import Random
from typing import Any

from prometheus_client import CollectorRegistry

from lanescope import Budgeter, Context, LanescopeError, Usage
from lanescope.models.rules import Models
from lanescope.spend import Ledger, RunBudget
from lanescope_cli.demo.recorder import SimulatedTracing
from lanescope_cli.demo.workloads import Fault, Workload, offer
from lanescope_collector.ingest.spans import Span

MISHAPS = ("lane_starvation", "oversized_item", "reserve_exhausted", "cancelled", "evicted")
BURSTS = 28  # A small run could not keep a cache warm for a week, so it comes in this many bursts.
MAX_CACHE_ENTRIES = 100_000
TENANT_LIMITS_USD = {"acme": 40, "globex": 15, "initech": 8}
TENANT_WEIGHTS = (5, 3, 2)
SCORED_SHARE = 0.25


class _Provider:
    """A simulated model provider, which counts tokens with a little noise and keeps a prefix cache."""

    def __init__(self, workload: Workload, rng: Random) -> None:
        self._workload = workload
        self._rng = rng
        rule = Models().cache_of(workload.provider, workload.model)
        self._min_cached_tokens = rule.min_tokens
        self._cache_block_tokens = rule.block_tokens
        self.lifetime = rule.lifetime_seconds
        self._cache: dict[int, float] = {}  # When each prefix was last used, by its hash.

    def answer(self, context: Context, now: float, active: dict[str, Fault]) -> Usage:
        counted = self._count(context.manifest.selected_tokens, active)
        share = self._use_cache(context, now) / context.manifest.selected_tokens
        read = round(share * counted) // self._cache_block_tokens * self._cache_block_tokens
        if counted < self._min_cached_tokens or "evicted" in active:
            read = 0
        log_length = 7.6 if "reserve_exhausted" in active else 5.5
        wanted = self._workload.scale * self._rng.lognormvariate(log_length, 0.4)
        cap = context.policy.output_cap
        return Usage(
            input_tokens=counted,
            output_tokens=max(1, min(cap, round(wanted))),
            cache_read_tokens=read,
            cache_write_tokens=0,
            output_truncated=wanted > cap,
        )

    def _count(self, selected: int, active: dict[str, Fault]) -> int:
        slope = active["counter_drift"].size if "counter_drift" in active else 1
        offset = active["framing_offset"].size if "framing_offset" in active else 0
        framing = 20 + self._rng.gauss(0, 2 + self._workload.noise * selected)
        counted = slope * selected + framing + offset
        if "suspected_truncation" in active:
            counted = 0.4 * selected
        return max(1, round(counted))

    def _use_cache(self, context: Context, now: float) -> int:
        """Cache this prompt, and return how many of its tokens were cached already."""
        prefix = 0
        cached = 0
        for candidate, decision in zip(context.candidates, context.manifest.decisions, strict=True):
            if decision.reason is None:
                prefix = hash((prefix, candidate.content_sha256, candidate.id))
                if prefix in self._cache and now - self._cache[prefix] <= self.lifetime:
                    cached += decision.tokens
                self._cache[prefix] = now
        if len(self._cache) > MAX_CACHE_ENTRIES:
            self._cache = {key: used for key, used in self._cache.items() if now - used <= self.lifetime}
        return cached


class _Simulation:
    """One service's run. All randomness comes from one generator, so the order of the draws determines the data."""

    def __init__(self, workload: Workload, seed: object) -> None:
        self._workload = workload
        self._seed = seed
        self._rng = Random(f"{seed}/{workload.service}")
        self._recorder = SimulatedTracing(self._rng, workload.service)
        self._provider = _Provider(workload, self._rng)
        registry = CollectorRegistry()
        tracing = self._recorder.tracing
        ledger = Ledger.open("sqlite:///:memory:", clock=lambda: self._recorder.now, registry=registry)
        if workload.run_tokens:
            for tenant, dollars in TENANT_LIMITS_USD.items():
                ledger.set_limit(tenant, usd=dollars)

        def budgeter_with(changes: dict[str, Any]) -> Budgeter:
            return Budgeter(
                workload.policy(changes), tracer_provider=tracing, registry=registry, ledger=ledger
            )

        self._usual_budgeter = budgeter_with({})
        self._fault_budgeters = [
            (fault, budgeter_with(fault.policy)) for fault in workload.faults if fault.policy
        ]
        self._sent = 0

    def spans(self, start: float, seconds: float) -> Iterator[Span]:
        self._recorder.now = start
        number = 0
        while self._sent < self._workload.requests:
            burst = BURSTS * self._sent // self._workload.requests
            burst_start = start + seconds * burst / BURSTS
            self._recorder.now = max(self._recorder.now, burst_start)
            number += 1
            yield from self._converse(f"{self._workload.service}-{self._seed}-{number}")

    def _converse(self, conversation: str) -> Iterator[Span]:
        """Yield the spans of one conversation."""
        workload = self._workload
        rng = self._rng
        run = None
        tenant = None
        if workload.run_tokens:
            run = RunBudget(workload.run_tokens, id=conversation)
            tenant = rng.choices(list(TENANT_LIMITS_USD), TENANT_WEIGHTS)[0]
        message_tokens: list[int] = []
        request_count = min(rng.randint(3, 12), workload.requests - self._sent)
        for _ in range(request_count):
            planted = self._draw_planted_faults()
            budgeter = self._budgeter_for(planted)
            active = {fault.kind: fault for fault in planted if not fault.policy}
            for kind in MISHAPS:
                if rng.random() < workload.mishaps:
                    active[kind] = Fault(kind)
            self._sent += 1
            if "cache_expiry" in active:
                self._recorder.now += self._provider.lifetime * rng.uniform(4 / 3, 3)
            else:
                self._recorder.now += rng.uniform(4, 30)
            message_tokens.append(rng.randint(20, 160))  # The user's question.
            # A request that fails is part of the simulation, and its span records the error.
            with suppress(LanescopeError):
                offered = offer(workload, rng, conversation, message_tokens, set(active))
                context = budgeter.allocate(offered, conversation=conversation)
                budget = RunBudget(1, id=conversation) if "budget_exhaustion" in active else run
                self._call_model(context, active, budget, tenant)
            message_tokens.append(rng.randint(80, 400))  # The model's answer.
            yield from self._recorder.spans
            self._recorder.spans.clear()

    def _draw_planted_faults(self) -> list[Fault]:
        """Return the workload's faults that affect the next request."""
        elapsed = self._sent / self._workload.requests
        due = [fault for fault in self._workload.faults if fault.start <= elapsed < fault.end]
        return [fault for fault in due if self._rng.random() < fault.share]

    def _budgeter_for(self, faults: list[Fault]) -> Budgeter:
        for fault, budgeter in self._fault_budgeters:
            if fault in faults:
                return budgeter
        return self._usual_budgeter

    def _call_model(
        self, context: Context, active: dict[str, Fault], budget: RunBudget | None, tenant: str | None
    ) -> None:
        call = context.call(
            provider=self._workload.provider, model=self._workload.model, run=budget, tenant=tenant
        )
        with call:
            if "cancelled" not in active:
                call.record(self._provider.answer(context, self._recorder.now, active))
        if self._rng.random() < SCORED_SHARE:
            is_approved = self._rng.random() < _approval(context)
            call.score(is_approved, name="thumbs_up")


def simulate(workload: Workload, *, seed: object, start: float, seconds: float = 0) -> Iterator[Span]:
    """Yield the workload's spans from the Unix time `start`. Pauses stretch the run to about `seconds`."""
    yield from _Simulation(workload, seed).spans(start, seconds)


def _approval(context: Context) -> float:
    """Return the chance of a thumbs up, which grows with the share of the evidence that was sent."""
    evidence = context.manifest.lanes["evidence"]
    return 0.55 + 0.35 * evidence.selected_tokens / evidence.offered_tokens

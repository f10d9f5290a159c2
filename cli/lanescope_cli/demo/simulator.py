"""Drives the real allocator, SDK and budgets through seeded traffic. Only the provider and the clock are made up."""

from collections.abc import Iterator
from contextlib import suppress
from random import Random
from typing import Any

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from prometheus_client import CollectorRegistry

from lanescope import Budgeter, Context, LanescopeError, Usage
from lanescope.models.rules import Models
from lanescope.spend import Ledger, RunBudget
from lanescope.telemetry.records import SIMULATED
from lanescope_cli.demo.workloads import Fault, Workload, offer
from lanescope_collector.ingest.spans import Span

MISHAPS = ("lane_starvation", "oversized_item", "reserve_exhausted", "cancelled", "evicted")
BURSTS = 28  # A small run could not keep a cache warm for a week, so it comes in this many bursts.


class _Recorder(SpanProcessor, IdGenerator):
    """Gives spans seeded ids and the simulated time."""

    def __init__(self, rng: Random, resource: dict[str, str | bool]) -> None:
        self._rng = rng
        self._resource = resource
        self.now = 0.0
        self.spans: list[Span] = []

    def generate_span_id(self) -> int:
        return self._rng.getrandbits(64)

    def generate_trace_id(self) -> int:
        return self._rng.getrandbits(128)

    def on_end(self, span: ReadableSpan) -> None:
        start = round(self.now * 1e9)
        end = start + (1_500_000_000 if span.name == "lanescope.call" else 200_000)
        self.now += 0.002
        trace_id = f"{span.context.trace_id:032x}"
        span_id = f"{span.context.span_id:016x}"
        parent_id = f"{span.parent.span_id:016x}" if span.parent else None
        attributes = dict(span.attributes or {})
        self.spans.append(
            Span(trace_id, span_id, parent_id, span.name, start, end, attributes, self._resource)
        )


class _Provider:
    """Counts with a little noise, and keeps a prefix cache."""

    def __init__(self, workload: Workload, rng: Random) -> None:
        self._workload = workload
        self._rng = rng
        rule = Models().cache_of(workload.provider, workload.model)
        self._minimum = rule.min_tokens
        self._block = rule.block_tokens
        self.lifetime = rule.lifetime_seconds
        self._cache: dict[int, float] = {}

    def answer(self, context: Context, now: float, active: dict[str, Fault]) -> Usage:
        counted = self._count(context.manifest.selected_tokens, active)
        share = self._use_cache(context, now) / context.manifest.selected_tokens
        read = round(share * counted) // self._block * self._block
        if counted < self._minimum or "evicted" in active:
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
        if len(self._cache) > 100_000:
            self._cache = {key: used for key, used in self._cache.items() if now - used <= self.lifetime}
        return cached


def simulate(workload: Workload, *, seed: object, start: float, seconds: float = 0) -> Iterator[Span]:
    """Spans from the Unix time `start`. Pauses between bursts stretch the run to about `seconds`."""
    rng = Random(f"{seed}/{workload.service}")
    resource: dict[str, str | bool] = {"service.name": workload.service, SIMULATED: True}
    recorder = _Recorder(rng, resource)
    provider = _Provider(workload, rng)
    registry = CollectorRegistry()
    tracing = TracerProvider(ALWAYS_ON, Resource(resource), shutdown_on_exit=False, id_generator=recorder)
    tracing.add_span_processor(recorder)
    ledger = Ledger.open("sqlite:///:memory:", clock=lambda: recorder.now, registry=registry)
    tenants = {"acme": 40, "globex": 15, "initech": 8} if workload.run_tokens else {}
    for name, dollars in tenants.items():
        ledger.set_limit(name, usd=dollars)

    def budgeter_with(changes: dict[str, Any]) -> Budgeter:
        return Budgeter(workload.policy(changes), tracer_provider=tracing, registry=registry, ledger=ledger)

    usual = budgeter_with({})
    by_fault = [(fault, budgeter_with(fault.policy)) for fault in workload.faults if fault.policy]

    recorder.now = start
    sent = 0
    number = 0
    while sent < workload.requests:
        recorder.now = max(recorder.now, start + seconds * (BURSTS * sent // workload.requests) / BURSTS)
        number += 1
        conversation = f"{workload.service}-{seed}-{number}"
        turns = list[int]()
        run = RunBudget(workload.run_tokens, id=conversation) if workload.run_tokens else None
        tenant = rng.choices(list(tenants), (5, 3, 2))[0] if tenants else None
        for _ in range(min(rng.randint(3, 12), workload.requests - sent)):
            elapsed = sent / workload.requests
            due = [fault for fault in workload.faults if fault.start <= elapsed < fault.end]
            current = [fault for fault in due if rng.random() < fault.share]
            budgeter = next((changed for fault, changed in by_fault if fault in current), usual)
            active = {fault.kind: fault for fault in current if not fault.policy}
            active |= {kind: Fault(kind) for kind in MISHAPS if rng.random() < workload.mishaps}
            sent += 1
            recorder.now += (
                provider.lifetime * rng.uniform(4 / 3, 3) if "cache_expiry" in active else rng.uniform(4, 30)
            )
            turns.append(rng.randint(20, 160))
            with suppress(LanescopeError):
                offered = offer(workload, rng, conversation, turns, set(active))
                context = budgeter.allocate(offered, conversation=conversation)
                budget = RunBudget(1, id=conversation) if "budget_exhaustion" in active else run
                call = context.call(
                    provider=workload.provider, model=workload.model, run=budget, tenant=tenant
                )
                with call:
                    if "cancelled" not in active:
                        call.record(provider.answer(context, recorder.now, active))
                if rng.random() < 0.25:
                    call.score(rng.random() < _approval(context), name="thumbs_up")
            turns.append(rng.randint(80, 400))
            yield from recorder.spans
            recorder.spans.clear()


def _approval(context: Context) -> float:
    """The chance of a thumbs up, which grows with the share of the evidence that was sent."""
    evidence = context.manifest.lanes["evidence"]
    return 0.55 + 0.35 * evidence.selected_tokens / evidence.offered_tokens

"""Takes the spans of a simulated service from the real SDK."""

from random import Random

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from lanescope.telemetry.records import SIMULATED
from lanescope_collector.ingest.spans import Span

CALL_DURATION_NS = 1_500_000_000
OTHER_DURATION_NS = 200_000


class SimulatedTracing(SpanProcessor, IdGenerator):
    """Collects finished spans, and gives them seeded ids and the simulated time."""

    def __init__(self, rng: Random, service: str) -> None:
        self._rng = rng
        self._resource: dict[str, str | bool] = {"service.name": service, SIMULATED: True}
        self.now = 0.0
        self.spans: list[Span] = []
        self.tracing = TracerProvider(
            ALWAYS_ON, Resource(self._resource), shutdown_on_exit=False, id_generator=self
        )
        self.tracing.add_span_processor(self)

    def generate_span_id(self) -> int:
        return self._rng.getrandbits(64)

    def generate_trace_id(self) -> int:
        return self._rng.getrandbits(128)

    def on_end(self, span: ReadableSpan) -> None:
        start = round(self.now * 1e9)
        duration = CALL_DURATION_NS if span.name == "lanescope.call" else OTHER_DURATION_NS
        self.now += 0.002
        self.spans.append(
            Span(
                trace_id=f"{span.context.trace_id:032x}",
                span_id=f"{span.context.span_id:016x}",
                parent_span_id=f"{span.parent.span_id:016x}" if span.parent else None,
                name=span.name,
                start_ns=start,
                end_ns=start + duration,
                attributes=dict(span.attributes or {}),
                resource=self._resource,
            )
        )

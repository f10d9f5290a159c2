"""One call that sends spans to a collector, for applications with no OpenTelemetry set-up of their own."""

from typing import TYPE_CHECKING

from opentelemetry import trace

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider


def export_to_collector(
    endpoint: str = "http://127.0.0.1:4318", *, service: str | None = None, token: str | None = None
) -> "TracerProvider":
    """Send spans to `endpoint` from a background thread.

    It adds an exporter to the global tracer provider, and makes that provider, named `service`, if there is none.
    """
    # Imported here: the SDK and protobuf would double the time of `import lanescope`.
    from opentelemetry.exporter.otlp.proto.http import Compression
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = trace.get_tracer_provider()
    if not isinstance(provider, TracerProvider):
        provider = TracerProvider(resource=Resource.create({"service.name": service} if service else {}))
        trace.set_tracer_provider(provider)
    exporter = OTLPSpanExporter(
        endpoint.rstrip("/").removesuffix("/v1/traces") + "/v1/traces",
        headers={"Authorization": f"Bearer {token}"} if token else None,
        compression=Compression.Gzip,
    )
    provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=8192, schedule_delay_millis=1000))
    return provider

"""One call that sends spans to a collector, for applications with no OpenTelemetry set-up of their own."""

from typing import TYPE_CHECKING

from opentelemetry import trace

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider


def export_to_collector(
    endpoint: str = "http://127.0.0.1:4318", *, service: str | None = None, token: str | None = None
) -> "TracerProvider":
    """Send spans to `endpoint` from a background thread.

    It adds an exporter to the global tracer provider. If there is no such provider, it creates one for `service`.
    """
    # These are imported here because the SDK and protobuf would double the time of `import lanescope`.
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider

    from lanescope.telemetry.sender import Sender, otlp_exporter

    provider = trace.get_tracer_provider()
    if not isinstance(provider, TracerProvider):
        attributes = {"service.name": service} if service else {}
        provider = TracerProvider(resource=Resource.create(attributes))
        trace.set_tracer_provider(provider)
    provider.add_span_processor(Sender(lambda: otlp_exporter(endpoint, token)))
    return provider

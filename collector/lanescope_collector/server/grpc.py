"""OTLP/gRPC. The logs and metrics services answer UNIMPLEMENTED, which exporters do not retry."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from google.protobuf.any_pb2 import Any as Packed
from google.protobuf.duration_pb2 import Duration
from google.rpc import code_pb2
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status

from lanescope.errors import LanescopeError
from lanescope_collector.ingest.compression import MAX_BODY_BYTES, TooLarge
from lanescope_collector.ingest.spans import Malformed
from lanescope_collector.server.access import Access
from lanescope_collector.server.intake import RETRY_SECONDS, Intake
from lanescope_collector.server.monitoring import Monitoring
from lanescope_collector.server.writer import Unavailable

SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"


def create_server(intake: Intake, monitoring: Monitoring, access: Access, port: int) -> grpc.Server:
    """Return a gRPC server that is bound to the port, but not yet started."""

    def export(body: bytes, context: grpc.ServicerContext) -> bytes:
        if not access.authorizes(dict(context.invocation_metadata()).get("authorization")):
            monitoring.requests.labels("unauthorized").inc()
            context.abort(
                grpc.StatusCode.UNAUTHENTICATED, "send the collector's token as `authorization: Bearer TOKEN`"
            )
        try:
            response = intake.export(body, is_json=False)
        except Malformed as problem:
            if isinstance(problem, TooLarge):
                monitoring.requests.labels("too_large").inc()
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(problem))
            else:
                monitoring.requests.labels("invalid").inc()
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(problem))
        except Unavailable as problem:
            monitoring.requests.labels("unavailable").inc()
            retry = Packed()
            retry.Pack(RetryInfo(retry_delay=Duration(seconds=RETRY_SECONDS)))
            status = Status(code=code_pb2.UNAVAILABLE, message=str(problem), details=[retry])
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
            context.abort(grpc.StatusCode.UNAVAILABLE, str(problem))
        monitoring.requests.labels("ok").inc()
        return bytes(response.SerializeToString())

    handler = grpc.method_handlers_generic_handler(
        SERVICE, {"Export": grpc.unary_unary_rpc_method_handler(export)}
    )
    # With port reuse, a second collector would silently share the port.
    options = [("grpc.max_receive_message_length", MAX_BODY_BYTES), ("grpc.so_reuseport", 0)]
    server = grpc.server(ThreadPoolExecutor(max_workers=16), [handler], options=options)
    try:
        if access.certificate and access.key:
            credentials = grpc.ssl_server_credentials(
                [(access.key.read_bytes(), access.certificate.read_bytes())]
            )
            server.add_secure_port(access.address(port), credentials)
        else:
            server.add_insecure_port(access.address(port))
    except RuntimeError:
        raise LanescopeError(
            "port_unavailable", f"cannot listen on {access.address(port)}. Change --grpc-port."
        ) from None
    return server

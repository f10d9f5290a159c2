"""OTLP/HTTP, /healthz and /metrics."""

from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message
from google.rpc import code_pb2
from google.rpc.status_pb2 import Status
from msgspec import Struct
from prometheus_client.exposition import choose_encoder
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from lanescope.errors import LanescopeError
from lanescope_collector.ingest.compression import ENCODINGS, MAX_BODY_BYTES, TooLarge
from lanescope_collector.ingest.spans import Malformed
from lanescope_collector.server.access import Access, SameOriginOnly
from lanescope_collector.server.intake import RETRY_SECONDS, Intake
from lanescope_collector.server.monitoring import Monitoring
from lanescope_collector.server.writer import Unavailable
from lanescope_collector.store.store import Store

PROTOBUF = "application/x-protobuf"
JSON = "application/json"


class _Failure(Struct, frozen=True):
    """How a request that fails with a given HTTP status is counted and answered."""

    outcome: str
    rpc_code: int
    headers: dict[str, str] = {}


_FAILURES = {
    400: _Failure("invalid", code_pb2.INVALID_ARGUMENT),
    401: _Failure("unauthorized", code_pb2.UNAUTHENTICATED, {"WWW-Authenticate": "Bearer"}),
    413: _Failure("too_large", code_pb2.RESOURCE_EXHAUSTED),
    415: _Failure("invalid", code_pb2.INVALID_ARGUMENT),
    503: _Failure("unavailable", code_pb2.UNAVAILABLE, {"Retry-After": str(RETRY_SECONDS)}),
}


def create_app(store: Store, intake: Intake, monitoring: Monitoring, access: Access) -> ASGIApp:
    def fail(request: Request, status: int, message: str) -> Response:
        failure = _FAILURES[status]
        monitoring.requests.labels(failure.outcome).inc()
        return _reply(request, Status(code=failure.rpc_code, message=message), status, failure.headers)

    async def traces(request: Request) -> Response:
        encoding = request.headers.get("content-encoding", "").strip().lower() or "identity"
        if not access.authorizes(request.headers.get("authorization")):
            return fail(request, 401, "send the collector's token as `Authorization: Bearer TOKEN`")
        if _media_type(request) not in (PROTOBUF, JSON) or encoding not in ENCODINGS:
            return fail(request, 415, f"send {PROTOBUF} or {JSON}, plain or in gzip, deflate or zstd")
        try:
            body = await _read_body(request, intake)
            is_json = _media_type(request) == JSON
            response = await run_in_threadpool(intake.export, body, is_json=is_json, encoding=encoding)
        except Malformed as problem:
            return fail(request, 413 if isinstance(problem, TooLarge) else 400, str(problem))
        except (Unavailable, ClientDisconnect) as problem:
            return fail(request, 503, str(problem))
        monitoring.requests.labels("ok").inc()
        return _reply(request, response)

    async def other_signal(request: Request) -> Response:
        # Exporters do not retry a 404, and a 200 would claim that the data was kept.
        return _reply(
            request, Status(code=code_pb2.UNIMPLEMENTED, message="lanescope stores only traces"), 404
        )

    def health(request: Request) -> Response:
        if names := monitoring.fault_names:
            return PlainTextResponse("\n".join(["store_damaged", *names]), 503)
        try:
            store.check_room()
            if intake.writer.problem:
                # A load balancer sends an unhealthy collector no traffic, so no commit would show a recovery.
                with store.storage_errors():
                    store.spans.snapshot()
        except LanescopeError as error:
            return PlainTextResponse(error.code, 503)
        return PlainTextResponse("ok")

    def metrics(request: Request) -> Response:
        if not access.authorizes(request.headers.get("authorization")):
            return PlainTextResponse("unauthorized", 401, {"WWW-Authenticate": "Bearer"})
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(monitoring.registry), headers={"Content-Type": content_type})

    routes = [
        Route("/v1/traces", traces, methods=["POST"]),
        Route("/healthz", health),
        Route("/metrics", metrics),
    ]
    routes += [Route(f"/v1/{signal}", other_signal, methods=["POST"]) for signal in ("logs", "metrics")]
    return SameOriginOnly(Starlette(routes=routes), access)


async def _read_body(request: Request, intake: Intake) -> bytes:
    """Return the request's body. While it arrives, its bytes count against the intake's memory limit."""
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise TooLarge
    chunks = []
    size = 0
    try:
        async for chunk in request.stream():
            if size + len(chunk) > MAX_BODY_BYTES:
                raise TooLarge
            intake.reserve(len(chunk))
            size += len(chunk)
            chunks.append(chunk)
    finally:
        intake.reserve(-size)
    return b"".join(chunks)


def _media_type(request: Request) -> str:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower()


def _reply(
    request: Request, message: Message, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    """Return the message in the request's own encoding, JSON or protobuf."""
    if _media_type(request) == JSON:
        return Response(MessageToJson(message, indent=None), status, headers, JSON)
    return Response(message.SerializeToString(), status, headers, PROTOBUF)

"""A steady stream of new simulated spans to a collector, and the memory of the processes that take it."""

import os
import random
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.traffic import bodies
from tests.servers import family
from tests.traces import post

HEADERS = {"Content-Type": "application/x-protobuf"}
BATCH = 512


def renewed(body: bytes, longest_call_seconds: float = 0) -> bytes:
    """The same spans under new ids, ending now. Each call took a random time, and so arrives out of order."""
    message = ExportTraceServiceRequest.FromString(body)
    salt = random.getrandbits(64)
    spans = [span for group in message.resource_spans for scope in group.scope_spans for span in scope.spans]
    shift = time.time_ns() - spans[-1].start_time_unix_nano

    def salted(name: bytes) -> bytes:
        return name and (int.from_bytes(name) ^ salt).to_bytes(len(name))

    for span in spans:
        if span.name == "lanescope.allocate":
            duration_ns = round(1e9 * random.uniform(0, longest_call_seconds))
            span.end_time_unix_nano -= duration_ns
        span.start_time_unix_nano -= duration_ns
        span.trace_id, span.span_id, span.parent_span_id = map(
            salted, (span.trace_id, span.span_id, span.parent_span_id)
        )
        span.start_time_unix_nano += shift
        span.end_time_unix_nano += shift
        for attribute in span.attributes if span.name == "lanescope.call" else ():
            if attribute.key == "lanescope.allocation_id":
                attribute.value.string_value = salted(bytes.fromhex(attribute.value.string_value)).hex()
    return message.SerializeToString()


@contextmanager
def sending(
    url: str, spans_a_second: float, senders: int = 1, longest_call_seconds: float = 0
) -> Iterator[list[float]]:
    """Gives a growing list of the seconds that each batch took to be acknowledged."""
    prepared = list(bodies(8, spans=BATCH))
    stop = threading.Event()
    waits = []

    def send() -> None:
        due = time.perf_counter()
        for body in cycle(prepared):
            body = renewed(body, longest_call_seconds)
            sent = time.perf_counter()
            assert post(f"{url}/v1/traces", body, HEADERS)[0] == 200
            waits.append(time.perf_counter() - sent)
            due += senders * BATCH / spans_a_second
            if stop.wait(max(0, due - time.perf_counter())):
                return

    threads = [threading.Thread(target=send) for _ in range(senders)]
    for thread in threads:
        thread.start()
    try:
        yield waits
        assert all(thread.is_alive() for thread in threads), "a batch was refused"
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def megabytes(pid: int, field: str = "VmHWM") -> float:
    """Of a process and those that it started. VmHWM is each one's peak, and VmRSS the present."""
    statuses = (Path(f"/proc/{each}/status").read_text() for each in family(pid))
    return sum(int(size) for status in statuses for size in re.findall(rf"{field}:\s+(\d+)", status)) / 1024


def cpu_seconds(pid: int) -> float:
    """Of a process and those that it started."""
    ticks = 0
    for each in family(pid):
        fields = Path(f"/proc/{each}/stat").read_text().rpartition(")")[2].split()
        user, system = fields[11:13]
        ticks += int(user) + int(system)
    return ticks / os.sysconf("SC_CLK_TCK")

"""Real programs, started on loopback and stopped by their process id."""

import itertools
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

LANESCOPE = [sys.executable, "-m", "lanescope_cli"]


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not available")


def need(program):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return shutil.which(program, path=path) or missing(program)


def _own_ports():
    """This worker's ports. They lie below those that the system hands out, so no other socket is given one."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    first = 12_000 + 500 * worker
    ports = list(range(first, first + 500))
    # Two runs on one machine would otherwise ask for the same ports at the same time.
    random.SystemRandom().shuffle(ports)
    return ports


_PORTS = itertools.cycle(_own_ports())


def free_port():
    """A port that stays free until a program of this test takes it."""
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def eventually(check, seconds=60):
    deadline = time.monotonic() + seconds
    while True:
        try:
            if result := check():
                return result
        except OSError:
            pass
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


@contextmanager
def running(command, *ports, **options):
    def listening(port):
        assert process.poll() is None, f"{command[0]} exited"
        socket.create_connection(("127.0.0.1", port), 1).close()
        return True

    process = subprocess.Popen(command, **options)
    try:
        for port in ports:
            eventually(lambda port=port: listening(port), 120)
        yield process
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()


@contextmanager
def serving(store, *flags, ui=False, command="serve", http=None, program=LANESCOPE, **options):
    http = http or free_port()
    grpc = free_port()
    page = free_port()
    ports = [
        "--http-port",
        str(http),
        "--grpc-port",
        str(grpc),
        *(["--ui-port", str(page)] if ui else ["--no-ui"]),
    ]
    with running(
        [*program, command, "--store", str(store), *ports, *flags], http, *[page] * ui, **options
    ) as process:
        yield SimpleNamespace(
            process=process,
            url=f"http://127.0.0.1:{http}",
            grpc=f"127.0.0.1:{grpc}",
            ui=f"http://127.0.0.1:{page}",
        )


def family(pid):
    """A process, and all that descend from it."""
    children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()
    return [pid, *(each for child in children for each in family(int(child)))]


def certificate(folder):
    """A self-signed one for loopback, and its key."""
    cert = folder / "cert.pem"
    key = folder / "key.pem"
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1,DNS:localhost"]
    command = [need("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", *subject]
    subprocess.run([*command, "-keyout", key, "-out", cert], check=True, capture_output=True)
    return cert, key

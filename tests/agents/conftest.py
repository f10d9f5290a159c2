import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.agents.provider import provider
from tests.servers import serving
from tests.traces import Filled


class Collector:
    """A running collector, and agents that send to it."""

    def __init__(self, filled, server):
        self.filled = filled
        self.url = server.url

    def run(self, name, command=None, words=700, **behaviour):
        """Returns the input that the model server counted on each call."""
        command = command or [sys.executable, Path(__file__).with_name("programs.py"), name]
        with provider(**behaviour) as server:
            environment = {"PATH": os.environ["PATH"], "WORDS": str(words)}
            ran = subprocess.run(
                [*command, server.url, f"{self.url}/v1/traces"], env=environment, capture_output=True
            )
        assert ran.returncode == 0, ran.stderr.decode()[-2000:]
        return server.counts


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    filled = Filled(tmp_path_factory.mktemp("store"))
    with serving(filled.path) as server:
        yield Collector(filled, server)

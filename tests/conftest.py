import os
import shutil
import subprocess

import pytest
import redis
from click.testing import CliRunner
from filelock import FileLock
from hypothesis import HealthCheck, settings
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry

from lanescope import Budgeter, LanescopeError
from lanescope.counters import HuggingFaceCounter
from lanescope_cli.demo.samples import fill
from lanescope_cli.main import main
from lanescope_collector import connect
from lanescope_collector.garbage import reduce_gc_frequency
from lanescope_collector.local_time import set_zone
from lanescope_collector.store.store import Store
from tests.builders import reference
from tests.servers import free_port, missing, need, running
from tests.traces import Filled

# No test may read the logs of the machine that it runs on, or depend on its time zone.
os.environ |= dict.fromkeys(("CLAUDE_CONFIG_DIR", "CODEX_HOME", "PI_CODING_AGENT_DIR"), os.devnull)
set_zone("UTC")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=80,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    reduce_gc_frequency()  # Or Streamlit would scan every imported module after each page.


class App:
    """An application with the real SDK and a registry of its own."""

    def __init__(self, **options):
        self.exporter = InMemorySpanExporter()
        self.registry = CollectorRegistry()
        self.provider = TracerProvider(resource=Resource({"service.name": "app"}), **options)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))

    def budgeter(self, policy, **options):
        return Budgeter(policy, tracer_provider=self.provider, registry=self.registry, **options)

    def spans(self):
        return self.exporter.get_finished_spans()


@pytest.fixture
def app():
    return App()


@pytest.fixture(scope="session")
def base_url():
    url = os.environ.get("LANESCOPE_TEST_BASE_URL") or missing("a model server at LANESCOPE_TEST_BASE_URL")
    return url.rstrip("/").removesuffix("/v1")


@pytest.fixture(scope="session")
def tokenizer():
    try:
        return HuggingFaceCounter("HuggingFaceTB/SmolLM2-135M-Instruct")
    except LanescopeError:
        missing("the SmolLM2 tokenizer")


@pytest.fixture(scope="session")
def make_filled(tmp_path_factory):
    """To copy an empty store is quicker than to make one."""
    empty = made_once(tmp_path_factory, "empty", lambda path: Store(path, create=True))
    return lambda: Filled(shutil.copytree(empty, tmp_path_factory.mktemp("store"), dirs_exist_ok=True))


@pytest.fixture
def filled(make_filled):
    return make_filled()


def made_once(tmp_path_factory, name, make):
    """A store that all of a run's workers share."""
    base = tmp_path_factory.getbasetemp()
    path = (base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / name
    with FileLock(f"{path}.lock"):
        if not path.exists():
            make(path)
    return path


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """A reader of the demo's store."""
    return connect(made_once(tmp_path_factory, "demo", lambda path: fill(Store(path, create=True))))


@pytest.fixture(scope="session")
def real_logs(tmp_path_factory):
    """A store of real agents' logs."""

    def ingest(path):
        assert CliRunner().invoke(main, ["ingest", str(logs), "--store", str(path)]).exit_code == 0

    logs = reference("agent_logs")
    return Filled(made_once(tmp_path_factory, "logs", ingest))


@pytest.fixture(scope="module")
def redis_url(tmp_path_factory):
    port = free_port()
    command = [need("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with running(command, port, cwd=tmp_path_factory.mktemp("redis"), stdout=subprocess.DEVNULL):
        yield f"redis://127.0.0.1:{port}/0"


@pytest.fixture(params=["sqlite", "redis"])
def ledger_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/spend.db"
    address = request.getfixturevalue("redis_url")
    redis.Redis.from_url(address).flushdb()
    return address

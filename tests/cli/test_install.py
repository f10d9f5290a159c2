import os
import subprocess
import sys
import zipfile

import pytest

from tests.builders import ROOT
from tests.servers import free_port, need, running
from tests.traces import Filled, fetch


def install(tmp_path, project):
    """Builds a wheel, and installs it in an empty environment outside the checkout."""
    uv = need("uv")
    subprocess.run([uv, "build", "-q", "--wheel", "--out-dir", tmp_path, project], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([uv, "venv", "-q", "--python", sys.executable, tmp_path / "env"], check=True)
    pinned = ["--constraint", ROOT / "constraints.txt"]
    subprocess.run([uv, "pip", "install", "-q", "--python", tmp_path / "env", *pinned, wheel], check=True)
    assert "lanescope/py.typed" in zipfile.ZipFile(wheel).namelist()
    return tmp_path / "env/bin"


pytestmark = pytest.mark.skipif(not os.environ.get("CI"), reason="builds whole environments; set CI=true")


def test_the_wheel_holds_the_demo_and_the_grafana_files(tmp_path):
    lanescope, ports = install(tmp_path, ROOT) / "lanescope", [free_port() for _ in range(3)]
    flags = [f"--{name}-port={port}" for name, port in zip(("http", "grpc", "ui"), ports, strict=True)]
    with running([lanescope, "demo", *flags], *ports, cwd=tmp_path):
        assert fetch(f"http://127.0.0.1:{ports[2]}")[0] == 200
    assert Filled(tmp_path / "lanescope-demo").one("SELECT count(*) FROM calls WHERE NOT simulated") == 320
    subprocess.run([lanescope, "grafana", "out"], cwd=tmp_path, check=True)
    subprocess.run(
        [need("promtool"), "check", "config", tmp_path / "out/prometheus/prometheus.yml"], check=True
    )
    assert (tmp_path / "out/grafana/dashboards/lanescope.json").exists()


def test_the_allocator_installs_without_the_heavy_parts(tmp_path):
    script = "import importlib.util as u, lanescope.spend;"
    script += "print([n for n in ('duckdb', 'pyarrow', 'streamlit') if u.find_spec(n)])"
    assert (
        subprocess.check_output(
            [install(tmp_path, ROOT / "allocator") / "python", "-c", script], cwd=tmp_path
        )
        == b"[]\n"
    )

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from tests.builders import ROOT
from tests.servers import free_port, missing, need, running
from tests.traces import Filled, fetch

PINNED = ["--constraint", ROOT / "constraints.txt"]
slow = pytest.mark.skipif(not os.environ.get("CI"), reason="builds whole environments; set CI=true")


def run(*command, **options):
    subprocess.run(command, check=True, **options)


def wheel_of(project, folder):
    run(need("uv"), "build", "-q", "--wheel", "--out-dir", folder, project)
    (wheel,) = folder.glob("*.whl")
    assert {"lanescope/py.typed", "lanescope/models/models.toml"} <= set(zipfile.ZipFile(wheel).namelist())
    return wheel


def git_url(folder):
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "node_modules", "tests"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
        run("git", *arguments, cwd=folder)
    return f"git+{folder.as_uri()}"


def environment(folder, python, *requirements):
    run(need("uv"), "venv", "-q", "--python", python, folder)
    run(need("uv"), "pip", "install", "-q", "--python", folder, *PINNED, *requirements)
    return folder / "bin"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """An environment outside the checkout, with pip and the dependencies."""
    return environment(tmp_path_factory.mktemp("env"), sys.executable, "pip", "-r", ROOT / "pyproject.toml")


@pytest.fixture(scope="module")
def installed():
    return set()


@slow
@pytest.mark.parametrize(
    ("installer", "source"),
    [
        ("uv", "wheel"),
        ("pip", "git"),
        pytest.param("pip", "wheel", marks=pytest.mark.long),
        pytest.param("uv", "git", marks=pytest.mark.long),
    ],
)
def test_an_installed_package_holds_the_demo_and_the_grafana_files(
    programs, installed, tmp_path, installer, source
):
    package = wheel_of(ROOT, tmp_path) if source == "wheel" else git_url(tmp_path / "repository")
    python = ["--python", programs / "python"]
    lanescope = programs / "lanescope"
    run(need("uv"), "pip", "uninstall", "-q", *python, "lanescope")
    run(
        *([need("uv"), "pip", "install", *python] if installer == "uv" else [programs / "pip", "install"]),
        "-q",
        package,
    )
    (packages,) = programs.parent.glob("lib/*/site-packages")
    files = {
        path.relative_to(packages) for path in packages.glob("lanescope*/**/*.*") if "-info" not in str(path)
    }
    files = {path for path in files if "__pycache__" not in path.parts}
    # Every way of installing gives the same files, so the demo needs starting only once.
    if not installed:
        installed.update(files)
        ports = [free_port() for _ in range(3)]
        flags = [f"--{name}-port={port}" for name, port in zip(("http", "grpc", "ui"), ports, strict=True)]
        with running([lanescope, "demo", *flags], *ports, cwd=tmp_path):
            assert fetch(f"http://127.0.0.1:{ports[2]}")[0] == 200
        assert (
            Filled(tmp_path / "lanescope-demo").one("SELECT count(*) FROM calls WHERE NOT simulated") == 320
        )
    assert files == installed
    run(lanescope, "grafana", "out", cwd=tmp_path)
    run(need("promtool"), "check", "config", tmp_path / "out/prometheus/prometheus.yml")
    assert (tmp_path / "out/grafana/dashboards/lanescope.json").exists()


@slow
def test_the_allocator_installs_without_the_heavy_parts(tmp_path):
    python = environment(tmp_path / "env", sys.executable, wheel_of(ROOT / "allocator", tmp_path)) / "python"
    script = "import importlib.util as u, lanescope.spend;"
    script += "print([n for n in ('duckdb', 'pyarrow', 'streamlit') if u.find_spec(n)])"
    assert subprocess.check_output([python, "-c", script], cwd=tmp_path) == b"[]\n"


@slow
def test_the_newest_python_selects_the_same_and_opens_the_same_files(tmp_path):
    newest = os.environ.get("LANESCOPE_TEST_NEWEST_PYTHON") or missing("LANESCOPE_TEST_NEWEST_PYTHON")
    python = environment(tmp_path / "env", newest, "--editable", f"{ROOT}[dev]") / "python"
    tests = [
        "tests/allocator/test_selection.py",
        "tests/allocator/test_fit.py",
        "tests/compatibility/test_promises.py",
    ]
    run(python, "-m", "pytest", "-q", *tests, cwd=ROOT)


@pytest.mark.parametrize("folder", [ROOT, ROOT / "allocator"], ids=["lanescope", "allocator"])
def test_each_lower_bound_is_the_version_that_is_tested(folder):
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    extras = [
        each for name, group in project["optional-dependencies"].items() if name != "dev" for each in group
    ]
    pins = set(re.findall(r"^\S+", (ROOT / "constraints.txt").read_text(), re.MULTILINE))
    bounds = {each for each in project["dependencies"] + extras if not each.startswith("lanescope")}
    assert {bound.replace(">=", "==") for bound in bounds} - pins == set()

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.conftest import made_once
from tests.servers import need


@pytest.fixture(scope="session")
def node_programs(tmp_path_factory):
    """The folder `node`, with its SDKs installed."""
    npm = need("npm")

    def install(folder):
        shutil.copytree(Path(__file__).with_name("node"), folder)
        subprocess.run(
            [npm, "install", "--no-audit", "--no-fund"], cwd=folder, check=True, capture_output=True
        )

    return made_once(tmp_path_factory, "node", install)

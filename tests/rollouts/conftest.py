import pytest
from click.testing import CliRunner

from lanescope.rollouts import following
from lanescope_cli.main import main
from lanescope_collector.analysis.whatif.policy_text import to_toml
from tests.builders import starter

MODEL = "gpt-5-mini"
TIGHT = {"conversation": {"max_tokens": 1500, "eviction_step": 0}}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder. It has a roomy policy, v1, and a tight one, v2."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(following, "POLL_SECONDS", 0.02)
    (tmp_path / "v1.toml").write_text(to_toml(starter(MODEL, release="v1")))
    (tmp_path / "v2.toml").write_text(to_toml(starter(MODEL, release="v2", lanes=TIGHT)))
    return tmp_path


@pytest.fixture
def run(folder, filled):
    def invoke(*arguments, status=0):
        result = CliRunner().invoke(main, arguments, env={"LANESCOPE_STORE": str(filled.path)})
        assert result.exit_code == status, result.output
        return result

    return invoke

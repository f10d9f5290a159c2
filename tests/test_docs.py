import re
import subprocess
import sys

import pytest

from docs.reference.generate import pages
from tests.builders import ROOT
from tests.servers import LANESCOPE

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
# What the examples take as given: the application's own client, model and messages.
GIVEN = """
import sys, openai, lanescope
lanescope.export_to_collector = lambda *_, **__: None  # The default port may belong to someone else.
client, model = openai.OpenAI(base_url=sys.argv[1] + "/v1", api_key="none"), "smollm2-135m-instruct"
messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When will my parcel come?"}]
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def test_the_reference_is_current():
    assert {
        name: (ROOT / "docs/reference" / name).read_text(encoding="utf-8") for name in pages()
    } == pages(), "run scripts/generate"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_queries_run(page, demo):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
    for query in blocks(page, "sql"):
        assert demo.rows(query), query


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_python_examples_run(page, base_url, tmp_path, demo):
    starter = subprocess.check_output(
        [*LANESCOPE, "init", "--model", "small", "--window", "2048", "--output", "-"], text=True
    )
    (tmp_path / "policy.toml").write_text(starter.replace("output = 256", "output = 8"))
    (tmp_path / "lanescope-store").symlink_to(demo.store.location.uri)
    script = GIVEN + "\n".join(blocks(page, "python"))
    result = subprocess.run(
        [sys.executable, "-c", script, base_url], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr

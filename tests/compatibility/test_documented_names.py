"""Every name that the user docs show exists. Those are the names that a release promises to keep.

The reference pages are generated from the code, so a view, column, metric or key that goes away shows in their diff.
"""

import inspect
import re
from importlib import import_module

import click
import pytest

import lanescope
from lanescope import counters, spend
from lanescope_cli.main import main
from lanescope_collector import analysis
from tests.builders import ROOT

# These two describe the code and its benchmarks, and promise nothing.
NOT_FOR_USERS = ("architecture.md", "benchmarks.md")
PAGES = [
    ROOT / "README.md",
    *(page for page in sorted(ROOT.glob("docs/*.md")) if page.name not in NOT_FOR_USERS),
]
# What the examples' variables hold.
VARIABLES = {
    "analysis": analysis,
    "budgeter": lanescope.Budgeter,
    "call": lanescope.Call,
    "context": lanescope.Context,
    "ledger": spend.Ledger,
}
EXPORTED = {name: getattr(module, name) for module in (lanescope, counters, spend) for name in module.__all__}


def code_in(page):
    """Each code span, and each line of a code block."""
    text = page.read_text(encoding="utf-8")
    blocks = re.findall(r"```\w*\n(.*?)```", text, re.DOTALL)
    spans = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    return spans + [line for block in blocks for line in block.replace("\\\n", " ").splitlines()]


def member(owner, name):
    assert hasattr(owner, name) or name in inspect.get_annotations(owner), f"{owner.__name__}.{name}"
    return getattr(owner, name, None)


def test_the_commands_and_their_flags_exist():
    lines = [line for page in PAGES for line in code_in(page) if re.match(r"(\$ )?lanescope [a-z]", line)]
    assert len(lines) > 50
    for line in lines:
        words = re.split(r" -- | #", line)[0].removeprefix("$ ").split()[1:]
        command = main
        while isinstance(command, click.Group) and words:
            assert words[0] in command.commands, line
            command = command.commands[words.pop(0)]
        flags = {flag for parameter in command.params for flag in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= flags, line


def test_the_imports_work():
    sources = [*PAGES, *ROOT.glob("examples/**/*.py")]
    text = "\n".join(source.read_text(encoding="utf-8") for source in sources)
    imports = re.findall(r"from (lanescope[\w.]*) import ([\w, ]+)", text)
    assert imports
    for module, names in imports:
        for name in names.split(","):
            assert hasattr(import_module(module), name.strip()) or import_module(f"{module}.{name.strip()}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_python_names_and_their_keywords_exist(page):
    owners = VARIABLES | EXPORTED | {"fit": lanescope.Budgeter.fit}
    uses = re.compile(rf"(?<![\w./-])({'|'.join(owners)})(?:\.(\w+))?(?:\(([^()]*))?")
    for line in code_in(page):
        for owner, name, arguments in uses.findall(line.partition("  #")[0]):
            used = member(owners[owner], name) if name else owners[owner]
            keywords = set(re.findall(r"(\w+)=", arguments))
            if not keywords:
                continue
            parameters = inspect.signature(used).parameters.values()
            takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
            assert takes_any or keywords <= {parameter.name for parameter in parameters}, line

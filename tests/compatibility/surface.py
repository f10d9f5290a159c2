"""Lists every public name: python -m tests.compatibility.surface > tests/compatibility/surface.txt"""

import inspect
from importlib import import_module

import click

from docs.reference.generate import view_columns
from lanescope.telemetry import metrics, records
from lanescope_cli.main import main
from lanescope_collector.analysis.findings.finding import Finding
from lanescope_collector.analysis.findings.kinds import kinds
from lanescope_collector.analysis.whatif.results import Replay
from lanescope_collector.analysis.whatif.tally import Tally
from lanescope_collector.server import call_metrics
from lanescope_collector.store.saved import saved_queries

MODULES = (
    "lanescope",
    "lanescope.counters",
    "lanescope.spend",
    "lanescope.langchain",
    "lanescope_collector",
    "lanescope_collector.analysis",
)
MADE_FOR_YOU = {"Call", "Context", "Hold", "BudgetExhausted", "RequiredOverflow"}
PLUMBING = {
    "additive",
    "lag",
    "size_media",
    "count_call",
    "count_result",
    "count_tool",
    "count_media",
    "count_message",
    "count_request",
    "batches",
    "register",
    "snapshot",
    "form",
}


def arguments(prefix, function):
    yield prefix
    yield from (
        f"{prefix}({name})" for name in inspect.signature(function).parameters if name not in ("self", "cls")
    )


def python_names():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            thing = getattr(module, name)
            prefix = f"python {module.__name__}.{name}"
            if not inspect.isclass(thing):
                yield from arguments(prefix, thing)
                continue
            yield from (
                arguments(prefix, thing.__init__)
                if "__init__" in vars(thing) and name not in MADE_FOR_YOU
                else [prefix]
            )
            for member in {*vars(thing), *inspect.get_annotations(thing)} - PLUMBING:
                if not member.startswith("_"):
                    value = getattr(thing, member, None)
                    yield from (
                        arguments(f"{prefix}.{member}", value)
                        if inspect.isroutine(value) and callable(value)
                        else [f"{prefix}.{member}"]
                    )


def command_names(group, prefix):
    for name, command in group.commands.items():
        yield from (f"{prefix} {name} {flag}" for parameter in command.params for flag in parameter.opts)
        if isinstance(command, click.Group):
            yield from command_names(command, f"{prefix} {name}")


def surface():
    return {
        *python_names(),
        *command_names(main, "command"),
        *(
            f"view {view}.{column} {kind}"
            for view, columns in view_columns().items()
            for column, kind in columns
        ),
        *(
            f"span {name} {field}"
            for name, kind in records.RECORDS.items()
            for field in kind.__struct_encode_fields__
        ),
        *(
            f"metric lanescope_{name} {label}"
            for name, (_, labels, _) in metrics.FAMILIES.items()
            for label in labels
        ),
        *(
            f"metric lanescope_{name} {label}"
            for name, (_, labels) in call_metrics.FAMILIES.items()
            for label in labels
        ),
        *(f"query {name}" for name in saved_queries()),
        *(f"finding {kind}" for kind in kinds()),
        *(f"finding field {name}" for name in Finding.__struct_fields__),
        *(f"replay field {name}" for name in Replay.__struct_fields__),
        *(f"replay figure {name}" for name in Tally().figures()),
    }


if __name__ == "__main__":
    print("\n".join(sorted(surface())))

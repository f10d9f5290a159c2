"""`compare`: two releases, versions or periods side by side, and gates on their difference."""

import sys
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from lanescope_cli import options
from lanescope_cli.gates import Gate, parse_gate
from lanescope_cli.output import GATE_FAILED, cell, say, show

if TYPE_CHECKING:
    from lanescope_collector import Reader
    from lanescope_collector.analysis.queries import Scope


def comparison_gate(text: str) -> Gate:
    from lanescope_collector.analysis.trends.measures import MEASURES, SCORE_PREFIX

    gate = parse_gate(text)
    if gate.figure not in MEASURES and not gate.figure.startswith(SCORE_PREFIX):
        raise ValueError(f"{gate.figure!r} is not {SCORE_PREFIX}NAME, or one of {', '.join(MEASURES)}.")
    return gate


@click.command()
@click.argument("first", required=False)
@click.argument("second", required=False)
@click.option(
    "--by",
    type=click.Choice(["release", "version"], case_sensitive=False),
    default="release",
    help="What FIRST and SECOND name. Versions are an agent's or a service's, and default to the latest two.",
)
@click.option(
    "--at",
    type=options.moment,
    metavar="WHEN",
    help="Compare the conversations before this time, such as the day that you changed a setting, with those after.",
)
@click.option(
    "--fail-if",
    "gates",
    type=comparison_gate,
    multiple=True,
    metavar="RULE",
    help="Exit with status 3 if this rule is true of SECOND. 'failure_rate>before' is true if the rate is clearly "
    "higher than under FIRST, and 'latency_ms>2000' if the figure is. May be repeated.",
)
@options.output()
@options.scope
@options.reader
def compare(
    reader: "Reader",
    scope: "Scope",
    first: str | None,
    second: str | None,
    by: str,
    at: datetime | None,
    gates: tuple[Gate, ...],
    form: str,
) -> None:
    """Compare the policy releases FIRST and SECOND, two versions of an agent, or two periods.

    It shows scores and every other figure under both, with 95% intervals that stay valid however often you look. The
    unit is the conversation.
    """
    from msgspec.structs import replace

    from lanescope import LanescopeError
    from lanescope_collector.analysis.trends import periods, releases

    names = (first, second) if first and second else None
    notes = [periods.NOT_CONTROLLED]
    if at and not first and by == "release":
        rows = periods.compare_at(reader, at, scope)
        notes.insert(
            0, f"`first` is the conversations that began before {cell(at)}, and `second` those after."
        )
    elif by == "version" and not at and (names or not first):
        rows = periods.compare_versions(reader, names, scope)
    elif names and not at:
        rows = releases.compare(reader, *names, scope)
        notes = [f"warning: {note}" for note in releases.reused_names(reader, replace(scope, releases=names))]
    else:
        raise click.UsageError("give FIRST and SECOND, or --at WHEN, or --by version.")
    show(rows, form)
    for note in notes:
        say(note, err=True)
    outcomes = {gate: [_is_true(gate, row) for row in rows if row["figure"] == gate.figure] for gate in gates}
    if any(True in results for results in outcomes.values()):
        sys.exit(GATE_FAILED)
    for gate, results in outcomes.items():
        if not results or None in results:
            raise LanescopeError("not_found", f"there is too little data to judge {gate.figure}.")


def _is_true(gate: Gate, row: dict[str, Any]) -> bool | None:
    """Return whether the rule is true, and say so if it is. None means that there is too little data."""
    if gate.limit is None:
        if row["clear"] is None:
            return None
        limit = row["first"]
        is_true = row["clear"] and gate.is_crossed(row["second"], limit)
    else:
        if row["second"] is None:
            return None
        limit = gate.limit
        is_true = gate.is_crossed(row["second"], limit)
    if is_true:
        say(f"failed: {gate.figure} is {cell(row['second'])}; the limit is {cell(limit)}.", err=True)
    return bool(is_true)


COMMANDS = (compare,)

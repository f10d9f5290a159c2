"""Commands that try a policy on recorded traffic."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lanescope_cli import options
from lanescope_cli.commands.investigate import risk_option
from lanescope_cli.output import cell, progress, say, show, show_record

if TYPE_CHECKING:
    from lanescope_collector import Reader
    from lanescope_collector.analysis.queries import Scope
    from lanescope_collector.analysis.whatif.run import Replay

_FILE = click.Path(path_type=Path, readable=False)


def threshold(text: str) -> tuple[str, bool, float | None]:
    """FIGURE>LIMIT or FIGURE<LIMIT, where the limit may be `before`."""
    name, sign, limit = text.replace(" ", "").partition(">" if ">" in text else "<")
    try:
        return name, sign == ">", None if limit == "before" else float(limit)
    except ValueError:
        raise ValueError(f"{text!r} is not like 'starved_rate>0.05' or 'utility<before'.") from None


@click.command()
@click.argument("policy", type=_FILE)
@click.option(
    "--fail-if", "gates", type=threshold, multiple=True, metavar="RULE",
    help="Exit 3 if a figure passes a limit: 'new_failures>0', 'starved_rate>0.05', 'utility<before'.",
)  # fmt: skip
@options.output()
@options.scope
@options.reader
def replay(
    reader: "Reader", scope: "Scope", policy: Path, gates: list[tuple[str, bool, float | None]], form: str
) -> None:
    """Run recorded requests again under POLICY, and compare."""
    from lanescope import Policy
    from lanescope_collector import analysis

    rules = Policy.load(policy)
    with progress() as bar:
        task = bar.add_task("Replaying", total=None)
        result = analysis.replay(
            reader,
            rules,
            scope,
            processes=8,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    show_record(result) if form == "json" else _print_replay(result, form)
    after = result.after | {
        "new_failures": result.new_failures,
        "changed": result.changed,
        "coverage": result.replayed / result.requests,
    }
    failed = False
    for name, is_ceiling, limit in gates:
        if name not in after:
            raise click.BadParameter(f"{name!r} is not one of {', '.join(after)}.", param_hint="--fail-if")
        value, limit = after[name], result.before.get(name, 0) if limit is None else limit
        # A gate on a figure that is not known must not pass.
        if value is None or limit is None or (value > limit if is_ceiling else value < limit):
            say(f"failed: {name} is {cell(value)}; the limit is {cell(limit)}.", err=True)
            failed = True
    sys.exit(3 if failed else 0)


def _print_replay(result: "Replay", form: str) -> None:
    figures = [
        {"figure": name, "before": value, "after": result.after[name]}
        for name, value in result.before.items()
    ]
    coverage = f"Replayed {result.replayed:,} of {result.requests:,} requests{' (some simulated)' * result.simulated}"
    say(
        f"{coverage}: {result.changed:,} change, and {result.new_failures:,} newly fail.\n", err=form == "csv"
    )
    show(figures, form)
    if form == "csv":
        return
    changed = [{key: row[key] for key in row if key != "trace_id"} for row in result.most_changed[:5]]
    for rows in (
        result.lanes,
        [row | {key: _few(row[key]) for key in ("gained", "lost")} for row in changed],
    ):
        if rows:
            say()
            show(rows, form)
    say()
    if result.same_policy:
        say(
            f"{result.reproduced:,} of the {result.same_policy:,} requests recorded under this policy gave the same digest."
        )
    if (regret := result.regret)["solved"]:
        say(
            f"The exact solver did better on {regret['share_with_regret']:.0%} of {regret['solved']} sampled requests."
        )
    say(result.unknowns)


def _few(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


@click.command()
@click.option("--policy", type=_FILE, help="The policy to start from. Left out, the latest recorded one.")
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the proposal here, not to stdout.",
)
@click.option(
    "--keep",
    multiple=True,
    metavar="KEY",
    help="Leave this key alone, such as reserves.output or lanes.memory.",
)
@click.option(
    "--max-cost-increase",
    type=float,
    metavar="SHARE",
    help="0.2 lets input cost grow by a fifth; 0 not at all.",
)
@click.option(
    "--cost-weight",
    type=click.FloatRange(0),
    default=0.05,
    help="The share of utility that doubling the cost must buy.",
)
@risk_option
@options.output()
@options.scope
@options.reader
def tune(
    reader: "Reader", scope: "Scope", policy: Path | None, output: Path | None, form: str, **limits: Any
) -> None:
    """Propose a better policy, and test it on later traffic that the search did not see."""
    from contextlib import redirect_stdout

    from lanescope import LanescopeError, Policy
    from lanescope_collector import analysis

    if output and output.exists():
        raise LanescopeError("file_exists", f"{output} exists. Name another file with --output.")
    start = Policy.load(policy) if policy else None
    text = policy.read_text(encoding="utf-8-sig") if policy and policy.suffix.lower() == ".toml" else None
    with progress() as bar:
        bar.add_task("Searching", total=None)
        proposal = analysis.tune(reader, scope, policy=start, text=text, **limits)
    if output and proposal.improved:
        output.write_text(proposal.toml, encoding="utf-8")
    if form == "json":
        show_record(proposal)
        return
    if form == "csv":
        show(proposal.changes, form)
    elif proposal.improved and not output:
        click.echo(proposal.toml)
    with redirect_stdout(sys.stdout if output and form == "table" else sys.stderr):
        say(proposal.message + "\n")
        if proposal.improved:
            show(proposal.changes, "table")
            say("\nOn the later traffic:")
            _print_replay(proposal.holdout, "table")


COMMANDS = (replay, tune)

"""Commands that try a policy on recorded traffic."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lanescope_cli import options
from lanescope_cli.gates import Gate, parse_gate
from lanescope_cli.output import GATE_FAILED, cell, progress, say, show, show_record

if TYPE_CHECKING:
    from lanescope_collector import Reader
    from lanescope_collector.analysis.queries import Scope
    from lanescope_collector.analysis.whatif.from_settings import AgentSettings
    from lanescope_collector.analysis.whatif.results import Replay
    from lanescope_collector.analysis.whatif.search import Proposal

MAX_PROCESSES = 8
MAX_EXAMPLE_ROWS = 5
MAX_NAMES_IN_CELL = 3
MIN_COMPACT_AT = 1000
_LIFETIMES = click.Choice(["5m", "30m", "1h", "12h", "24h"], case_sensitive=False)


def replay_gate(text: str) -> Gate:
    from lanescope_collector.analysis.whatif.tally import Tally

    gate = parse_gate(text)
    known = [*Tally().figures(), "new_failures", "changed", "coverage"]
    if gate.figure not in known:
        raise ValueError(f"{gate.figure!r} is not one of {', '.join(known)}.")
    return gate


@click.command()
@click.argument("policy", type=options.INPUT_FILE, required=False)
@click.option(
    "--compact-at",
    type=click.IntRange(MIN_COMPACT_AT),
    metavar="TOKENS",
    help="In place of a policy: have the agent compact its history at this many tokens.",
)
@click.option(
    "--cache-lifetime",
    type=_LIFETIMES,
    help="In place of a policy: the agent's cache lifetime.",
)
@click.option(
    "--subagent-cache-lifetime",
    type=_LIFETIMES,
    help="The lifetime for its subagents. Defaults to --cache-lifetime.",
)
@click.option(
    "--max-result-tokens",
    type=click.IntRange(1),
    metavar="TOKENS",
    help="In place of a policy: cap each tool result at this many tokens. The saving is an upper bound.",
)
@click.option(
    "--fail-if",
    "gates",
    type=replay_gate,
    multiple=True,
    metavar="RULE",
    help="Exit with status 3 if this rule is true, such as 'new_failures>0', 'revisits>50' or "
    "'input_cost_usd>before'. May be repeated.",
)
@click.option(
    "--must-keep",
    multiple=True,
    metavar="NAME",
    help="Exit with status 3 if an item with this id, kind or tool would be dropped, "
    "cleared or shortened. May be repeated.",
)
@click.option("--conversation", metavar="ID", help="Only this conversation.")
@options.output()
@options.scope
@options.reader
def replay(
    reader: "Reader",
    scope: "Scope",
    policy: Path | None,
    gates: tuple[Gate, ...],
    must_keep: tuple[str, ...],
    conversation: str | None,
    form: str,
    **setting_flags: Any,
) -> None:
    """Replay recorded traffic under POLICY, or under other settings of a coding agent.

    It compares the results with what was recorded. No model is called.
    """
    from lanescope import Policy
    from lanescope_collector import analysis
    from lanescope_collector.analysis.traffic import Traffic
    from lanescope_collector.analysis.whatif.from_settings import AgentSettings

    if bool(policy) == any(setting_flags.values()):
        raise click.UsageError(
            "give either POLICY, or --compact-at, --cache-lifetime or --max-result-tokens."
        )
    if must_keep and not policy:
        raise click.UsageError("--must-keep needs POLICY.")
    setting_flags["subagent_cache_lifetime"] = (
        setting_flags["subagent_cache_lifetime"] or setting_flags["cache_lifetime"]
    )
    rules = Policy.load(policy) if policy else AgentSettings(**setting_flags)
    services = sorted(set(Traffic(reader, scope).inventory["service"]))
    if len(services) > 1 and not conversation:
        change = "policy" if policy else "change"
        say(f"This one {change} is applied to {', '.join(services)}. Choose one with --service.", err=True)
    if must_keep:
        gates += (Gate(figure="must_keep_lost", is_ceiling=True, limit=0),)
    with progress() as bar:
        task = bar.add_task("Replaying", total=None)
        result = analysis.replay(
            reader,
            rules,
            scope,
            processes=MAX_PROCESSES,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
            conversation=conversation,
            must_keep=must_keep,
        )
    if form == "json":
        show_record(result)
    else:
        _print_replay(result, form)
    if isinstance(rules, AgentSettings):
        _print_how_to_apply(services, rules, err=form != "table")
    passed = [_check_gate(gate, result) for gate in gates]
    if not all(passed):
        sys.exit(GATE_FAILED)


def _print_how_to_apply(services: list[str], settings: "AgentSettings", *, err: bool) -> None:
    from lanescope_collector.analysis.agents import AGENT_TITLES
    from lanescope_collector.analysis.whatif.setting_lines import how_to_apply

    for service in services:
        if service in AGENT_TITLES:
            instructions = how_to_apply(service, settings) or "It has no setting with that value."
            say(f"\n{AGENT_TITLES[service]}: {instructions}", err=err)


def _check_gate(gate: Gate, result: "Replay") -> bool:
    """Return whether the replay passes the gate, and print the reason if it does not."""
    after = result.after | {
        "new_failures": result.new_failures,
        "changed": result.changed,
        "coverage": result.replayed / result.requests,
    }
    value = after[gate.figure]
    limit = result.before.get(gate.figure, 0) if gate.limit is None else gate.limit
    passed = False  # A gate on a figure that is not known must not pass.
    if value is not None and limit is not None:
        passed = not gate.is_crossed(value, limit)
    if not passed:
        say(f"failed: {gate.figure} is {cell(value)}; the limit is {cell(limit)}.", err=True)
    return passed


def _print_replay(result: "Replay", form: str) -> None:
    say("\n".join(result.warnings() + result.findings()) + "\n", err=form == "csv")
    figures = []
    for name, before in result.before.items():
        after = result.after[name]
        # A table leaves out the figures that are zero on both sides, except for failures.
        if form == "csv" or before or after or name == "failures":
            figures.append({"figure": name, "before": before, "after": after})
    show(figures, form)
    if form == "csv":
        return
    most_changed = [_abridged(row) for row in result.most_changed[:MAX_EXAMPLE_ROWS]]
    for rows in (result.lanes, most_changed, result.dearer[:MAX_EXAMPLE_ROWS]):
        if rows:
            say()
            show(rows, form)
    say()
    if result.same_policy:
        counts = f"{result.reproduced:,} of the {result.same_policy:,} requests"
        say(f"{counts} recorded under this policy gave the same digest.")
    if solved := result.regret["solved"]:
        share = result.regret["share_with_regret"]
        say(f"The exact solver did better on {share:.0%} of {solved} sampled requests.")
    say(result.unknowns)


def _abridged(change: dict[str, Any]) -> dict[str, Any]:
    """Return a changed request as a table row, with its lists of gained and lost items shortened."""
    row = {key: value for key, value in change.items() if key != "trace_id"}
    for key in ("gained", "lost"):
        names = change[key]
        row[key] = ", ".join(names[:MAX_NAMES_IN_CELL])
        if len(names) > MAX_NAMES_IN_CELL:
            row[key] += f" and {len(names) - MAX_NAMES_IN_CELL} more"
    return row


@click.command()
@click.option(
    "--policy",
    type=options.INPUT_FILE,
    help="The policy to start from. Defaults to the latest recorded policy, or else to one based on the recorded calls.",
)
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write the proposed policy to this file instead of stdout.",
)
@click.option(
    "--keep",
    multiple=True,
    metavar="KEY",
    help="Do not change this policy key, such as reserves.output or lanes.memory. May be repeated.",
)
@click.option(
    "--max-cost-increase",
    type=float,
    metavar="SHARE",
    help="The most that input cost may rise, as a fraction: 0.2 allows 20%, and 0 allows no rise.",
)
@click.option(
    "--cost-weight",
    type=click.FloatRange(0),
    default=0.05,
    help="How much cost counts against utility: at 0.05, doubling the cost must gain 5% of utility.",
)
@click.option(
    "--choice",
    type=click.Choice(["cautious", "balanced", "bold"], case_sensitive=False),
    default="balanced",
    help="Which proposal to write, from the most cautious saving to the boldest.",
)
@options.risk
@options.output()
@options.scope
@options.reader
def tune(
    reader: "Reader", scope: "Scope", policy: Path | None, output: Path | None, form: str, **limits: Any
) -> None:
    """Search for a better policy on recorded traffic.

    The proposal is tested on later traffic that the search did not see.
    """
    from lanescope import LanescopeError, Policy
    from lanescope_collector import analysis

    if output and output.exists():
        raise LanescopeError("file_exists", f"{output} exists. Name another file with --output.")
    start = Policy.load(policy) if policy else None
    text = None
    if policy and policy.suffix.lower() == ".toml":
        text = policy.read_text(encoding="utf-8-sig")
    with progress() as bar:
        task = bar.add_task("Searching", total=None)
        proposal = analysis.tune(
            reader,
            scope,
            policy=start,
            text=text,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
            **limits,
        )
    if output and proposal.improved:
        output.write_text(proposal.toml, encoding="utf-8")
    if form == "json":
        show_record(proposal)
        return
    # The explanation goes to stderr whenever stdout is meant for the policy or for CSV.
    prose = sys.stdout if output and form == "table" else sys.stderr
    with redirect_stdout(prose):
        _print_settings(proposal)
    if form == "csv":
        show(proposal.changes, form, ["key", "from", "to", "why"])
    elif proposal.improved and not output:
        click.echo(proposal.toml)
    with redirect_stdout(prose):
        if output and not proposal.improved:
            say(f"{proposal.message} {output} was not written.")
        else:
            say(f"{proposal.message}\n")
        if proposal.improved:
            show(proposal.changes, "table")
            say("\nOn the later traffic:")
            _print_replay(proposal.holdout, "table")
        _print_choices(proposal)


def _print_settings(proposal: "Proposal") -> None:
    if proposal.settings:
        say("The agent's own settings need no proxy. Each is replayed alone, so the savings do not add up.")
        for advice in proposal.settings:
            say(f"\n{advice.in_words()}\n{advice.remedy}")
        say("\nWith a policy, through the proxy:")


def _print_choices(proposal: "Proposal") -> None:
    from lanescope_collector.analysis.whatif.search import choice_rows

    if proposal.choices:
        say("\nThe choices, on the later traffic. Write another with --choice.")
        show(choice_rows(proposal), "table", readable=True)
    if editing := proposal.context_editing:
        lifetime = ""
        if editing["cache_lifetime"]:
            lifetime = f" with a cache lifetime of {editing['cache_lifetime']},"
        say(f"\nWithout fit,{lifetime} the nearest settings for Anthropic's context editing are:")
        say(json.dumps({"context_management": editing["context_management"]}))


COMMANDS = (replay, tune)

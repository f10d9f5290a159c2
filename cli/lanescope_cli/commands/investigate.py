"""Commands that say what happened."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from lanescope_cli import options
from lanescope_cli.output import cell, say, show, show_record

if TYPE_CHECKING:
    from lanescope_collector import Reader
    from lanescope_collector.analysis.explanation import Explanation
    from lanescope_collector.analysis.findings.finding import Finding
    from lanescope_collector.analysis.queries import Scope

risk_option = click.option(
    "--risk", type=click.FloatRange(0, 1, min_open=True, max_open=True), default=0.01,
    help="The share of calls that may exceed a reserve.",
)  # fmt: skip


@click.command()
@click.argument("identifier", metavar="ID")
@click.option("--candidate", metavar="ID", help="Say why the model did or did not get this candidate.")
@click.option("--compare", "other", metavar="ID", help="Show what changed since another request.")
@click.option(
    "--export", type=click.Path(path_type=Path), metavar="DIR", help="Write it as files for `verify`."
)
@options.output()
@options.reader
def explain(
    reader: "Reader",
    identifier: str,
    candidate: str | None,
    other: str | None,
    export: Path | None,
    form: str,
) -> None:
    """Show one request, by trace id, allocation id or manifest digest."""
    import msgspec

    from lanescope.errors import LanescopeError
    from lanescope_collector import analysis

    found = analysis.explain(reader, identifier)
    if found.other_matches:
        say(f"This is the latest match. The others: {', '.join(found.other_matches[:10])}", err=True)
    if export:
        say("\n".join(map(str, found.export(export))))
    elif candidate:
        fate, sentence = found.why(candidate)
        say(sentence) if form == "table" else show(
            [{"candidate": candidate, "fate": fate, "message": sentence}], form
        )
    elif other:
        show(found.changes_since(analysis.explain(reader, other)), form)
    elif form == "json":
        show_record(
            {
                name: getattr(found, name)
                for name in ("id", "verified", "failure", "request", "calls", "lanes", "steps")
            }
        )
    else:
        _introduce(found, err=form == "csv")
        show(msgspec.to_builtins(found.steps) or found.lanes, form)
    if found.verified is False:
        raise LanescopeError("manifest_mismatch", "allocating again does not give the recorded manifest.")


def _introduce(found: "Explanation", *, err: bool) -> None:
    lines = []
    if request := found.request:
        label = " (simulated)" * request["simulated"] + " (superseded by a repair)" * request["superseded"]
        lines.append(f"{request['service']}, {request['policy_release']}, {cell(request['time'])} UTC{label}")
        if request["error"]:
            lines.append(f"Failed with {request['error']}. {found.failure or ''}")
        else:
            state = {True: "verified", False: "DOES NOT VERIFY", None: "detail lost, so only totals follow"}[
                found.verified
            ]
            lines.append(
                f"{request['selected_tokens']} of {request['input_capacity']} tokens. "
                f"Manifest {request['manifest_sha256']}: {state}"
            )
    for call in found.calls:
        counts = (
            f"{name} {cell(call[f'{name}_tokens'])}"
            for name in ("predicted", "input", "cache_read", "output")
        )
        miss = (
            f"; cache miss: {call['miss_cause']} {call['miss_candidate'] or ''}" if call["miss_cause"] else ""
        )
        lines.append(
            f"{call['model']}: {', '.join(counts)}{miss}"
            + (f"; error {call['error']}" if call["error"] else "")
        )
    say("\n".join(lines) + "\n", err=err)


@click.command()
@click.option(
    "--fail-on",
    multiple=True,
    metavar="LEVEL",
    help="Exit 3 on a finding of this kind, or of this severity or worse: critical, warning, info.",
)
@options.output()
@options.scope
@options.reader
def doctor(reader: "Reader", scope: "Scope", fail_on: tuple[str, ...], form: str) -> None:
    """List what is wrong, worst first, with a remedy for each."""
    import msgspec

    from lanescope_collector.analysis.findings.finding import SEVERITIES, SEVERITY
    from lanescope_collector.analysis.findings.run import examine
    from lanescope_collector.analysis.traffic import Traffic

    failing = {name for given in fail_on for name in given.split(",")}
    if unknown := failing - {*SEVERITIES, *SEVERITY}:
        raise click.BadParameter(
            f"{min(unknown)!r} is not one of {', '.join([*SEVERITIES, *SEVERITY])}.", param_hint="--fail-on"
        )
    failing |= {
        level for worst, name in enumerate(SEVERITIES) if name in failing for level in SEVERITIES[:worst]
    }
    traffic = Traffic(reader, scope)
    findings = examine(traffic)
    if form == "table":
        for finding in findings:
            _print_finding(finding)
    else:
        internal = ("subset", "example_id")
        show(
            ({k: v for k, v in msgspec.structs.asdict(f).items() if k not in internal} for f in findings),
            form,
        )
    looked_at = f"{traffic.requests['requests'].sum():,} requests and {traffic.calls['calls'].sum():,} calls"
    sampled = " These are counts of sampled traffic." * bool(traffic.inventory["sampled"].any())
    say(f"{len(findings) or 'No'} finding{'s' * (len(findings) != 1)} in {looked_at}.{sampled}", err=True)
    sys.exit(3 if any({finding.kind, finding.severity} & failing for finding in findings) else 0)


def _print_finding(finding: "Finding") -> None:
    where = f" in {finding.service}" * bool(finding.service) + " (simulated)" * finding.simulated
    money = "" if finding.cost_usd is None else f", ${finding.cost_usd:,.2f}"
    end = "ongoing" if finding.ongoing else f"until {cell(finding.until)}"
    say(f"{finding.severity.upper()} {finding.kind}: {finding.subject}{where}")
    say(f"  {finding.message}")
    say(
        f"  Since {cell(finding.since)} UTC under {cell(finding.release)}, {end}: {finding.requests:,} requests{money}"
    )
    say(f"  Remedy: {finding.remedy}")
    say(f"  Examples: {' '.join(finding.examples)}\n")


@click.command("token-error")
@options.output()
@options.scope
@options.reader
def token_error(reader: "Reader", scope: "Scope", form: str) -> None:
    """Fit the provider's count on the prediction, for each model and counter."""
    from lanescope_collector import analysis

    show(analysis.token_error(reader, scope), form)


@click.command()
@risk_option
@options.output()
@options.scope
@options.reader
def reserves(reader: "Reader", scope: "Scope", risk: float, form: str) -> None:
    """Advise the output, protocol and safety reserves."""
    from lanescope_collector import analysis

    show(analysis.reserve_advice(reader, scope, risk=risk), form)


@click.command()
@options.output()
@options.scope
@options.reader
def cache(reader: "Reader", scope: "Scope", form: str) -> None:
    """Show cache hits beside what was reusable, and the tokens lost to each cause."""
    from lanescope_collector import analysis

    show(analysis.cache_summary(reader, scope), form)


@click.command()
@click.argument("first")
@click.argument("second")
@options.output()
@options.scope
@options.reader
def compare(reader: "Reader", scope: "Scope", first: str, second: str, form: str) -> None:
    """Compare two policy releases on scores and every other figure, with 95% intervals."""
    from lanescope_collector import analysis

    show(analysis.compare(reader, first, second, scope), form)


@click.command()
@options.output()
@options.scope
@options.reader
def scores(reader: "Reader", scope: "Scope", form: str) -> None:
    """Show scores without (first) and with (second) drops in each lane."""
    from lanescope_collector import analysis

    show(analysis.scores_by_drops(reader, scope), form)
    say("This is association, not cause: requests with drops differ in other ways too.", err=True)


COMMANDS = (explain, doctor, token_error, reserves, cache, compare, scores)

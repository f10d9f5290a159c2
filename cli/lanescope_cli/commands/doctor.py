"""The `doctor` command, which prints findings."""

import sys
from typing import TYPE_CHECKING

import click

from lanescope_cli import options
from lanescope_cli.output import GATE_FAILED, cell, say, show

if TYPE_CHECKING:
    from lanescope_collector import Reader
    from lanescope_collector.analysis.findings.finding import Finding
    from lanescope_collector.analysis.queries import Scope
    from lanescope_collector.analysis.traffic import Traffic

_DASHBOARD_ONLY_FIELDS = ("subset", "example_id")
# The summary has a caveat if cache causes are known for less than this fraction of calls.
_MIN_CACHE_COVERAGE = 0.99


@click.command()
@click.option(
    "--fail-on",
    multiple=True,
    metavar="LEVEL",
    help="Exit with status 3 if there is a finding of this kind, or of this severity "
    "(critical, warning, info) or worse. May be repeated.",
)
@options.output()
@options.scope
@options.reader
def doctor(reader: "Reader", scope: "Scope", fail_on: tuple[str, ...], form: str) -> None:
    """List problems, most severe first, with a remedy for each."""
    from lanescope.errors import LanescopeError
    from lanescope_collector.analysis.findings.finding import Finding
    from lanescope_collector.analysis.findings.run import examine
    from lanescope_collector.analysis.traffic import Traffic

    failing = _parse_fail_on(fail_on)
    traffic = Traffic(reader, scope)
    if failing and traffic.requests.empty and traffic.calls.empty:
        raise LanescopeError(
            "too_little_data", "there is no traffic to judge. Widen the range or the filters."
        )
    findings = examine(traffic)
    if form == "table":
        for finding in findings:
            _print_finding(finding)
    else:
        columns = [name for name in Finding.__struct_fields__ if name not in _DASHBOARD_ONLY_FIELDS]
        rows = [{name: getattr(finding, name) for name in columns} for finding in findings]
        show(rows, form, columns)
    say(_summary(traffic, len(findings)), err=True)
    if any(finding.kind in failing or finding.severity in failing for finding in findings):
        sys.exit(GATE_FAILED)


def _parse_fail_on(fail_on: tuple[str, ...]) -> set[str]:
    """Return the kinds and severities that fail the gate. A severity includes the ones worse than it."""
    from lanescope_collector.analysis.findings.kinds import SEVERITIES, kinds

    known = [*SEVERITIES, *kinds()]
    names = {name for given in fail_on for name in given.split(",")}
    if unknown := names.difference(known):
        message = f"{min(unknown)!r} is not one of {', '.join(known)}."
        raise click.BadParameter(message, param_hint="--fail-on")
    for rank, severity in enumerate(SEVERITIES):
        if severity in names:
            names.update(SEVERITIES[:rank])
    return names


def _summary(traffic: "Traffic", finding_count: int) -> str:
    """Return the closing line: how much traffic was examined, and any caveats about it."""
    from lanescope_collector.analysis.spending.costs import caveats
    from lanescope_collector.wording import count

    if finding_count == 0:
        found = "No findings"
    elif finding_count == 1:
        found = "1 finding"
    else:
        found = f"{finding_count} findings"
    requests = traffic.requests["requests"].sum()
    calls = traffic.calls["calls"].sum()
    examined = count(calls, "call")
    if requests or not calls:
        examined = f"{count(requests, 'allocation')} and {examined}"

    sentences = [f"{found} in {examined}."]
    if traffic.inventory["sampled"].any():
        sentences.append("These are counts of sampled traffic.")
    if traffic.hides_shadow:
        sentences.append("Some were only shadowed: --shadow shows what that policy would have done.")
    derived = traffic.cache["calls"].sum()
    expected = traffic.calls["cache_calls"].sum()
    if derived < _MIN_CACHE_COVERAGE * expected:
        sentences.append(
            f"Cache causes are based on {derived:,} of {expected:,} calls. "
            "The rest have no recorded items, or have not been processed yet."
        )
    if finding_count:
        sentences.extend(caveats(traffic))
    return " ".join(sentences)


def _print_finding(finding: "Finding") -> None:
    from lanescope_collector.wording import count

    heading = f"{finding.severity.upper()} {finding.kind}: {finding.subject}"
    if finding.service not in (None, "", finding.subject):
        heading += f" in {finding.service}"
    if finding.simulated:
        heading += " (simulated)"
    start = f"Since {cell(finding.since)}"
    release = f" under {finding.release}" if finding.release else ""
    if not finding.began:
        start += release
    end = "ongoing" if finding.ongoing else f"until {cell(finding.until)}"
    money = f", {finding.dollars_in_words}" if finding.dollars_in_words else ""
    say(heading)
    say(f"  {finding.message}")
    say(f"  {start}, {end}: {count(finding.requests, 'request')}{money}")
    if finding.began:
        say(f"  It began before this range, at {cell(finding.began)}{release}.")
    say(f"  Remedy: {finding.remedy}")
    say(f"  Examples: {' '.join(finding.examples)}\n")


COMMANDS = (doctor,)

"""`explain`: one request."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lanescope_cli import options
from lanescope_cli.output import cell, say, show, show_record

if TYPE_CHECKING:
    from lanescope_collector import Reader
    from lanescope_collector.analysis.explanation import Explanation

_JSON_FIELDS = ("id", "verified", "failure", "request", "calls", "lanes", "steps")
_VERIFIED = {True: "verified", False: "DOES NOT VERIFY", None: "detail lost, so only totals follow"}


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

    if len([given for given in (candidate, other, export) if given]) > 1:
        raise click.UsageError("give only one of --candidate, --compare and --export.")
    found = analysis.explain(reader, identifier)
    if found.other_matches:
        say(f"This is the latest match. The others: {', '.join(found.other_matches[:10])}", err=True)
    if export:
        for path in found.export(export):
            say(str(path))
    elif candidate:
        fate, sentence = found.why(candidate)
        if form == "table":
            say(sentence)
        else:
            show([{"candidate": candidate, "fate": fate, "message": sentence}], form)
    elif other:
        show(found.changes_since(analysis.explain(reader, other)), form)
    elif form == "json":
        show_record({name: getattr(found, name) for name in _JSON_FIELDS})
    else:
        lines = [*_describe_request(found), *map(_describe_call, found.calls)]
        say("\n".join(lines) + "\n", err=form == "csv")
        show(msgspec.to_builtins(found.steps) or found.lanes, form)
    if found.verified is False:
        raise LanescopeError("manifest_mismatch", "allocating again does not give the recorded manifest.")


def _describe_request(found: "Explanation") -> list[str]:
    request = found.request
    if not request:
        return []
    heading = f"{request['service']}, {request['policy_release']}, {cell(request['time'])} UTC"
    if request["simulated"]:
        heading += " (simulated)"
    if request["superseded"]:
        heading += " (superseded by a repair)"
    if request["error"]:
        return [heading, f"Failed with {request['error']}. {found.failure or ''}"]
    size = f"{request['selected_tokens']} of {request['input_capacity']} tokens"
    return [heading, f"{size}. Manifest {request['manifest_sha256']}: {_VERIFIED[found.verified]}"]


def _describe_call(call: dict[str, Any]) -> str:
    names = ("predicted", "input", "cache_read", "output")
    counts = ", ".join(f"{name} {cell(call[name + '_tokens'])}" for name in names)
    line = f"{call['model']}: {counts}"
    if call["miss_cause"]:
        line += f"; cache miss: {call['miss_cause']} {call['miss_candidate'] or ''}"
    if call["error"]:
        line += f"; error {call['error']}"
    return line


COMMANDS = (explain,)

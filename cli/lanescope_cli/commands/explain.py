"""`explain`: one request."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lanescope_cli import options
from lanescope_cli.output import cell, say, show, show_record

if TYPE_CHECKING:
    from lanescope_collector import Reader
    from lanescope_collector.analysis.inspection.explanation import Explanation

_JSON_FIELDS = ("id", "verified", "failure", "request", "calls", "lanes", "steps", "items")
SCREENFUL = 30
MOST_MATCHES = 10
_VERIFIED = {True: "verified", False: "DOES NOT VERIFY", None: "detail lost, so only totals follow"}


@click.command()
@click.argument("identifier", metavar="ID")
@click.option(
    "--candidate", metavar="ID", help="Say why the model did or did not get this candidate or tool result."
)
@click.option("--compare", "other", metavar="ID", help="Show what changed since another request.")
@click.option(
    "--export", type=click.Path(path_type=Path), metavar="DIR", help="Write it as files for `verify`."
)
@click.option("--all", "everything", is_flag=True, help="List every item of a long history.")
@options.output()
@options.reader
def explain(
    reader: "Reader",
    identifier: str,
    candidate: str | None,
    other: str | None,
    export: Path | None,
    everything: bool,
    form: str,
) -> None:
    """Show one request, by any of its ids or their start. A tool-call id shows what became of that result."""
    from lanescope.errors import LanescopeError
    from lanescope_collector import analysis

    if len([given for given in (candidate, other, export) if given]) > 1:
        raise click.UsageError("give only one of --candidate, --compare and --export.")
    found = analysis.explain(reader, identifier)
    if found.other_matches:
        say(
            f"This is the latest match. The others: {', '.join(found.other_matches[:MOST_MATCHES])}", err=True
        )
    if export:
        for path in found.export(export):
            say(str(path))
    elif candidate:
        matches = [found, *(analysis.explain(reader, name) for name in found.other_matches[:MOST_MATCHES])]
        answers = [(each.id, *each.why(candidate)) for each in matches if each is found or each.policy]
        if form == "table":
            say("\n".join(f"{name}: " * (len(answers) > 1) + sentence for name, _, sentence in answers))
        else:
            show(
                [
                    {"candidate": candidate, "fate": fate, "message": text, "request": name}
                    for name, fate, text in answers
                ],
                form,
            )
    elif other:
        show(found.changes_since(analysis.explain(reader, other)), form)
    elif form == "json":
        show_record({name: getattr(found, name) for name in _JSON_FIELDS})
    else:
        lines = [*_describe_request(found), *map(_describe_call, found.calls)]
        if item := found.tool_result(identifier.strip()):
            lines.append(item.sentence(applied=not found.unapplied))
        if found.unapplied:
            lines.append(f"{found.unapplied} Below is what would have been sent.")
        say("\n".join(lines) + "\n", err=form == "csv")
        _show_items(found, form, brief=form == "table" and not everything)
    if found.verified is False:
        raise LanescopeError("manifest_mismatch", "allocating again does not give the recorded manifest.")


def _show_items(found: "Explanation", form: str, *, brief: bool) -> None:
    import msgspec

    from lanescope_collector.analysis.inspection.item_history import grouped

    if brief and len(found.items) > SCREENFUL:
        show(grouped(found.items), form)
        say("\nList every item with --all, or ask about one with --candidate TOOL_CALL_ID.")
        return
    items = {
        item.id: msgspec.structs.asdict(item) | {"tool_call_ids": list(item.tool_call_ids)}
        for item in found.items
    }
    more = ["kind", "tool", "tool_call_ids", "since_call"]
    more = [name for name in more if form == "csv" or any(item[name] for item in items.values())]
    steps = [
        step | {name: items[step["id"]][name] for name in more} for step in msgspec.to_builtins(found.steps)
    ]
    show(steps or list(items.values()) or found.lanes, form)


def _describe_request(found: "Explanation") -> list[str]:
    request = found.request
    if not request:
        return []
    heading = f"{request['service']}, {request['policy_release']}, {cell(request['time'])} UTC"
    if request["simulated"]:
        heading += " (simulated)"
    if request["shadow"]:
        heading += " (in shadow)"
    if request["superseded"]:
        heading += " (superseded by a repair)"
    if request["error"]:
        lines = [heading, f"Failed with {request['error']}. {found.failure or ''}"]
        if found.calls:
            lines.append("The request went out as it was given.")
        return lines
    size = f"{request['selected_tokens']} of {request['input_capacity']} tokens"
    return [heading, f"{size}. Manifest {request['manifest_sha256']}: {_VERIFIED[found.verified]}"]


def _describe_call(call: dict[str, Any]) -> str:
    names = ("predicted", "input", "cache_read", "output")
    counts = ", ".join(
        f"{name} {cell(call[name + '_tokens'])}" for name in names if call[name + "_tokens"] is not None
    )
    line = f"{call['model']}: {counts or 'no usage'}"
    if not call["allocation_id"]:
        line = f"{call['service']}, {call['conversation'] or 'no conversation'}, {cell(call['time'])} UTC\n{line}"
    if call["miss_cause"]:
        line += f"; cache miss: {call['miss_cause']} {call['miss_candidate'] or ''}"
    if call["error"]:
        line += f"; error {call['error']}"
    return line


COMMANDS = (explain,)

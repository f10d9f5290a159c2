"""The `explain` command shows what happened to one request."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lanescope_cli import options
from lanescope_cli.output import cell, say, show, show_record

if TYPE_CHECKING:
    from lanescope_collector import Reader
    from lanescope_collector.analysis.inspection.explanation import Explanation

_JSON_FIELDS = ("id", "verified", "failure", "request", "calls", "lanes", "steps", "items")
MAX_UNGROUPED_ITEMS = 30
MAX_OTHER_MATCHES = 10
_VERIFIED = {True: "verified", False: "DOES NOT VERIFY", None: "detail lost, so only totals follow"}


@click.command()
@click.argument("identifier", metavar="ID")
@click.option(
    "--candidate", metavar="ID", help="Say why the model did or did not get this candidate or tool result."
)
@click.option("--compare", "other_id", metavar="ID", help="Show what changed since another request.")
@click.option(
    "--export",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Write the request as files for `verify`.",
)
@click.option("--all", "list_all", is_flag=True, help="List every item of a long history.")
@options.logs
@options.output()
@options.reader
def explain(
    reader: "Reader",
    identifier: str,
    candidate: str | None,
    other_id: str | None,
    export: Path | None,
    list_all: bool,
    logs: tuple[Path, ...],
    form: str,
) -> None:
    """Show one request, by any of its ids or an id prefix.

    A session's id shows its last request, and a tool-call id shows what became of that result.
    """
    from lanescope.errors import LanescopeError
    from lanescope_collector import analysis

    modes = [option for option in (candidate, other_id, export) if option]
    if len(modes) > 1:
        raise click.UsageError("give only one of --candidate, --compare and --export.")
    explanation = analysis.explain(reader, identifier)
    if explanation.other_matches:
        others = ", ".join(explanation.other_matches[:MAX_OTHER_MATCHES])
        say(f"This is the latest match. The others: {others}", err=True)
    if export:
        for path in explanation.export(export):
            say(str(path))
    elif candidate:
        _show_candidate(reader, explanation, candidate.strip(), form)
    elif other_id:
        show(explanation.changes_since(analysis.explain(reader, other_id)), form)
    elif form == "json":
        show_record({name: getattr(explanation, name) for name in _JSON_FIELDS})
    else:
        for line in _look_up_names(explanation, identifier.strip(), logs):
            say(line, err=form == "csv")
        say(_summary(explanation, identifier) + "\n", err=form == "csv")
        brief = form == "table" and not list_all
        _show_items(explanation, form, brief=brief)
    if explanation.verified is False:
        raise LanescopeError("manifest_mismatch", "allocating again does not give the recorded manifest.")


def _show_candidate(reader: "Reader", explanation: "Explanation", candidate: str, form: str) -> None:
    """Say what became of a candidate in this request, and in the other requests that matched the id."""
    from lanescope_collector import analysis

    matches = [explanation]
    for request_id in explanation.other_matches[:MAX_OTHER_MATCHES]:
        other = analysis.explain(reader, request_id)
        if other.policy:
            matches.append(other)

    rows = []
    for match in matches:
        fate, message = match.why(candidate)
        rows.append({"candidate": candidate, "fate": fate, "message": message, "request": match.id})
    if form != "table":
        show(rows, form)
    elif len(rows) == 1:
        say(rows[0]["message"])
    else:
        say("\n".join(f"{row['request']}: {row['message']}" for row in rows))


def _look_up_names(explanation: "Explanation", identifier: str, logs: tuple[Path, ...]) -> list[str]:
    """Return lines with the session's title and the tool call's file or command, if the agent's log has them."""
    from lanescope_collector.naming import local_names

    conversation = explanation.calls[-1]["conversation"] if explanation.calls else None
    if not conversation:
        return []
    names = local_names(logs)
    session = names.session(conversation)
    lines = []
    if session.title:
        lines.append(session.title + (f" (on {session.branch})" if session.branch else ""))
    if explanation.tool_result(identifier) and (name := names.tool_call(conversation, identifier)):
        lines.append(f"{identifier}: {name}")
    return lines


def _summary(explanation: "Explanation", identifier: str) -> str:
    """Return the text that goes above the table of items."""
    lines = _describe_request(explanation)
    for call in explanation.calls:
        lines.append(_describe_call(call))
    item = explanation.tool_result(identifier.strip())
    if item:
        lines.append(item.sentence(applied=not explanation.unapplied))
    if explanation.unapplied:
        lines.append(f"{explanation.unapplied} Below is what would have been sent.")
    return "\n".join(lines)


def _show_items(explanation: "Explanation", form: str, *, brief: bool) -> None:
    """Show the most detailed table that was recorded: of candidates, of observed items, or of lanes."""
    import msgspec

    from lanescope_collector.analysis.inspection.item_history import summarise_by_call

    if brief and len(explanation.items) > MAX_UNGROUPED_ITEMS:
        show(summarise_by_call(explanation.items), form)
        say("\nList every item with --all, or ask about one with --candidate TOOL_CALL_ID.")
        return
    items = {
        item.id: msgspec.structs.asdict(item) | {"tool_call_ids": list(item.tool_call_ids)}
        for item in explanation.items
    }
    # CSV always has the same columns, while a table leaves out those that are empty.
    item_columns = []
    for column in ("kind", "tool", "tool_call_ids", "since_call"):
        if form == "csv" or any(item[column] for item in items.values()):
            item_columns.append(column)
    steps = msgspec.to_builtins(explanation.steps)
    for step in steps:
        for column in item_columns:
            step[column] = items[step["id"]][column]
    show(steps or list(items.values()) or explanation.lanes, form)


def _describe_request(explanation: "Explanation") -> list[str]:
    request = explanation.request
    if not request:
        return []
    heading = f"{request['service']}, {request['policy_release']}, {cell(request['time'])}"
    if request["simulated"]:
        heading += " (simulated)"
    if request["shadow"]:
        heading += " (in shadow)"
    if request["superseded"]:
        heading += " (superseded by a repair)"
    if request["error"]:
        lines = [heading, f"Failed with {request['error']}. {explanation.failure or ''}"]
        if explanation.calls:
            lines.append("The request went out as it was given.")
        return lines
    size = f"{request['selected_tokens']} of {request['input_capacity']} tokens"
    return [heading, f"{size}. Manifest {request['manifest_sha256']}: {_VERIFIED[explanation.verified]}"]


def _describe_call(call: dict[str, Any]) -> str:
    counts = []
    for name in ("predicted", "input", "cache_read", "output"):
        tokens = call[f"{name}_tokens"]
        if tokens is not None:
            counts.append(f"{name} {cell(tokens)}")
    usage = ", ".join(counts) or "no usage"
    line = f"{call['model']}: {usage}"
    if not call["allocation_id"]:
        conversation = call["conversation"] or "no conversation"
        line = f"{call['service']}, {conversation}, {cell(call['time'])}\n{line}"
    if call["miss_cause"]:
        line += f"; cache miss: {call['miss_cause']} {call['miss_candidate'] or ''}"
    if call["error"]:
        line += f"; error {call['error']}"
    return line


COMMANDS = (explain,)

"""`cost`: the bill, split in any way."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lanescope_cli import options
from lanescope_cli.output import say, show

if TYPE_CHECKING:
    from lanescope_collector import Reader
    from lanescope_collector.analysis.queries import Scope
    from lanescope_collector.analysis.traffic import Traffic

_SPLITS = (
    "kind", "tool", "file", "conversation", "model", "service", "tenant", "task", "day", "week", "month", "agent", "version",
)  # fmt: skip


@click.command()
@click.option(
    "--by",
    type=click.Choice(_SPLITS, case_sensitive=False),
    default="kind",
    help="What to group the costs by.",
)
@options.logs
@options.output()
@options.scope
@options.reader
def cost(reader: "Reader", scope: "Scope", by: str, logs: tuple[Path, ...], form: str) -> None:
    """Show where the tokens and dollars went, largest first, or period by period.

    With --by kind, `unseen` is input that no item accounts for, and `output` is the model's answers. A conversation
    includes its subagents. Every grouping but `file` adds up to the total bill.
    """
    from lanescope_collector import naming
    from lanescope_collector.analysis.spending import costs
    from lanescope_collector.analysis.traffic import Traffic

    traffic = Traffic(reader, scope)
    if by == "file":
        frame = naming.named_files(costs.most_expensive_files(traffic), naming.local_names(logs))
    else:
        frame = costs.split(traffic, by)
    if by == "conversation" and form == "table":
        titled = naming.with_titles(frame, naming.local_names(logs))
        if titled["title"].notna().any():
            frame.insert(1, "title", titled["title"])
    rows = costs.as_records(frame)
    if rows and by in costs.PERIODS and form == "table":
        show([*rows, _total(rows, by)], form, readable=True)
    else:
        show(rows, form, readable=True)
    for note in _notes(traffic, by):
        say(note, err=True)


def _total(rows: list[dict[str, Any]], by: str) -> dict[str, Any]:
    total: dict[str, Any] = {by: "total"}
    for name in rows[0].keys() - {by}:
        known = [row[name] for row in rows if row[name] is not None]
        total[name] = sum(known) if known else None
    return total


def _notes(traffic: "Traffic", by: str) -> list[str]:
    from lanescope_collector.analysis.spending import costs
    from lanescope_collector.local_time import zone_name
    from lanescope_collector.wording import count, usd

    notes = []
    calls = traffic.calls
    if not calls.empty:
        total = (
            f"{usd(calls['cost_usd'].sum())} for"
            if calls["cost_usd"].notna().any()
            else "No price is known for"
        )
        notes.append(f"{total} {count(calls['calls'].sum(), 'call')}.")
    if by in costs.PERIODS:
        notes.append(f"Days are in {zone_name()}." + (" A week begins on Monday." if by == "week" else ""))
    if by == "file":
        notes.append(
            "Files that a shell command read are not counted. One shows as a tool-call id if its log is not found: see --logs."
        )
    inventory = traffic.inventory
    if simulated := sorted(set(inventory.loc[inventory["simulated"], "service"])):
        notes.append(f"Simulated data: {', '.join(simulated)}.")
    return [*notes, *costs.caveats(traffic)]


COMMANDS = (cost,)

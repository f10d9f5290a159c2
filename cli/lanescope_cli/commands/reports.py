"""Commands that print one table about the traffic in a scope."""

from typing import TYPE_CHECKING

import click

from lanescope_cli import options
from lanescope_cli.output import say, show

if TYPE_CHECKING:
    from lanescope_collector import Reader
    from lanescope_collector.analysis.queries import Scope


_SPLITS = ("kind", "tool", "conversation", "model", "service", "tenant", "task", "day", "agent", "version")


@click.command()
@click.option(
    "--by",
    type=click.Choice(_SPLITS, case_sensitive=False),
    default="kind",
    help="What to group the costs by.",
)
@options.output()
@options.scope
@options.reader
def cost(reader: "Reader", scope: "Scope", by: str, form: str) -> None:
    """Show where the tokens and dollars went, largest first.

    With --by kind, `unseen` is input that no item accounts for, and `output` is the model's answers. Every grouping adds
    up to the total bill.
    """
    from lanescope_collector.analysis.spending import costs
    from lanescope_collector.analysis.traffic import Traffic
    from lanescope_collector.wording import count, usd

    rows = costs.cost(reader, scope, by=by)
    traffic = Traffic(reader, scope)
    show(rows, form, readable=True)
    if rows:
        dollars = [row["cost_usd"] for row in rows if row["cost_usd"] is not None]
        total = f"{usd(sum(dollars))} for" if dollars else "No price is known for"
        say(f"{total} {count(traffic.calls['calls'].sum(), 'call')}.", err=True)
    inventory = traffic.inventory
    simulated = sorted(set(inventory.loc[inventory["simulated"], "service"]))
    if simulated:
        say(f"Simulated data: {', '.join(simulated)}.", err=True)
    for note in costs.caveats(traffic):
        say(note, err=True)


@click.command("token-error")
@options.output()
@options.scope
@options.reader
def token_error(reader: "Reader", scope: "Scope", form: str) -> None:
    """Show how far predicted token counts were from the provider's.

    For each model and counter, it fits the line: provider's count = slope × prediction + offset.
    """
    from lanescope_collector import analysis

    show(analysis.token_error(reader, scope), form)


@click.command()
@options.risk
@options.output()
@options.scope
@options.reader
def reserves(reader: "Reader", scope: "Scope", risk: float, form: str) -> None:
    """Recommend sizes for the output, protocol and safety reserves."""
    from lanescope_collector import analysis

    show(analysis.reserve_advice(reader, scope, risk=risk), form)


@click.command()
@options.output()
@options.scope
@options.reader
def cache(reader: "Reader", scope: "Scope", form: str) -> None:
    """Show prompt cache hit rates, and the causes of misses.

    It compares what was read from the cache with what could have been, and lists the tokens lost to each cause.
    """
    from lanescope_collector import analysis

    show(analysis.cache_summary(reader, scope), form)


@click.command()
@options.output()
@options.scope
@options.reader
def scores(reader: "Reader", scope: "Scope", form: str) -> None:
    """Compare scores of requests with and without drops.

    For each lane, `first` is the mean score of requests that dropped nothing from it, and `second` of those that did.
    """
    from lanescope_collector import analysis

    show(analysis.scores_by_drops(reader, scope), form)
    say("This is association, not cause: requests with drops differ in other ways too.", err=True)


COMMANDS = (cost, token_error, reserves, cache, scores)

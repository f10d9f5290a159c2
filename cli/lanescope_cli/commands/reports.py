"""Commands that print one table about the traffic in a scope."""

from typing import TYPE_CHECKING

import click

from lanescope_cli import options
from lanescope_cli.output import say, show

if TYPE_CHECKING:
    from lanescope_collector import Reader
    from lanescope_collector.analysis.queries import Scope


@click.command("token-error")
@options.output()
@options.scope
@options.reader
def token_error(reader: "Reader", scope: "Scope", form: str) -> None:
    """Fit the provider's count on the prediction, for each model and counter."""
    from lanescope_collector import analysis

    show(analysis.token_error(reader, scope), form)


@click.command()
@options.risk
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


COMMANDS = (token_error, reserves, cache, compare, scores)

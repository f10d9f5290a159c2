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


COMMANDS = (token_error, reserves, cache, scores)

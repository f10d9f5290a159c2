"""Commands that set and show tenants' spending limits."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lanescope_cli import options
from lanescope_cli.output import show

if TYPE_CHECKING:
    from lanescope.spend import Ledger

ledger_option = click.option(
    "--ledger",
    "url",
    default="sqlite:///spend.db",
    envvar="LANESCOPE_LEDGER",
    show_envvar=True,
    metavar="URL",
    help="The database of limits and spending: sqlite:///file.db or redis://host:port/0.",
)


@click.group()
def budget() -> None:
    """Set and show tenants' spending limits."""


@budget.command("set")
@click.argument("tenant")
@click.option("--tokens", type=int, help="A limit in tokens.")
@click.option("--usd", metavar="AMOUNT", help="A limit in US dollars, such as 2.50.")
@click.option(
    "--period",
    type=click.Choice(["total", "day", "month"]),
    help="The period that the limit covers, in UTC. Defaults to the tenant's current period, or total for a new tenant.",
)
@ledger_option
@options.output()
def set_limit(tenant: str, tokens: int | None, usd: str | None, period: Any, url: str, form: str) -> None:
    """Set TENANT's spending limit, in tokens or in dollars."""
    from lanescope.spend import Ledger

    if (tokens is None) == (usd is None):
        raise click.UsageError("give either --tokens or --usd.")
    ledger = Ledger.open(url)
    if period is None:
        period = ledger.balance(tenant).period if tenant in ledger.tenants() else "total"
    ledger.set_limit(tenant, tokens=tokens, usd=usd, period=period)
    _show(ledger, [tenant], form)


@budget.command("show")
@click.argument("tenant", required=False)
@ledger_option
@options.output()
def show_limits(tenant: str | None, url: str, form: str) -> None:
    """Show the balance of TENANT, or of every tenant."""
    from lanescope import LanescopeError
    from lanescope.spend import Ledger

    if url.startswith("sqlite:///") and not Path(url.removeprefix("sqlite:///")).exists():
        raise LanescopeError("ledger_unavailable", f"there is no ledger at {url}. Check --ledger.")
    ledger = Ledger.open(url)
    _show(ledger, [tenant] if tenant else ledger.tenants(), form)


def _show(ledger: "Ledger", tenants: list[str], form: str) -> None:
    import msgspec

    show([{"tenant": name, **msgspec.structs.asdict(ledger.balance(name))} for name in tenants], form)


COMMANDS = (budget,)

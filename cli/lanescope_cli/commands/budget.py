"""Commands that set and show tenants' spending limits."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lanescope_cli import options
from lanescope_cli.output import say, show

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
@options.store()
@options.output()
def set_limit(
    tenant: str, tokens: int | None, usd: str | None, period: Any, url: str, store: str, form: str
) -> None:
    """Set TENANT's spending limit, in tokens or in dollars.

    The limit of '*' applies separately to each tenant that has none of its own. If the store exists, the change is
    recorded there, so that its dashboard shows the new limit at once.
    """
    if (tokens is None) == (usd is None):
        raise click.UsageError("give either --tokens or --usd.")
    with _changing(url, store) as ledger:
        ledger.set_limit(tenant, tokens=tokens, usd=usd, period=period or _current_period(ledger, tenant))
    _show(ledger, [tenant], form)


@budget.command("remove")
@click.argument("tenant")
@ledger_option
@options.store()
def remove_limit(tenant: str, url: str, store: str) -> None:
    """Remove TENANT's own limit.

    The tenant then takes the limit of '*', if there is one. What it has spent is kept.
    """
    _check_exists(url)
    with _changing(url, store) as ledger:
        ledger.remove_limit(tenant)
    if "*" in ledger.tenants():
        say(f"{tenant} now takes the limit of '*'.", err=True)
    elif tenant == "*":
        say("Tenants without a limit of their own now have none.", err=True)
    else:
        say(f"{tenant} now has no limit.", err=True)


@budget.command("show")
@click.argument("tenant", required=False)
@ledger_option
@options.output()
def show_limits(tenant: str | None, url: str, form: str) -> None:
    """Show the balance of TENANT, or of every tenant."""
    from lanescope.spend import Ledger

    _check_exists(url)
    ledger = Ledger.open(url)
    _show(ledger, [tenant] if tenant else ledger.tenants(), form)


def _check_exists(url: str) -> None:
    """Refuse a SQLite ledger that is not there, since opening it would create an empty one."""
    from lanescope import LanescopeError

    if url.startswith("sqlite:///") and not Path(url.removeprefix("sqlite:///")).exists():
        raise LanescopeError("ledger_unavailable", f"there is no ledger at {url}. Check --ledger.")


def _current_period(ledger: "Ledger", tenant: str) -> Any:
    """Return the period of the limit that applies to the tenant now, so that what it has spent still counts."""
    from lanescope import LanescopeError

    try:
        return ledger.balance(tenant).period
    except LanescopeError as error:
        if error.code != "unknown_tenant":
            raise
        return "total"


@contextmanager
def _changing(url: str, store: str) -> Iterator["Ledger"]:
    """Open the ledger, and afterwards record its changes of limit in the store, if there is one."""
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from opentelemetry.sdk.trace.sampling import ALWAYS_ON

    from lanescope import LanescopeError
    from lanescope.spend import Ledger
    from lanescope_collector.ingest.importer import Importer
    from lanescope_collector.ingest.protobuf import read_request
    from lanescope_collector.store.store import Store

    recorded = InMemorySpanExporter()
    tracing = TracerProvider(ALWAYS_ON, Resource({"service.name": "lanescope"}))
    tracing.add_span_processor(SimpleSpanProcessor(recorded))
    yield Ledger.open(url, tracer_provider=tracing)
    try:
        importer = Importer(Store(store))
        request = encode_spans(recorded.get_finished_spans())
        for span in read_request(request.SerializeToString()):
            importer.add(span)
        importer.finish()
    except LanescopeError as error:
        if error.code != "store_missing":
            say(
                f"warning: the limit is changed, but the store will show that only at the next call: {error}",
                err=True,
            )


def _show(ledger: "Ledger", tenants: list[str], form: str) -> None:
    import msgspec

    show([{"tenant": name, **msgspec.structs.asdict(ledger.balance(name))} for name in tenants], form)


COMMANDS = (budget,)

"""Options that several commands share."""

import functools
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lanescope_cli.output import say

if TYPE_CHECKING:
    from lanescope_collector import Reader

Command = Callable[..., Any]
# Click does not check the file, because the loader gives a better error, with the file's name and a code.
INPUT_FILE = click.Path(path_type=Path, readable=False)
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def duration(text: str) -> timedelta:
    """Parse a duration such as 90m or 30d."""
    match = re.fullmatch(r"\s*(\d{1,5})\s*([smhdw])\s*", text.lower())
    if not match or int(match[1]) == 0:
        raise ValueError(f"{text!r} is not a duration such as 90m, 12h or 30d.")
    amount, unit = match.groups()
    return timedelta(**{_UNITS[unit]: int(amount)})


def moment(text: str) -> datetime:
    """Parse an age such as 7d, or an ISO 8601 time, into a time in UTC."""
    try:
        last_character = text.strip()[-1:].lower()
        if last_character in _UNITS:
            return datetime.now(UTC) - duration(text)
        parsed = datetime.fromisoformat(text.strip())
        return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        message = f"{text!r} is neither an age such as 7d nor a time such as 2026-01-31T09:00."
        raise ValueError(message) from None


def store(default: str = "lanescope-store") -> Callable[[Command], Command]:
    text = "The store: a folder, or s3://bucket/prefix."
    return click.option(
        "--store", default=default, envvar="LANESCOPE_STORE", show_envvar=True, metavar="DIR", help=text
    )


engine = click.option(
    "--engine",
    envvar="LANESCOPE_ENGINE",
    show_envvar=True,
    metavar="URL",
    help="Query with Trino instead of the embedded DuckDB: trino://host:port/catalog/schema.",
)
risk = click.option(
    "--risk",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.01,
    help="The fraction of calls that may exceed a reserve. 0.01 means 1%.",
)


def intake(command: Command) -> Command:
    """Add the flags that control what is stored from spans, and pass them to the command as `settings`."""

    @click.option(
        "--keep-attribute",
        "keep",
        multiple=True,
        metavar="NAME",
        help="Also store this span attribute. * is a wildcard, and `span.name` stores every span's name. May be repeated.",
    )
    @click.option(
        "--tenant-attribute",
        metavar="NAME",
        help="The span attribute that holds the tenant, in spans from other instrumentation libraries.",
    )
    @functools.wraps(command)
    def with_settings(keep: tuple[str, ...], tenant_attribute: str | None, **arguments: Any) -> Any:
        from lanescope_collector.ingest.rows import IngestSettings

        return command(settings=IngestSettings(keep=keep, tenant_attribute=tenant_attribute), **arguments)

    return with_settings


def output(default: str = "table") -> Callable[[Command], Command]:
    """Return the --format option, which the command receives as `form`."""
    choices = click.Choice(["table", "json", "csv"], case_sensitive=False)
    return click.option("--format", "form", type=choices, default=default, help="The output format.")


def open_reader(store: str, engine: str | None) -> "Reader":
    """Connect to a store, and warn if it is known to have lost data."""
    from lanescope_collector import connect
    from lanescope_collector.store import losses

    connected = connect(store, engine=engine)
    if note := losses.note(connected.store.location):
        say(f"warning: {note}", err=True)
    return connected


def reader(command: Command) -> Command:
    """Add --store and --engine, and pass the connected `reader` to the command."""

    @store()
    @engine
    @functools.wraps(command)
    def with_reader(store: str, engine: str | None, **arguments: Any) -> Any:
        from lanescope_collector.analysis.traffic import Traffic

        connected = open_reader(store, engine)
        if "scope" in arguments:
            Traffic(connected, arguments["scope"]).check_filters()
        return command(reader=connected, **arguments)

    return with_reader


def scope(command: Command) -> Command:
    """Add the filter flags, and pass them to the command as `scope`."""

    @click.option(
        "--since",
        type=moment,
        metavar="WHEN",
        help="Start of the time range: an age such as 7d, or a UTC time.",
    )
    @click.option(
        "--until",
        type=moment,
        metavar="WHEN",
        help="End of the time range: an age such as 1h, or a UTC time.",
    )
    @click.option("--service", "services", multiple=True, help="Only this service. May be repeated.")
    @click.option("--release", "releases", multiple=True, help="Only this policy release. May be repeated.")
    @click.option("--model", "models", multiple=True, help="Only this model. May be repeated.")
    @click.option("--tenant", "tenants", multiple=True, help="Only this tenant. May be repeated.")
    @click.option("--task", "tasks", multiple=True, help="Only this task. May be repeated.")
    @click.option(
        "--shadow", is_flag=True, help="Show what shadow policies would have done, instead of what happened."
    )
    @functools.wraps(command)
    def with_scope(**arguments: Any) -> Any:
        from lanescope_collector.analysis.queries import Scope

        filters = {
            name: arguments.pop(name)
            for name in ("since", "until", "services", "releases", "models", "tenants", "tasks", "shadow")
        }
        return command(scope=Scope(**filters), **arguments)

    return with_scope

"""Options that several commands share."""

import functools
import os
import re
from collections.abc import Callable
from datetime import UTC, datetime, time, timedelta, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lanescope_cli.output import say

if TYPE_CHECKING:
    from lanescope_collector import Reader

Command = Callable[..., Any]
# Click does not check the file, because the loader gives a better error, with the file's name and a code.
INPUT_FILE = click.Path(path_type=Path, readable=False)
_DAYS_BACK = {"today": 0, "yesterday": 1}
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def duration(text: str) -> timedelta:
    """Parse a duration such as 90m or 30d."""
    match = re.fullmatch(r"\s*(\d{1,5})\s*([smhdw])\s*", text.lower())
    if not match or int(match[1]) == 0:
        raise ValueError(f"{text!r} is not a duration such as 90m, 12h or 30d.")
    amount, unit = match.groups()
    return timedelta(**{_UNITS[unit]: int(amount)})


def moment(text: str) -> datetime:
    """Parse an age such as 7d, `today`, `yesterday`, or an ISO 8601 time, which is local unless it names a zone."""
    from lanescope_collector.local_time import zone

    return _parse_moment(text, zone())


def utc_moment(text: str) -> datetime:
    """Parse the same for a command that deletes, where a script must mean the same time on every machine."""
    return _parse_moment(text, UTC)


def _parse_moment(text: str, zone: tzinfo) -> datetime:
    word = text.strip().lower()
    try:
        if word in _DAYS_BACK:
            day = datetime.now(zone).date() - timedelta(days=_DAYS_BACK[word])
            return datetime.combine(day, time.min, zone).astimezone(UTC)
        if word[-1:] in _UNITS:
            return datetime.now(UTC) - duration(text)
        parsed = datetime.fromisoformat(text.strip())
        return parsed.replace(tzinfo=parsed.tzinfo or zone).astimezone(UTC)
    except (ValueError, OverflowError):
        message = f"{text!r} is neither an age such as 7d, nor `today`, nor a time such as 2026-01-31T09:00."
        raise ValueError(message) from None


def collector_url(text: str) -> str:
    if not text.startswith(("http://", "https://")):
        raise ValueError("--collector takes an address like http://127.0.0.1:4318.")
    return text


def without_secrets(url: str) -> str:
    """Return a URL for use in a message, without credentials or a query string."""
    return re.sub(r"(?<=://).*@|\?.*", "", url)


def _use_timezone(context: click.Context, parameter: click.Parameter, name: str | None) -> None:
    from zoneinfo import available_timezones

    from lanescope_collector.local_time import set_zone

    if name is None:
        return
    known = {zone.lower(): zone for zone in available_timezones()}
    if name.strip().lower() not in known:
        raise click.BadParameter(f"{name!r} is not a time zone such as Europe/Paris or UTC.")
    context.call_on_close(functools.partial(set_zone, os.environ.get("TZ")))
    set_zone(known[name.strip().lower()])


# It is eager, because the other options' times are read in it.
timezone = click.option(
    "--timezone",
    metavar="ZONE",
    is_eager=True,
    expose_value=False,
    callback=_use_timezone,
    help="The time zone for days and times, such as America/Los_Angeles. Defaults to this machine's.",
)
logs = click.option(
    "--logs",
    multiple=True,
    type=click.Path(path_type=Path, exists=True),
    metavar="PATH",
    help="Look up titles, files and commands in the agents' logs here. Defaults to their usual folders.",
)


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
    @click.option("--tenant", metavar="NAME", help="The tenant to record for calls that name none.")
    @functools.wraps(command)
    def with_settings(
        keep: tuple[str, ...], tenant_attribute: str | None, tenant: str | None, **arguments: Any
    ) -> Any:
        from lanescope_collector.ingest.rows import IngestSettings

        settings = IngestSettings(keep=keep, tenant_attribute=tenant_attribute, tenant=tenant)
        return command(settings=settings, **arguments)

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
    @timezone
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
        help="Start of the time range: an age such as 7d, `today`, or a local time.",
    )
    @click.option(
        "--until",
        type=moment,
        metavar="WHEN",
        help="End of the time range: an age such as 1h, `today`, or a local time.",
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

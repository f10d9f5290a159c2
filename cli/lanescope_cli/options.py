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
# Left unchecked here: the loader's error names the file and has a code.
INPUT_FILE = click.Path(path_type=Path, readable=False)
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def duration(text: str) -> timedelta:
    match = re.fullmatch(r"\s*(\d{1,5})\s*([smhdw])\s*", text.lower())
    if not match or int(match[1]) == 0:
        raise ValueError(f"{text!r} is not a duration such as 90m, 12h or 30d.")
    return timedelta(**{_UNITS[match[2]]: int(match[1])})


def moment(text: str) -> datetime:
    """An age or a time, in UTC."""
    try:
        if text.strip()[-1:].lower() in _UNITS:
            return datetime.now(UTC) - duration(text)
        parsed = datetime.fromisoformat(text.strip())
        return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        message = f"{text!r} is neither an age such as 7d nor a time such as 2026-01-31T09:00."
        raise ValueError(message) from None


def store(default: str = "lanescope-store") -> Callable[[Command], Command]:
    text = "A folder, or s3://bucket/prefix."
    return click.option(
        "--store", default=default, envvar="LANESCOPE_STORE", show_envvar=True, metavar="DIR", help=text
    )


engine = click.option(
    "--engine",
    envvar="LANESCOPE_ENGINE",
    show_envvar=True,
    metavar="URL",
    help="trino://host:port/catalog/schema, in place of the embedded DuckDB.",
)
risk = click.option(
    "--risk",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.01,
    help="The share of calls that may exceed a reserve.",
)


def intake(command: Command) -> Command:
    """Adds the flags that say what is taken from spans, and passes `settings`."""

    @click.option(
        "--keep-attribute",
        "keep",
        multiple=True,
        metavar="NAME",
        help="Also store this attribute. It may hold *. `span.name` keeps every span's name.",
    )
    @click.option(
        "--tenant-attribute",
        metavar="NAME",
        help="The attribute of other instrumentations that names the tenant.",
    )
    @functools.wraps(command)
    def gathered(keep: tuple[str, ...], tenant_attribute: str | None, **others: Any) -> Any:
        from lanescope_collector.ingest.rows import Settings

        return command(settings=Settings(keep, tenant_attribute), **others)

    return gathered


def output(default: str = "table") -> Callable[[Command], Command]:
    choices = click.Choice(["table", "json", "csv"], case_sensitive=False)
    return click.option("--format", "form", type=choices, default=default, help="How to print the result.")


def open_reader(store: str, engine: str | None) -> "Reader":
    from lanescope_collector import connect
    from lanescope_collector.store import losses

    connected = connect(store, engine=engine)
    if note := losses.note(connected.store.location):
        say(f"warning: {note}", err=True)
    return connected


def reader(command: Command) -> Command:
    """Adds --store and --engine, and passes `reader`."""

    @store()
    @engine
    @functools.wraps(command)
    def opened(store: str, engine: str | None, **others: Any) -> Any:
        from lanescope_collector.analysis.traffic import Traffic

        connected = open_reader(store, engine)
        if "scope" in others:
            Traffic(connected, others["scope"]).check_filters()
        return command(reader=connected, **others)

    return opened


def scope(command: Command) -> Command:
    """Adds the filters, and passes `scope`."""

    @click.option("--since", type=moment, metavar="WHEN", help="An age such as 7d, or a time in UTC.")
    @click.option("--until", type=moment, metavar="WHEN", help="An age such as 1h, or a time in UTC.")
    @click.option("--service", "services", multiple=True, help="Only this service. May be repeated.")
    @click.option("--release", "releases", multiple=True, help="Only this policy release. May be repeated.")
    @click.option("--model", "models", multiple=True, help="Only this model. May be repeated.")
    @click.option(
        "--shadow", is_flag=True, help="What policies in shadow would have done, and not what happened."
    )
    @functools.wraps(command)
    def narrowed(**given: Any) -> Any:
        from lanescope_collector.analysis.queries import Scope

        filters = {
            name: given.pop(name) for name in ("since", "until", "services", "releases", "models", "shadow")
        }
        return command(scope=Scope(**filters), **given)

    return narrowed

"""Options that several commands share."""

import functools
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

import click

Command = Callable[..., Any]
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def duration(text: str) -> timedelta:
    if not (match := re.fullmatch(r"\s*(\d{1,5})\s*([smhdw])\s*", text.lower())) or not int(match[1]):
        raise ValueError(f"{text!r} is not a duration such as 90m, 12h or 30d.")
    return timedelta(**{_UNITS[match[2]]: int(match[1])})


def moment(text: str) -> datetime:
    try:
        if text.strip()[-1:].lower() in _UNITS:
            return datetime.now(UTC) - duration(text)
        parsed = datetime.fromisoformat(text.strip())
    except ValueError:
        raise ValueError(
            f"{text!r} is neither an age such as 7d nor a time such as 2026-01-31T09:00."
        ) from None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC)


def store(default: str = "lanescope-store") -> Callable[[Command], Command]:
    text = "A folder, or s3://bucket/prefix."
    return click.option(
        "--store", default=default, envvar="LANESCOPE_STORE", show_envvar=True, metavar="DIR", help=text
    )


engine = click.option(
    "--engine", envvar="LANESCOPE_ENGINE", show_envvar=True, metavar="URL",
    help="trino://host:port/catalog/schema, in place of the embedded DuckDB.",
)  # fmt: skip
keep = click.option(
    "--keep-attribute",
    "keep",
    multiple=True,
    metavar="NAME",
    help="Also store this attribute. It may hold *.",
)


def output(default: str = "table") -> Callable[[Command], Command]:
    choices = click.Choice(["table", "json", "csv"], case_sensitive=False)
    return click.option("--format", "form", type=choices, default=default, help="How to print the result.")


def reader(command: Command) -> Command:
    """Adds --store and --engine, and passes `reader`."""

    @store()
    @engine
    @functools.wraps(command)
    def opened(store: str, engine: str | None, **others: Any) -> Any:
        from lanescope_collector import connect

        return command(reader=connect(store, engine=engine), **others)

    return opened


def scope(command: Command) -> Command:
    """Adds the filters, and passes `scope`."""

    @click.option("--since", type=moment, metavar="WHEN", help="An age such as 7d, or a time in UTC.")
    @click.option("--until", type=moment, metavar="WHEN", help="An age such as 1h, or a time in UTC.")
    @click.option("--service", "services", multiple=True, help="Only this service. May be repeated.")
    @click.option("--release", "releases", multiple=True, help="Only this policy release. May be repeated.")
    @click.option("--model", "models", multiple=True, help="Only this model. May be repeated.")
    @functools.wraps(command)
    def narrowed(**given: Any) -> Any:
        from lanescope_collector.analysis.queries import Scope

        filters = {name: given.pop(name) for name in Scope.__struct_fields__}
        return command(scope=Scope(**filters), **given)

    return narrowed

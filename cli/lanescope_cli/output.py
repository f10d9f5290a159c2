"""Printing. Data goes to stdout, and progress to stderr."""

import re
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from rich.progress import Progress

GATE_FAILED = 3  # The exit status for --fail-on and --fail-if.
MAX_TABLE_ROWS = 1000
_UNWRAPPED_WIDTH = 10_000  # A table that is piped to a file or a program keeps each row on one line.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")


def say(text: str = "", *, err: bool = False) -> None:
    """Print a line, with control characters replaced, because a terminal would obey escape codes in stored text."""
    click.echo(_CONTROL_CHARACTERS.sub("?", text), err=err)


def show(
    rows: Iterable[dict[str, Any]], form: str, columns: Sequence[str] | None = None, *, readable: bool = False
) -> None:
    """Print rows in the format `form`: "table", "json" or "csv".

    If `columns` is given, JSON and CSV are streamed. A `readable` table has dollar signs, commas and percentages.
    """
    from lanescope_collector.export import csv_lines

    if columns is None:
        rows = list(rows)
        columns = list(rows[0]) if rows else []
    if form == "json":
        _print_json(rows)
    elif form == "csv":
        values = ([row[name] for name in columns] for row in rows)
        for line in csv_lines(columns, values):
            _write_data(line)
    else:
        _print_table(rows, columns, readable)


def show_record(record: Any) -> None:
    """Print one record as JSON."""
    from lanescope_collector.export import to_json

    _write_data(to_json(record) + "\n")


def _write_data(text: str) -> None:
    """Write CSV or JSON: exactly for a file or a program, and with no control characters for a terminal."""
    if sys.stdout.isatty():
        text = _CONTROL_CHARACTERS.sub("?", text.replace("\r\n", "\n"))
    sys.stdout.write(text)


def _print_json(rows: Iterable[dict[str, Any]]) -> None:
    """Print a JSON array one row at a time, so that a large result need not fit in memory."""
    from lanescope_collector.export import to_json

    separator = "["
    for row in rows:
        indented = to_json(row).replace("\n", "\n  ")
        _write_data(f"{separator}\n  {indented}")
        separator = ","
    is_empty = separator == "["
    sys.stdout.write("[]\n" if is_empty else "\n]\n")


def _print_table(rows: Iterable[dict[str, Any]], columns: Sequence[str], readable: bool) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    shown = list(islice(rows, MAX_TABLE_ROWS + 1))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in columns:
        numeric = any(type(row[name]) in (int, float) for row in shown)
        table.add_column(Text(name), justify="right" if numeric else "left", overflow="fold")
    for row in shown[:MAX_TABLE_ROWS]:
        cells = (_readable_cell(name, row[name]) if readable else cell(row[name]) for name in columns)
        table.add_row(*(Text(_CONTROL_CHARACTERS.sub("?", text)) for text in cells))
    width = None if sys.stdout.isatty() else _UNWRAPPED_WIDTH
    Console(width=width).print(table)
    if len(shown) > MAX_TABLE_ROWS:
        say(f"Only the first {MAX_TABLE_ROWS:,} rows are shown. Use --format csv or json for all.", err=True)
    elif not shown:
        say("No rows.", err=True)


def _readable_cell(name: str, value: Any) -> str:
    from lanescope_collector.wording import usd

    if not isinstance(value, int | float):
        return cell(value)
    if name.endswith("_usd"):
        return usd(value)
    if name.startswith(("share", "saving")):
        return f"{value:.1%}"
    return f"{value:,.0f}"


def cell(value: Any) -> str:
    """Format a value for a table cell or a sentence."""
    if isinstance(value, datetime):
        from lanescope_collector.wording import timestamp

        return timestamp(value)
    if isinstance(value, float):
        return f"{value:.1f}" if abs(value) >= 100 else f"{value:.4g}"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if isinstance(value, dict):
        return ", ".join(f"{key} {cell(entry)}" for key, entry in value.items())
    return "-" if value is None else str(value)


def progress() -> "Progress":
    """Return a progress bar on stderr, which is drawn only in a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    return Progress(console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())

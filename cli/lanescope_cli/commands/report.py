"""`report`: a period as one HTML file."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from lanescope_cli import options
from lanescope_cli.output import say

if TYPE_CHECKING:
    from lanescope_collector import Reader
    from lanescope_collector.analysis.queries import Scope


@click.command()
@click.option(
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="lanescope-report.html",
    help="The file to write. It may replace only an earlier report.",
)
@click.option(
    "--names",
    "with_names",
    is_flag=True,
    help="Include sessions' titles and files' names from the logs. Whoever gets the report can then read them.",
)
@options.logs
@options.scope
@options.reader
def report(reader: "Reader", scope: "Scope", output: Path, with_names: bool, logs: tuple[Path, ...]) -> None:
    """Write the bill, its trend and the findings to one HTML file, which opens offline."""
    from lanescope import LanescopeError
    from lanescope_cli.report import page
    from lanescope_collector.analysis.traffic import Traffic
    from lanescope_collector.naming import local_names

    if output.exists() and b"<title>lanescope: " not in output.read_bytes():
        raise LanescopeError(
            "file_exists", f"{output} exists, and is not a report. Name another file with --output."
        )
    traffic = Traffic(reader, scope)
    if traffic.dates is None:
        raise LanescopeError(
            "too_little_data", "there is no traffic to report. Widen the range or the filters."
        )
    output.write_text(page.render(traffic, local_names(logs) if with_names else None), encoding="utf-8")
    say(str(output))


COMMANDS = (report,)

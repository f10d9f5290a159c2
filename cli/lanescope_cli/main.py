"""The command group, and the one place where an error becomes a message and an exit status."""

import os
from typing import Any

import click

from lanescope_cli.commands import (
    budget,
    compare,
    cost,
    doctor,
    explain,
    policies,
    proxying,
    report,
    reports,
    rollout,
    serving,
    store,
    watch,
    what_if,
)


class _ErrorReportingGroup(click.Group):
    def invoke(self, context: click.Context) -> Any:
        from lanescope.errors import LanescopeError

        try:
            return super().invoke(context)
        except LanescopeError as error:
            click.echo(f"error [{error.code}]: {error}", err=True)
        except BrokenPipeError:
            raise
        except OSError as error:
            click.echo(f"error [io_error]: {error}", err=True)
        context.exit(1)


@click.group(
    cls=_ErrorReportingGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(package_name="lanescope")
def main() -> None:
    """See what fills an LLM's context window, and what it costs. Start with `lanescope watch` or `lanescope demo`."""
    # Arrow's default allocator keeps the memory that each thread frees, which raises peak memory by up to 25%.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")


for module in (
    budget,
    compare,
    cost,
    doctor,
    explain,
    policies,
    proxying,
    report,
    reports,
    rollout,
    serving,
    store,
    watch,
    what_if,
):
    for command in module.COMMANDS:
        main.add_command(command)

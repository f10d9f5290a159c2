"""The pure core, on files."""

from pathlib import Path

import click

from lanescope_cli import options
from lanescope_cli.output import say, show

_FILE = click.Path(path_type=Path, readable=False)


@click.command()
@click.argument("policy", type=_FILE)
@click.argument("candidates", type=_FILE)
@click.option("--task", help="Apply this task's profile.")
@click.option("--tenant", help="Apply this tenant's profile.")
@click.option("--exact", is_flag=True, help="Also solve exactly, and report the regret on stderr.")
@options.output("json")
def allocate(
    policy: Path, candidates: Path, task: str | None, tenant: str | None, exact: bool, form: str
) -> None:
    """Select from CANDIDATES under POLICY, and print the manifest."""
    import lanescope

    inputs = (
        lanescope.Policy.load(policy).resolve(task=task, tenant=tenant),
        lanescope.load_candidates(candidates),
    )
    manifest = lanescope.allocate(*inputs)
    if form == "json":
        click.echo(manifest.to_json())
    else:
        show(manifest.to_dict()["decisions"], form)
        say(
            f"{manifest.selected_tokens:,} of {manifest.input_capacity:,} tokens; {manifest.manifest_sha256}",
            err=True,
        )
    if exact:
        best = lanescope.solve_exact(*inputs)
        gap = f"{best.regret:,} microunits at priority {best.regret_priority}; the best is {', '.join(best.selected)}"
        say(f"Regret: {gap if best.regret else 'none'}.", err=True)


@click.command()
@click.argument("policy", type=_FILE)
@click.argument("candidates", type=_FILE)
@click.argument("manifest", type=_FILE)
@click.option("--task", help="Apply this task's profile.")
@click.option("--tenant", help="Apply this tenant's profile.")
def verify(policy: Path, candidates: Path, manifest: Path, task: str | None, tenant: str | None) -> None:
    """Check that POLICY and CANDIDATES give exactly MANIFEST."""
    import lanescope

    rules, stored = (
        lanescope.Policy.load(policy).resolve(task=task, tenant=tenant),
        lanescope.Manifest.load(manifest),
    )
    lanescope.verify(rules, lanescope.load_candidates(candidates), stored)
    say(f"verified {stored.manifest_sha256}")


@click.command()
@click.option("--model", required=True, help="For example gpt-5-mini or claude-sonnet-4-5.")
@click.option(
    "--window", type=click.IntRange(256, 2**31 - 1), help="The context window, for a model that is not known."
)
@click.option(
    "--output",
    type=click.Path(path_type=Path, allow_dash=True),
    default="policy.toml",
    help="Or - for stdout.",
)
def init(model: str, window: int | None, output: Path) -> None:
    """Write a commented starting policy for a model."""
    from lanescope.errors import LanescopeError
    from lanescope_cli.starter import starter_policy

    text = starter_policy(model, window)
    if str(output) == "-":
        click.echo(text, nl=False)
    elif output.exists():
        raise LanescopeError("file_exists", f"{output} exists. Name another file with --output.")
    else:
        output.write_text(text, encoding="utf-8")
        say(f"Wrote {output}.", err=True)


COMMANDS = (allocate, verify, init)

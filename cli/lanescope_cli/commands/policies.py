"""The pure core, on files."""

from pathlib import Path

import click

from lanescope_cli import options
from lanescope_cli.output import say, show

task_option = click.option("--task", help="Apply this task's profile.")
tenant_option = click.option("--tenant", help="Apply this tenant's profile.")


@click.command()
@click.argument("policy", type=options.INPUT_FILE)
@click.argument("candidates", type=options.INPUT_FILE)
@task_option
@tenant_option
@click.option("--exact", is_flag=True, help="Also solve exactly, and report the regret on stderr.")
@options.output("json")
def allocate(
    policy: Path, candidates: Path, task: str | None, tenant: str | None, exact: bool, form: str
) -> None:
    """Select from CANDIDATES under POLICY, and print the manifest."""
    import lanescope

    rules = lanescope.Policy.load(policy).resolve(task=task, tenant=tenant)
    offered = lanescope.load_candidates(candidates)
    manifest = lanescope.allocate(rules, offered)
    if form == "json":
        click.echo(manifest.to_json())
    else:
        show(manifest.to_dict()["decisions"], form)
        size = f"{manifest.selected_tokens:,} of {manifest.input_capacity:,} tokens"
        say(f"{size}; {manifest.manifest_sha256}", err=True)
    if not exact:
        return
    best = lanescope.solve_exact(rules, offered)
    if best.regret:
        gap = f"{best.regret:,} microunits at priority {best.regret_priority}"
        say(f"Regret: {gap}; the best is {', '.join(best.selected)}.", err=True)
    else:
        say("Regret: none.", err=True)


@click.command()
@click.argument("policy", type=options.INPUT_FILE)
@click.argument("candidates", type=options.INPUT_FILE)
@click.argument("manifest", type=options.INPUT_FILE)
@task_option
@tenant_option
def verify(policy: Path, candidates: Path, manifest: Path, task: str | None, tenant: str | None) -> None:
    """Check that POLICY and CANDIDATES give exactly MANIFEST."""
    import lanescope

    rules = lanescope.Policy.load(policy).resolve(task=task, tenant=tenant)
    stored = lanescope.Manifest.load(manifest)
    lanescope.verify(rules, lanescope.load_candidates(candidates), stored)
    say(f"verified {stored.manifest_sha256}")


@click.command()
@click.option(
    "--model", help="For example gpt-5-mini or claude-sonnet-4-5. With --store, the busiest one if left out."
)
@click.option("--store", metavar="DIR", help="Suit the policy to the calls in this store.")
@click.option("--service", help="With --store, only this service's calls.")
@click.option(
    "--window", type=click.IntRange(256, 2**31 - 1), help="The context window, for a model that is not known."
)
@click.option(
    "--output",
    type=click.Path(path_type=Path, allow_dash=True),
    default="policy.toml",
    help="Or - for stdout.",
)
def init(model: str | None, store: str | None, service: str | None, window: int | None, output: Path) -> None:
    """Write a commented starting policy for a model, or for observed traffic."""
    from lanescope.errors import LanescopeError

    if store:
        from lanescope_collector import analysis, connect
        from lanescope_collector.analysis.traffic import Traffic
        from lanescope_collector.analysis.whatif.first_policy import first_policy

        traffic = Traffic(connect(store), analysis.Scope(services=(service,) if service else ()))
        traffic.check_filters()
        text = first_policy(traffic, model, window)
    elif model and not service:
        from lanescope_collector.analysis.whatif.starter import starter_policy

        text = starter_policy(model, window)
    else:
        raise click.UsageError("--service needs --store." if service else "give --model or --store.")
    if str(output) == "-":
        click.echo(text, nl=False)
    elif output.exists():
        raise LanescopeError("file_exists", f"{output} exists. Name another file with --output.")
    else:
        output.write_text(text, encoding="utf-8")
        say(f"Wrote {output}.", err=True)


COMMANDS = (allocate, verify, init)

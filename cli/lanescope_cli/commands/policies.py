"""Commands that create a policy file, or run the allocator on files."""

from pathlib import Path

import click

from lanescope_cli import options
from lanescope_cli.output import say, show

task_option = click.option("--task", help="Apply the policy's profile for this task.")
tenant_option = click.option("--tenant", help="Apply the policy's profile for this tenant.")


@click.command()
@click.argument("policy", type=options.INPUT_FILE)
@click.argument("candidates", type=options.INPUT_FILE)
@task_option
@tenant_option
@click.option(
    "--exact",
    is_flag=True,
    help="Also run the exact solver, and report on stderr how much more utility it finds (the regret).",
)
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
    """Check that POLICY and CANDIDATES reproduce MANIFEST."""
    import lanescope

    rules = lanescope.Policy.load(policy).resolve(task=task, tenant=tenant)
    stored = lanescope.Manifest.load(manifest)
    lanescope.verify(rules, lanescope.load_candidates(candidates), stored)
    say(f"verified {stored.manifest_sha256}")


@click.command()
@click.option(
    "--model",
    help="The model, such as gpt-5-mini or claude-sonnet-4-5. With --store, it defaults to the most used one.",
)
@click.option("--store", metavar="DIR", help="Base the policy on the calls recorded in this store.")
@click.option("--service", help="With --store, use only this service's calls.")
@click.option(
    "--window",
    type=click.IntRange(256, 2**31 - 1),
    help="The context window in tokens, for a model that lanescope does not know.",
)
@click.option(
    "--output",
    type=click.Path(path_type=Path, allow_dash=True),
    default="policy.toml",
    help="The file to write, or - for stdout.",
)
def init(model: str | None, store: str | None, service: str | None, window: int | None, output: Path) -> None:
    """Write a starter policy for a model, or for recorded traffic.

    Give --model or --store. The file has comments that explain its settings.
    """
    from lanescope.errors import LanescopeError

    if store:
        from lanescope_collector import analysis, connect
        from lanescope_collector.analysis.traffic import Traffic
        from lanescope_collector.analysis.whatif.first_policy import first_policy

        services = (service,) if service else ()
        traffic = Traffic(connect(store), analysis.Scope(services=services))
        traffic.check_filters()
        text = first_policy(traffic, model, window)
    elif service:
        raise click.UsageError("--service needs --store.")
    elif model:
        from lanescope_collector.analysis.whatif.starter import starter_policy

        text = starter_policy(model, window)
    else:
        raise click.UsageError("give --model or --store.")
    if str(output) == "-":
        click.echo(text, nl=False)
    elif output.exists():
        raise LanescopeError("file_exists", f"{output} exists. Name another file with --output.")
    else:
        output.write_text(text, encoding="utf-8")
        say(f"Wrote {output}.", err=True)


COMMANDS = (allocate, verify, init)

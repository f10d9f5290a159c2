"""`proxy` and `run`: a program's model calls, recorded on their way to the provider."""

import os
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lanescope_cli import options
from lanescope_cli.output import say
from lanescope_cli.signals import handling_termination

if TYPE_CHECKING:
    from lanescope_cli.summary import Delivered
    from lanescope_collector.proxy.relay import Relay
    from lanescope_collector.proxy.routes import Ports
    from lanescope_collector.proxy.running import OnDelivery

Flags = dict[str, Any]  # The values of `proxy_options`, by name.
LEDGER_SECONDS = 2  # A ledger that takes longer than this is unavailable.
_SHARED_OPTIONS = [
    click.option(
        "--openai", metavar="URL", help="Forward OpenAI API calls to this URL instead of to OpenAI."
    ),
    click.option(
        "--anthropic",
        metavar="URL",
        help="Forward Anthropic API calls to this URL instead of to Anthropic.",
    ),
    click.option(
        "--policy",
        type=options.INPUT_FILE,
        help="Record what this policy would do. Requests are sent unchanged unless you add --enforce. "
        "Changes to the file are followed.",
    ),
    click.option(
        "--rollout",
        type=options.INPUT_FILE,
        help="Follow this rollout file, and apply each conversation's policy. See `lanescope rollout`.",
    ),
    click.option("--enforce", is_flag=True, help="Apply --policy to each request before sending it."),
    click.option(
        "--ledger",
        metavar="URL",
        help="Refuse calls from a tenant that is over its limit in this ledger.",
    ),
    click.option(
        "--fail-open",
        is_flag=True,
        help="Let calls through while the ledger is slow or unreachable, and charge them afterwards.",
    ),
    click.option(
        "--conversation-tokens",
        type=click.IntRange(0),
        metavar="TOKENS",
        help="Refuse a conversation's calls once it has used this many tokens, subagents included.",
    ),
    click.option(
        "--conversation-usd",
        metavar="AMOUNT",
        help="Refuse a conversation's calls once it has cost this many US dollars, subagents included.",
    ),
    click.option(
        "--prices",
        type=options.INPUT_FILE,
        help="A models.toml with the prices for dollar limits. Defaults to the store's.",
    ),
    click.option(
        "--service", help="The service name to record for calls with no x-lanescope-service header."
    ),
    click.option("--tenant", help="The tenant to record for calls with no x-lanescope-tenant header."),
    options.store(),
    click.option(
        "--collector",
        type=options.collector_url,
        metavar="URL",
        help="Send spans to this collector instead of a store. Set LANESCOPE_TOKEN if it needs a token.",
    ),
]


def proxy_options(port: int) -> Callable[[options.Command], options.Command]:
    """Return a decorator that adds the flags that `proxy` and `run` share. `port` is the default port."""
    port_option = click.option(
        "--port",
        type=click.IntRange(0, 65535),
        default=port,
        help="The port to listen on, on loopback only. 0 picks a free port.",
    )

    def decorate(command: options.Command) -> options.Command:
        for option in reversed([port_option, *_SHARED_OPTIONS]):
            command = option(command)
        return command

    return decorate


@click.command()
@proxy_options(8787)
def proxy(**flags: Any) -> None:
    """Run a local proxy that records OpenAI and Anthropic calls.

    It forwards each call to the provider, and records what filled its context window and what it cost.
    """
    ports = _ports(flags)
    url = ports.to_either(flags["port"])
    server = _server(flags, ports, "proxy")
    stopping = threading.Event()
    with handling_termination(lambda number: stopping.set()), server:
        if flags["rollout"]:
            mode = f"following {flags['rollout']}"
        elif flags["enforce"]:
            mode = "enforcing"
        elif flags["policy"]:
            mode = "shadowing"
        else:
            mode = "observing"
        say(f"The proxy is {mode}, and records to {_destination(flags)}. In your program's shell:", err=True)
        say(f"  export OPENAI_BASE_URL={url}/v1 ANTHROPIC_BASE_URL={url}", err=True)
        stopping.wait()


@click.command(context_settings={"allow_interspersed_args": False})
@proxy_options(0)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], **flags: Any) -> None:
    """Run COMMAND behind a proxy, then print what its context cost.

    COMMAND can be codex, pi, claude, or any program that uses the OpenAI or Anthropic API. The proxy forwards each call
    to the address that the program would have used.
    """
    from lanescope_cli.launch import launchers
    from lanescope_cli.launch.child import run_child
    from lanescope_cli.launch.plan import Launch
    from lanescope_cli.summary import Delivered

    started = datetime.now(UTC)
    launcher = launchers.launcher_for(command)
    ports = _ports(flags)
    if flags["port"]:
        upstreams = {"openai": os.getenv("OPENAI_BASE_URL"), "anthropic": os.getenv("ANTHROPIC_BASE_URL")}
        ports.to_either(flags["port"], upstreams)
    delivered = Delivered()
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="lanescope-")))
        launch = Launch(command=list(command), environment=dict(os.environ), ports=ports, scratch=scratch)
        launcher.redirect(launch)
        launchers.keep_off_forward_proxies(launch)
        service = launcher.service or launchers.name_of(command)
        with _server(flags, ports, service, delivered.add, stays_up=False) as relay:
            for reason in launch.unrecorded:
                say(f"lanescope: {reason}", err=True)
            status = run_child(launch.command, launch.environment, cleanup)
    try:
        if relay.calls:
            _report(relay, delivered, flags, started)
        else:
            reasons = launch.unrecorded or [launcher.why_unseen]
            say(" ".join(["lanescope saw no model call.", *reasons]), err=True)
    except OSError:
        # The terminal has gone. Python would fail again on flushing to it, and change the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    sys.exit(status)


def _ports(flags: Flags) -> "Ports":
    """Check that the flags are consistent, and return the proxy's ports, none of which is open yet."""
    from lanescope_collector.proxy.routes import Ports

    if flags["rollout"] and (flags["policy"] or flags["enforce"]):
        raise click.UsageError("--rollout names its own policies, so leave out --policy and --enforce.")
    if flags["enforce"] and not flags["policy"]:
        raise click.UsageError("--enforce needs --policy.")
    if flags["fail_open"] and not flags["ledger"]:
        raise click.UsageError("--fail-open needs --ledger.")
    return Ports({"openai": flags["openai"], "anthropic": flags["anthropic"]})


def _server(
    flags: Flags,
    ports: "Ports",
    default_service: str,
    on_delivery: "OnDelivery" = lambda spans: None,
    *,
    stays_up: bool = True,
) -> AbstractContextManager["Relay"]:
    """Return a context manager that runs the proxy."""
    from lanescope.rollouts.following import PolicyFile, Rollout
    from lanescope.spend import Ledger
    from lanescope_collector.proxy.callers import Naming
    from lanescope_collector.proxy.conversations import ConversationLimits
    from lanescope_collector.proxy.running import running
    from lanescope_collector.proxy.services import Rules

    rollout = None
    if flags["rollout"]:
        rollout = Rollout(flags["rollout"])
    elif flags["policy"]:
        rollout = PolicyFile(flags["policy"], shadow=not flags["enforce"])
    rules = Rules(
        rollout=rollout,
        ledger=Ledger.open(flags["ledger"], fail_open=flags["fail_open"], timeout=LEDGER_SECONDS)
        if flags["ledger"]
        else None,
        conversation_limits=ConversationLimits(
            tokens=flags["conversation_tokens"], usd=flags["conversation_usd"]
        ),
    )
    return running(
        ports,
        rules,
        Naming(default_service=default_service, service=flags["service"], tenant=flags["tenant"]),
        store=flags["store"],
        collector=flags["collector"],
        token=os.environ.get("LANESCOPE_TOKEN"),
        models=flags["prices"],
        on_delivery=on_delivery,
        stays_up=stays_up,
    )


def _destination(flags: Flags) -> str:
    """Return the collector's URL or the store's path, for use in messages."""
    if flags["collector"]:
        return options.without_secrets(flags["collector"])
    return str(flags["store"])


def _report(relay: "Relay", delivered: "Delivered", flags: Flags, started: datetime) -> None:
    """Print what the run cost, and warn about calls that were not recorded or not fitted."""
    from lanescope_cli.summary import print_summary
    from lanescope_collector.wording import count

    calls = relay.calls
    destination = _destination(flags)
    if not delivered.calls:
        say(
            f"lanescope relayed {count(calls, 'call')}, but nothing was delivered to {destination}.", err=True
        )
    elif flags["collector"]:
        sent = count(delivered.calls, "call")
        say(f"lanescope sent {sent} to {destination}. Its dashboard shows what they cost.", err=True)
    else:
        try:
            print_summary(flags["store"], delivered, started)
        except Exception as error:
            say(f"warning: the summary could not be computed: {error}", err=True)
    if 0 < delivered.calls < calls:
        say(
            f"warning: {calls - delivered.calls:,} of {calls:,} calls were not delivered to {destination}.",
            err=True,
        )
    if unfitted := relay.counts["unfitted"]:
        say(
            f"warning: {unfitted:,} of {calls:,} calls went out unfitted. `lanescope doctor` says why.",
            err=True,
        )


COMMANDS = (proxy, run)

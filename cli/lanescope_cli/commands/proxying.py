"""`proxy` and `run`: a program's model calls, recorded on their way to the provider."""

import os
import re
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
from lanescope_cli.signals import handling_endings

if TYPE_CHECKING:
    from lanescope_cli.summary import Delivered
    from lanescope_collector.proxy.relay import Relay
    from lanescope_collector.proxy.routes import Ports
    from lanescope_collector.proxy.running import OnDelivery

Flags = dict[str, Any]


def proxy_options(port: int) -> Callable[[options.Command], options.Command]:
    added = [
        click.option(
            "--port",
            type=click.IntRange(0, 65535),
            default=port,
            help="The port on loopback. 0 takes a free one.",
        ),
        click.option(
            "--openai", metavar="URL", help="Where OpenAI's APIs are relayed to, in place of OpenAI."
        ),
        click.option(
            "--anthropic", metavar="URL", help="Where Anthropic's API is relayed to, in place of Anthropic."
        ),
        click.option(
            "--policy", type=options.INPUT_FILE, help="Record what this policy would do, and change nothing."
        ),
        click.option("--enforce", is_flag=True, help="Send requests as the policy fits them."),
        click.option(
            "--ledger", metavar="URL", help="Refuse a tenant that is past its limit in this ledger."
        ),
        click.option("--service", help="The service, for calls with no x-lanescope-service header."),
        click.option("--tenant", help="The tenant, for calls with no x-lanescope-tenant header."),
        options.store(),
        click.option(
            "--collector",
            metavar="URL",
            help="Export to this collector, and not to a store. It takes LANESCOPE_TOKEN.",
        ),
    ]

    def decorate(command: options.Command) -> options.Command:
        for option in reversed(added):
            command = option(command)
        return command

    return decorate


@click.command()
@proxy_options(8787)
def proxy(**flags: Any) -> None:
    """Relay model calls to OpenAI and Anthropic, and record what each held and cost."""
    ports = _ports(flags)
    url = ports.to_either(flags["port"])
    server = _server(flags, ports, "proxy")
    stopping = threading.Event()
    with handling_endings(lambda number: stopping.set()), server:
        doing = "enforcing" if flags["enforce"] else "shadowing" if flags["policy"] else "observing"
        say(f"The proxy is {doing}, and records to {_place(flags)}. In your program's shell:", err=True)
        say(f"  export OPENAI_BASE_URL={url}/v1 ANTHROPIC_BASE_URL={url}", err=True)
        stopping.wait()


@click.command(context_settings={"allow_interspersed_args": False})
@proxy_options(0)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], **flags: Any) -> None:
    """Run COMMAND behind a proxy, then print what its context cost.

    COMMAND can be codex, pi, claude, or a program that uses OpenAI's or Anthropic's API. Each call goes on to where
    the program would have sent it.
    """
    from lanescope_cli.launch import launchers
    from lanescope_cli.launch.child import run_child
    from lanescope_cli.launch.plan import Launch
    from lanescope_cli.summary import Delivered

    began = datetime.now(UTC)
    launcher = launchers.launcher_for(command)
    ports = _ports(flags)
    if flags["port"]:
        upstreams = {"openai": os.getenv("OPENAI_BASE_URL"), "anthropic": os.getenv("ANTHROPIC_BASE_URL")}
        ports.to_either(flags["port"], upstreams)
    delivered = Delivered()
    with ExitStack() as guarded:
        scratch = Path(guarded.enter_context(tempfile.TemporaryDirectory(prefix="lanescope-")))
        launch = Launch(command=list(command), environment=dict(os.environ), ports=ports, scratch=scratch)
        launcher.redirect(launch)
        launchers.keep_off_forward_proxies(launch)
        service = launcher.service or launchers.name_of(command)
        with _server(flags, ports, service, delivered.add, stays_up=False) as relay:
            for reason in launch.unrecorded:
                say(f"lanescope: {reason}", err=True)
            status = run_child(launch.command, launch.environment, guarded)
    try:
        if relay.calls:
            _report(relay, delivered, flags, began)
        else:
            say(
                " ".join(["lanescope saw no model call.", *(launch.unrecorded or [launcher.why_unseen])]),
                err=True,
            )
    except OSError:
        # The terminal has gone. Python would fail again on flushing to it, and change the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    sys.exit(status)


def _ports(flags: Flags) -> "Ports":
    from lanescope_collector.proxy.routes import Ports

    if flags["enforce"] and not flags["policy"]:
        raise click.UsageError("--enforce needs --policy.")
    if flags["collector"] and not flags["collector"].startswith(("http://", "https://")):
        raise click.UsageError("--collector takes an address like http://127.0.0.1:4318.")
    return Ports({"openai": flags["openai"], "anthropic": flags["anthropic"]})


def _server(
    flags: Flags,
    ports: "Ports",
    default_service: str,
    on_delivery: "OnDelivery" = lambda spans: None,
    *,
    stays_up: bool = True,
) -> AbstractContextManager["Relay"]:
    from lanescope import Policy
    from lanescope.spend import Ledger
    from lanescope_collector.proxy.callers import Naming
    from lanescope_collector.proxy.running import running
    from lanescope_collector.proxy.services import Rules

    rules = Rules(
        policy=Policy.load(flags["policy"]) if flags["policy"] else None,
        enforce=flags["enforce"],
        ledger=Ledger.open(flags["ledger"], fail_open=True) if flags["ledger"] else None,
    )
    return running(
        ports,
        rules,
        Naming(default_service=default_service, service=flags["service"], tenant=flags["tenant"]),
        store=flags["store"],
        collector=flags["collector"],
        token=os.environ.get("LANESCOPE_TOKEN"),
        on_delivery=on_delivery,
        stays_up=stays_up,
    )


def _place(flags: Flags) -> str:
    """The collector or the store, without a password or a query."""
    return re.sub(r"(?<=://).*@|\?.*", "", flags["collector"]) if flags["collector"] else str(flags["store"])


def _report(relay: "Relay", delivered: "Delivered", flags: Flags, began: datetime) -> None:
    from lanescope_cli.summary import print_summary
    from lanescope_collector.wording import count

    calls = relay.calls
    place = _place(flags)
    if not delivered.calls:
        say(f"lanescope relayed {count(calls, 'call')}, but nothing was delivered to {place}.", err=True)
    elif flags["collector"]:
        sent = count(delivered.calls, "call")
        say(f"lanescope sent {sent} to {place}. Its dashboard shows what they cost.", err=True)
    else:
        try:
            print_summary(flags["store"], delivered, began, relay.policy_in_shadow)
        except Exception as error:
            say(f"warning: no summary can be given: {error}", err=True)
    if 0 < delivered.calls < calls:
        say(
            f"warning: {calls - delivered.calls:,} of {calls:,} calls were not delivered to {place}.",
            err=True,
        )
    if unfitted := relay.counts["unfitted"]:
        say(
            f"warning: {unfitted:,} of {calls:,} calls went out unfitted. `lanescope doctor` says why.",
            err=True,
        )


COMMANDS = (proxy, run)

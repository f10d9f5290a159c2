"""`proxy` and `run`: a program's model calls, recorded on their way to the provider."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lanescope_cli import options
from lanescope_cli.output import say

if TYPE_CHECKING:
    from lanescope_collector.proxy.relay import Relay

# The variables that the SDKs read, and those that some frameworks read in their place.
BASE_URLS = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"),
}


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


def _start(flags: dict[str, Any], service: str) -> tuple[AbstractContextManager["Relay"], dict[str, str]]:
    """The proxy, and the base URL that each SDK needs for it."""
    from lanescope import Policy
    from lanescope.spend import Ledger
    from lanescope_collector.proxy.callers import Caller
    from lanescope_collector.proxy.exchanges import Rules
    from lanescope_collector.proxy.running import running
    from lanescope_collector.proxy.upstreams import Upstream
    from lanescope_collector.server.run import listen

    if flags["enforce"] and not flags["policy"]:
        raise click.UsageError("--enforce needs --policy.")
    if flags["collector"] and not flags["collector"].startswith(("http://", "https://")):
        raise click.UsageError("--collector takes an address like http://127.0.0.1:4318.")
    upstreams = {name: Upstream.of(name, flags[name]) for name in BASE_URLS}
    policy = Policy.load(flags["policy"]) if flags["policy"] else None
    rules = Rules(
        policy, flags["enforce"], Ledger.open(flags["ledger"], fail_open=True) if flags["ledger"] else None
    )
    listener: socket.socket = listen("127.0.0.1", flags["port"], "--port")
    places = {
        "store": flags["store"],
        "collector": flags["collector"],
        "token": os.environ.get("LANESCOPE_TOKEN"),
    }
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    return running(listener, upstreams, rules, Caller(service, flags["tenant"]), **places), {
        "openai": f"{url}/v1",
        "anthropic": url,
    }


@click.command()
@proxy_options(8787)
def proxy(**flags: Any) -> None:
    """Relay model calls to OpenAI and Anthropic, and record what each held and cost."""
    server, urls = _start(flags, flags["service"] or "proxy")
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    with server:
        doing = "enforcing" if flags["enforce"] else "shadowing" if flags["policy"] else "observing"
        say(
            f"The proxy is {doing}, and records to {flags['collector'] or flags['store']}. In your program's shell:",
            err=True,
        )
        say(f"  export OPENAI_BASE_URL={urls['openai']} ANTHROPIC_BASE_URL={urls['anthropic']}", err=True)
        stopping.wait()


@click.command(context_settings={"allow_interspersed_args": False})
@proxy_options(0)
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(command: tuple[str, ...], **flags: Any) -> None:
    """Run COMMAND behind a proxy, then print what its context cost.

    Calls go on to where OPENAI_BASE_URL and ANTHROPIC_BASE_URL pointed before, or else to the providers.
    """
    from lanescope_cli.child import run_child

    for name, variables in BASE_URLS.items():
        flags[name] = flags[name] or next(filter(None, map(os.environ.get, variables)), None)
    script = next(
        (word for word in command[1:] if Path(word).suffix in (".py", ".js", ".mjs", ".cjs", ".ts")), None
    )
    service, began = flags["service"] or Path(script or command[0]).stem[:200], datetime.now(UTC)
    server, urls = _start(flags, service)
    environment = dict(os.environ)
    for name, (usual, *others) in BASE_URLS.items():
        environment |= dict.fromkeys([usual, *filter(os.environ.get, others)], urls[name])
    for variable in (
        ("NO_PROXY", "no_proxy") if any(name.lower().endswith("_proxy") for name in os.environ) else ()
    ):
        environment[variable] = ",".join(
            filter(None, [os.environ.get("NO_PROXY") or os.environ.get("no_proxy"), "127.0.0.1"])
        )
    with server as relay:
        status = run_child(command, environment)
    try:
        _report(relay, flags, began)
    except Exception as error:  # The program's own exit status is what counts.
        say(f"warning: no summary can be given: {error}", err=True)
    sys.exit(status)


def _report(relay: "Relay", flags: dict[str, Any], began: datetime) -> None:
    from lanescope_cli.summary import print_summary

    if not relay.calls:
        say(
            "lanescope saw no model call. The program must take OPENAI_BASE_URL or ANTHROPIC_BASE_URL from its environment.",
            err=True,
        )
    elif flags["collector"]:
        say(
            f"lanescope sent {relay.calls:,} calls to {flags['collector']}. Its dashboard shows what they cost.",
            err=True,
        )
    else:
        print_summary(flags["store"], sorted(relay.services), began)


COMMANDS = (proxy, run)

"""Launches pi behind the proxy.

pi shapes each request according to its model's base URL, so that URL must not change. An extension reroutes each
request after pi has built it.
"""

from lanescope_cli.launch import node
from lanescope_cli.launch.plan import Launch, Launcher

# pi recognises these subcommands only as its first argument, so no flag may be put before them.
_MANAGEMENT_COMMANDS = {"install", "remove", "uninstall", "update", "list", "config"}


def _redirect(launch: Launch) -> None:
    if len(launch.command) > 1 and launch.command[1] in _MANAGEMENT_COMMANDS:
        return
    node.configure(launch)
    launch.command[1:1] = ["-e", str(node.FOLDER / "pi.cjs")]


LAUNCHER = Launcher(
    service="pi",
    redirect=_redirect,
    why_unseen="pi's calls are seen only where a model speaks OpenAI's or Anthropic's API, not Google's or Bedrock's.",
)

"""pi takes a base URL from each model, and changes its requests by that URL. So an extension moves them afterwards."""

from lanescope_cli.launch import node
from lanescope_cli.launch.plan import Launch, Launcher

_MANAGING = {
    "install",
    "remove",
    "uninstall",
    "update",
    "list",
    "config",
}  # pi knows these only as its first word.


def _redirect(launch: Launch) -> None:
    if launch.command[1:] and launch.command[1] in _MANAGING:
        return
    node.configure(launch)
    launch.command[1:1] = ["-e", str(node.FOLDER / "pi.cjs")]


LAUNCHER = Launcher(
    service="pi",
    redirect=_redirect,
    why_unseen="pi's calls are seen only where a model speaks OpenAI's or Anthropic's API, not Google's or Bedrock's.",
)

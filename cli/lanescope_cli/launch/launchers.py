"""Chooses the launcher for a command."""

from collections.abc import Sequence
from pathlib import Path

from lanescope_cli.launch import claude, codex, pi, programs
from lanescope_cli.launch.plan import Launch, Launcher

AGENTS = {"claude": claude.LAUNCHER, "codex": codex.LAUNCHER, "pi": pi.LAUNCHER}
_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts")
_MAX_NAME_LENGTH = 200


def launcher_for(command: Sequence[str]) -> Launcher:
    return AGENTS.get(Path(command[0]).name, programs.LAUNCHER)


def name_of(command: Sequence[str]) -> str:
    """Return a service name for the command: its script's name if it runs one, or else the program's."""
    program = command[0]
    for word in command[1:]:
        if Path(word).suffix in _SCRIPT_SUFFIXES:
            program = word
            break
    return Path(program).stem[:_MAX_NAME_LENGTH]


def keep_off_forward_proxies(launch: Launch) -> None:
    """Add loopback to NO_PROXY, so that the program reaches lanescope's proxy directly.

    lanescope's proxy then uses the forward proxy that the program would have used.
    """
    environment = launch.environment
    if not any(name.lower().endswith("_proxy") for name in environment):
        return
    bypassed = environment.get("no_proxy") or environment.get("NO_PROXY")
    if bypassed != "*":
        for name in ("NO_PROXY", "no_proxy"):
            environment[name] = f"{bypassed},127.0.0.1" if bypassed else "127.0.0.1"

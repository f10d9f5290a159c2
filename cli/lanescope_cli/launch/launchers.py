"""Chooses the launcher for a command."""

from collections.abc import Sequence
from pathlib import Path

from lanescope_cli.launch import claude, codex, pi, programs
from lanescope_cli.launch.plan import Launch, Launcher

AGENTS = {"claude": claude.LAUNCHER, "codex": codex.LAUNCHER, "pi": pi.LAUNCHER}
_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts")


def launcher_for(command: Sequence[str]) -> Launcher:
    return AGENTS.get(Path(command[0]).name, programs.LAUNCHER)


def name_of(command: Sequence[str]) -> str:
    """The script's, if an interpreter is given one."""
    script = next((word for word in command[1:] if Path(word).suffix in _SCRIPTS), command[0])
    return Path(script).stem[:200]


def keep_off_forward_proxies(launch: Launch) -> None:
    """The program reaches the proxy directly, and the proxy then takes the way that the program would have."""
    environment = launch.environment
    if not any(name.lower().endswith("_proxy") for name in environment):
        return
    bypassed = environment.get("no_proxy") or environment.get("NO_PROXY")
    if bypassed != "*":
        for name in ("NO_PROXY", "no_proxy"):
            environment[name] = f"{bypassed},127.0.0.1" if bypassed else "127.0.0.1"

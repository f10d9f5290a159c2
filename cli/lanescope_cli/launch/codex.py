"""Codex takes its base URLs from its configuration, which `-c` overrides for one run."""

import json
import tomllib
from pathlib import Path
from typing import Any

from lanescope_cli.launch.plan import Launch, Launcher

SYSTEM_CONFIG = Path("/etc/codex/config.toml")
_BUILT_IN_PROVIDERS = {"openai", "amazon-bedrock", "ollama", "lmstudio"}  # Their tables take no base URL.


def _redirect(launch: Launch) -> None:
    overrides = launch.values_of("-c", "--config")
    try:
        settings = _settings(launch, list(overrides.values()))
    except (OSError, ValueError) as error:
        launch.unrecorded.append(f"Codex's configuration cannot be read ({type(error).__name__}).")
        return
    # Every provider gets its own stand-in, so it does not matter which one Codex then chooses.
    providers = {key.split(".")[1] for key in settings if key.startswith("model_providers.")}
    keys = [
        "openai_base_url",
        *(f"model_providers.{name}.base_url" for name in sorted(providers - _BUILT_IN_PROVIDERS)),
    ]
    added = []
    for key in keys:
        own = settings.get(key)
        url = launch.stand_in_for(str(own), f"Codex's {key}") if own else launch.ports.to_provider("openai")
        if url:
            added += ["-c", f"{key}={json.dumps(url)}"]
    place = max(overrides, default=0) + 1  # Of two overrides of a key, the later wins.
    launch.command[place:place] = added


def _settings(launch: Launch, overrides: list[str]) -> dict[str, Any]:
    """By dotted key. A project's own file is left out, since Codex takes no provider from there."""
    home = Path(launch.environment.get("CODEX_HOME") or launch.home / ".codex")
    files = [SYSTEM_CONFIG]
    if "--ignore-user-config" not in launch.command:
        files.append(home / "config.toml")
    files += [home / f"{name}.config.toml" for name in launch.values_of("-p", "--profile").values()][-1:]
    settings: dict[str, Any] = {}
    for file in filter(Path.exists, files):
        settings |= _flattened("", tomllib.loads(file.read_text(encoding="utf-8-sig")))
    for override in overrides:
        key, _, text = override.partition("=")
        settings |= _flattened("", {key.strip(): _value(text.strip())})
    return settings


def _value(text: str) -> Any:
    """As Codex reads one: TOML, or else a string."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip("\"'")


def _flattened(prefix: str, table: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in table.items():
        if prefix == "model_providers." and "." in key:
            continue  # `-c` has no way to name this provider.
        found |= _flattened(f"{prefix}{key}.", value) if isinstance(value, dict) else {prefix + key: value}
    return found


LAUNCHER = Launcher(
    service="codex",
    redirect=_redirect,
    why_unseen="Codex's calls are not seen with --oss, --cloud or --remote, on Bedrock, or under a managed base URL.",
)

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
    # Every provider gets its own proxy URL, so it does not matter which one Codex then chooses.
    providers = {key.split(".")[1] for key in settings if key.startswith("model_providers.")}
    keys = ["openai_base_url"]
    for name in sorted(providers - _BUILT_IN_PROVIDERS):
        keys.append(f"model_providers.{name}.base_url")
    arguments = []
    for key in keys:
        url = _proxy_url(launch, key, settings.get(key))
        if url:
            arguments += ["-c", f"{key}={json.dumps(url)}"]
    # These go after the user's own overrides, because the last override of a key wins.
    index = max(overrides, default=0) + 1
    launch.command[index:index] = arguments


def _proxy_url(launch: Launch, key: str, configured_url: Any) -> str | None:
    """Return the proxy URL to use for a setting. It forwards to the configured URL, or else to OpenAI."""
    if configured_url:
        return launch.stand_in_for(str(configured_url), f"Codex's {key}")
    return launch.ports.to_provider("openai")


def _settings(launch: Launch, overrides: list[str]) -> dict[str, Any]:
    """Return Codex's settings by dotted key. The project's file is skipped, since Codex takes no provider from it."""
    home = Path(launch.environment.get("CODEX_HOME") or launch.home / ".codex")
    files = [SYSTEM_CONFIG]
    if "--ignore-user-config" not in launch.command:
        files.append(home / "config.toml")
    profiles = list(launch.values_of("-p", "--profile").values())
    if profiles:
        files.append(home / f"{profiles[-1]}.config.toml")
    settings: dict[str, Any] = {}
    for file in filter(Path.exists, files):
        settings |= _flattened("", tomllib.loads(file.read_text(encoding="utf-8-sig")))
    for override in overrides:
        key, _, text = override.partition("=")
        settings |= _flattened("", {key.strip(): _parse_value(text.strip())})
    return settings


def _parse_value(text: str) -> Any:
    """Parse an override's value as Codex does: as TOML if it can, and otherwise as a string."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip("\"'")


def _flattened(prefix: str, table: dict[str, Any]) -> dict[str, Any]:
    """Return nested tables as one dictionary with dotted keys."""
    found: dict[str, Any] = {}
    for key, value in table.items():
        if prefix == "model_providers." and "." in key:
            continue  # `-c` has no way to name this provider.
        if isinstance(value, dict):
            found |= _flattened(f"{prefix}{key}.", value)
        else:
            found[prefix + key] = value
    return found


LAUNCHER = Launcher(
    service="codex",
    redirect=_redirect,
    why_unseen="Codex's calls are not seen with --oss, --cloud or --remote, on Bedrock, or under a managed base URL.",
)

"""Claude Code takes its base URL from the environment, unless a settings file sets that variable."""

import json
from pathlib import Path
from typing import Any

from lanescope_cli.launch.plan import Launch, Launcher
from lanescope_cli.launch.programs import keep_tool_search, redirect_variable

BASE_URL = "ANTHROPIC_BASE_URL"
MANAGED_SETTINGS = Path("/etc/claude-code/managed-settings.json")
_CLOUDS = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")


def _redirect(launch: Launch) -> None:
    try:
        _redirect_by_settings(launch)
    except (OSError, ValueError) as error:
        launch.unrecorded.append(f"Claude Code's settings cannot be read ({type(error).__name__}).")


def _redirect_by_settings(launch: Launch) -> None:
    sources = ",".join(launch.values_of("--setting-sources").values()) or "user,project,local"
    folder = Path(launch.environment.get("CLAUDE_CONFIG_DIR") or launch.home / ".claude")
    user = _variables(_read(folder / "settings.json")) if "user" in sources else {}
    project = _variables(_read(Path(".claude/settings.json"))) if "project" in sources else {}
    project |= _variables(_read(Path(".claude/settings.local.json"))) if "local" in sources else {}
    given = launch.values_of("--settings")
    own = _given_settings(given[max(given)]) if given else {}
    managed = _variables(_read(MANAGED_SETTINGS))
    in_settings = user | project | _variables(own) | managed
    in_force = launch.environment | in_settings
    if clouds := [name for name in _CLOUDS if in_force.get(name, "0").lower() not in ("", "0", "false")]:
        launch.unrecorded.append(f"{clouds[0]} is set, and the proxy does not speak that API.")
    elif BASE_URL in managed:
        launch.unrecorded.append(f"{MANAGED_SETTINGS} sets {BASE_URL}, which nothing can override.")
    elif project.get(BASE_URL, user.get(BASE_URL)) != user.get(BASE_URL) and not _trusts_the_project(launch):
        launch.unrecorded.append(
            f"This project's settings set {BASE_URL}. Trust the folder in Claude Code first."
        )
    else:
        keep_tool_search(launch, in_force)
        if not in_settings.get(BASE_URL):
            redirect_variable(launch, "anthropic", BASE_URL)
        elif url := launch.stand_in_for(in_settings[BASE_URL], BASE_URL):
            launch.environment[BASE_URL] = url
            _pass_settings(launch, own | {"env": _variables(own) | {BASE_URL: url}}, max(given, default=None))


def _pass_settings(launch: Launch, settings: dict[str, Any], place: int | None) -> None:
    """Those on the command line come before the files'. They may hold a key, so they go in a private file."""
    file = launch.scratch / "claude-settings.json"
    file.write_text(json.dumps(settings), encoding="utf-8")
    if place is None:
        launch.command[1:1] = ["--settings", str(file)]
    elif launch.command[place].startswith("--settings="):
        launch.command[place] = f"--settings={file}"
    else:
        launch.command[place] = str(file)


def _trusts_the_project(launch: Launch) -> bool:
    """Until then Claude Code ignores the project's base URL, which could be anyone's."""
    if "-p" in launch.command or "--print" in launch.command:
        return True
    state = _read(Path(launch.environment.get("CLAUDE_CONFIG_DIR") or launch.home) / ".claude.json")
    return bool(state.get("projects", {}).get(str(Path.cwd()), {}).get("hasTrustDialogAccepted"))


def _given_settings(value: str) -> dict[str, Any]:
    return _parsed(value if value.lstrip().startswith("{") else Path(value).read_bytes())


def _read(file: Path) -> dict[str, Any]:
    return _parsed(file.read_bytes()) if file.exists() else {}


def _parsed(text: str | bytes) -> dict[str, Any]:
    settings = json.loads(text.strip() or "{}")
    if not isinstance(settings, dict) or not isinstance(settings.get("env", {}), dict):
        raise ValueError("these are not settings")
    return settings


def _variables(settings: dict[str, Any]) -> dict[str, str]:
    return {name: str(value) for name, value in settings.get("env", {}).items()}


LAUNCHER = Launcher(
    service="claude-code",
    redirect=_redirect,
    why_unseen=f"Claude Code's calls are not seen where an organisation's settings set {BASE_URL}.",
)

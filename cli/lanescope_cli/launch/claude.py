"""Claude Code takes its base URL from the environment, unless a settings file sets that variable."""

import json
from pathlib import Path
from typing import Any

from lanescope_cli.launch.plan import Launch, Launcher
from lanescope_cli.launch.programs import keep_tool_search, redirect_variable

BASE_URL = "ANTHROPIC_BASE_URL"
MANAGED_SETTINGS = Path("/etc/claude-code/managed-settings.json")
_CLOUD_VARIABLES = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")


def _redirect(launch: Launch) -> None:
    try:
        _redirect_by_settings(launch)
    except (OSError, ValueError) as error:
        launch.unrecorded.append(f"Claude Code's settings cannot be read ({type(error).__name__}).")


def _redirect_by_settings(launch: Launch) -> None:
    """Find the base URL that Claude Code would use, and replace it with the proxy's wherever it is set."""
    user, project = _variables_from_files(launch)
    flag_values = launch.values_of("--settings")
    flag_index = max(flag_values, default=None)  # Only the last --settings counts.
    flag_settings = {} if flag_index is None else _read_flag_value(flag_values[flag_index])
    managed = _variables(_read(MANAGED_SETTINGS))
    # Later sources override earlier ones.
    in_settings = user | project | _variables(flag_settings) | managed
    effective = launch.environment | in_settings

    for name in _CLOUD_VARIABLES:
        if effective.get(name, "0").lower() not in ("", "0", "false"):
            launch.unrecorded.append(f"{name} is set, and the proxy does not support that API.")
            return
    if BASE_URL in managed:
        launch.unrecorded.append(f"{MANAGED_SETTINGS} sets {BASE_URL}, which nothing can override.")
        return
    project_changes_url = BASE_URL in project and project[BASE_URL] != user.get(BASE_URL)
    if project_changes_url and not _trusts_the_project(launch):
        launch.unrecorded.append(
            f"This project's settings set {BASE_URL}. Trust the folder in Claude Code first."
        )
        return

    keep_tool_search(launch, effective)
    if not in_settings.get(BASE_URL):
        redirect_variable(launch, "anthropic", BASE_URL)
        return
    url = launch.stand_in_for(in_settings[BASE_URL], BASE_URL)
    if url:
        launch.environment[BASE_URL] = url
        variables = _variables(flag_settings) | {BASE_URL: url}
        _pass_settings(launch, flag_settings | {"env": variables}, flag_index)


def _variables_from_files(launch: Launch) -> tuple[dict[str, str], dict[str, str]]:
    """Return the environment variables that the user's settings set, and those that the project's set."""
    sources = ",".join(launch.values_of("--setting-sources").values()) or "user,project,local"
    folder = Path(launch.environment.get("CLAUDE_CONFIG_DIR") or launch.home / ".claude")
    user: dict[str, str] = {}
    project: dict[str, str] = {}
    if "user" in sources:
        user = _variables(_read(folder / "settings.json"))
    if "project" in sources:
        project = _variables(_read(Path(".claude/settings.json")))
    if "local" in sources:
        project |= _variables(_read(Path(".claude/settings.local.json")))
    return user, project


def _pass_settings(launch: Launch, settings: dict[str, Any], flag_index: int | None) -> None:
    """Pass settings with --settings, which overrides the user's and the project's files.

    They may hold an API key, so they go in a private file. `flag_index` locates the value to replace, if there is one.
    """
    file = launch.scratch / "claude-settings.json"
    file.write_text(json.dumps(settings), encoding="utf-8")
    if flag_index is None:
        launch.command[1:1] = ["--settings", str(file)]
    elif launch.command[flag_index].startswith("--settings="):
        launch.command[flag_index] = f"--settings={file}"
    else:
        launch.command[flag_index] = str(file)


def _trusts_the_project(launch: Launch) -> bool:
    """Return whether Claude Code trusts this folder. If not, it ignores the project's base URL, which could be anyone's."""
    if "-p" in launch.command or "--print" in launch.command:
        return True
    folder = Path(launch.environment.get("CLAUDE_CONFIG_DIR") or launch.home)
    projects = _read(folder / ".claude.json").get("projects", {})
    this_project = projects.get(str(Path.cwd()), {})
    return bool(this_project.get("hasTrustDialogAccepted"))


def _read_flag_value(value: str) -> dict[str, Any]:
    """Return the settings that --settings gives, either as inline JSON or as a file's path."""
    if value.lstrip().startswith("{"):
        return _parse(value)
    return _parse(Path(value).read_bytes())


def _read(file: Path) -> dict[str, Any]:
    return _parse(file.read_bytes()) if file.exists() else {}


def _parse(text: str | bytes) -> dict[str, Any]:
    settings = json.loads(text.strip() or "{}")
    if not isinstance(settings, dict) or not isinstance(settings.get("env", {}), dict):
        raise ValueError("these are not settings")
    return settings


def _variables(settings: dict[str, Any]) -> dict[str, str]:
    """Return the environment variables that the settings set."""
    return {name: str(value) for name, value in settings.get("env", {}).items()}


LAUNCHER = Launcher(
    service="claude-code",
    redirect=_redirect,
    why_unseen=f"Claude Code's calls are not seen where an organisation's settings set {BASE_URL}.",
)

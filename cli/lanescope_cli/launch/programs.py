"""Launches any other program, by pointing each base URL variable at a proxy port that forwards to its old value."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from dotenv import dotenv_values

from lanescope.errors import LanescopeError
from lanescope_cli.launch import node
from lanescope_cli.launch.plan import Launch, Launcher
from lanescope_collector.proxy.routes import DEFAULT_BASE_URLS

# The variable that the provider's SDKs read, and those that some frameworks read in its place.
BASE_URLS = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"),
}
AZURE_ENDPOINT = "AZURE_OPENAI_ENDPOINT"
# How far below the current folder `.env` files are looked for.
MAX_DEPTH = 4
MAX_FOLDERS = 2000
_DEPENDENCY_FOLDERS = {"node_modules", "site-packages", "__pycache__", "venv"}


def _redirect(launch: Launch) -> None:
    original = dict(launch.environment)
    for provider in BASE_URLS:
        for variable in _variables_to_redirect(launch, provider, original):
            redirect_variable(launch, provider, variable)
    if original.get(AZURE_ENDPOINT):
        url = launch.stand_in_for(original[AZURE_ENDPOINT], AZURE_ENDPOINT)
        if url:
            launch.environment[AZURE_ENDPOINT] = url
    if launch.environment.get("ANTHROPIC_BASE_URL") != original.get("ANTHROPIC_BASE_URL"):
        keep_tool_search(launch, original)  # The program may start Claude Code, as its agent SDKs do.
    # Node's AzureOpenAI prefers OPENAI_BASE_URL to its own endpoint, or throws. So if only lanescope set that
    # variable, it is hidden from Node, where the calls are rerouted inside `fetch` instead.
    hidden = {}
    openai_url = launch.environment.get("OPENAI_BASE_URL")
    if openai_url and not original.get("OPENAI_BASE_URL"):
        hidden["OPENAI_BASE_URL"] = openai_url
    node.configure(launch, hidden=hidden)
    node.preload(launch)


def _variables_to_redirect(launch: Launch, provider: str, original: Mapping[str, str]) -> list[str]:
    """Return the provider's base URL variables that should point at the proxy. If none can, note why."""
    sdk_variable = BASE_URLS[provider][0]
    in_use = [name for name in BASE_URLS[provider] if original.get(name)]
    if provider in launch.ports.named and sdk_variable not in in_use:
        return [sdk_variable, *in_use]
    if in_use:
        return in_use
    file = _file_with_a_base_url(launch, provider)
    if file:
        # Setting the variable would override the file, and send that file's API key to the wrong server.
        launch.unrecorded.append(
            f"{file} may set the base URL for {provider}. Outside Node, such calls are recorded only if you "
            f"export it as {sdk_variable}."
        )
        return []
    return [sdk_variable]


def redirect_variable(launch: Launch, provider: str, variable: str) -> None:
    """Point a base URL variable at the proxy, which forwards to the URL that the variable held."""
    environment = launch.environment
    user_url = environment.get(variable, "").strip()
    is_custom = bool(user_url) and user_url.rstrip("/") != DEFAULT_BASE_URLS[provider]
    if is_custom and provider not in launch.ports.named:
        environment[variable] = launch.stand_in_for(user_url, variable) or user_url
        return
    azure = None if user_url else environment.get(AZURE_ENDPOINT)
    try:
        environment[variable] = launch.ports.to_provider(provider, unasked=not user_url, azure=azure)
    except LanescopeError:
        # The Azure endpoint is not a URL that the proxy can forward to.
        environment[variable] = launch.ports.to_provider(provider, unasked=not user_url)


def keep_tool_search(launch: Launch, effective: Mapping[str, str]) -> None:
    """Keep Claude Code's tool search on, if it would have been on without the proxy.

    Claude Code turns it off behind any base URL but Anthropic's, and then sends every tool's schema.
    """
    base_url = effective.get("ANTHROPIC_BASE_URL", "").strip().rstrip("/")
    if "ENABLE_TOOL_SEARCH" not in effective and base_url in ("", DEFAULT_BASE_URLS["anthropic"]):
        launch.environment["ENABLE_TOOL_SEARCH"] = "true"


def _file_with_a_base_url(launch: Launch, provider: str) -> Path | None:
    """Return a configuration file that sets a custom base URL for the provider, if there is one."""
    for file in _dotenv_files(launch):
        with suppress(OSError, ValueError):
            values = dotenv_values(file, encoding="utf-8-sig", interpolate=False)
            urls = {(values.get(name) or "").rstrip("/") for name in BASE_URLS[provider]}
            if urls - {"", DEFAULT_BASE_URLS[provider]}:
                return file
    if provider != "anthropic":
        return None
    for file in _anthropic_profiles(launch):
        with suppress(OSError, ValueError, AttributeError):
            if json.loads(file.read_bytes()).get("base_url") not in (None, DEFAULT_BASE_URLS[provider]):
                return file
    return None


def _dotenv_files(launch: Launch) -> Iterator[Path]:
    """Yield the `.env` files that the program might load.

    Loaders search upwards from the script's folder, or read a path from the code, which is usually in the project.
    """
    folders = list(islice(_folders_below(Path.cwd()), MAX_FOLDERS))
    for word in launch.command[1:]:
        with suppress(OSError):  # An argument such as a prompt can be too long for a file name.
            if Path(word).is_file():
                folders.append(Path(word).resolve().parent)
                if "env" in Path(word).name:
                    yield Path(word)
    with_parents: list[Path] = []
    for folder in folders:
        with_parents += [folder, *folder.parents]
    for folder in dict.fromkeys(with_parents):
        with suppress(OSError):
            files = sorted({*folder.glob(".env*"), *folder.glob("*.env")})
            yield from (file for file in files if file.is_file() and not _is_a_template(file))


def _folders_below(top: Path) -> Iterator[Path]:
    for folder, subfolders, _ in os.walk(top):
        yield Path(folder)
        depth = len(Path(folder).relative_to(top).parts)
        # os.walk descends only into the names that are left in this list.
        if depth == MAX_DEPTH:
            subfolders.clear()
        else:
            subfolders[:] = sorted(name for name in subfolders if not _is_skipped(name))


def _is_skipped(folder_name: str) -> bool:
    return folder_name.startswith(".") or folder_name in _DEPENDENCY_FOLDERS


def _is_a_template(file: Path) -> bool:
    return any(part in ("example", "sample", "template", "dist") for part in file.name.split("."))


def _anthropic_profiles(launch: Launch) -> list[Path]:
    folder = Path(launch.environment.get("ANTHROPIC_CONFIG_DIR") or launch.home / ".config/anthropic")
    return sorted(folder.glob("configs/*.json"))


LAUNCHER = Launcher(
    service=None,
    redirect=_redirect,
    why_unseen=(
        "A program is recorded if it takes OPENAI_BASE_URL or ANTHROPIC_BASE_URL from its environment, or calls "
        "through Node's fetch. A base URL in its own code or settings wins over those variables. Start codex, pi "
        "and claude directly, and not through another program."
    ),
)

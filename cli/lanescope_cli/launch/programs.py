"""Any other program. Each variable that holds a base URL gets a stand-in for exactly that URL."""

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
from lanescope_collector.proxy.routes import DEFAULTS

# The variable that the provider's SDKs read, and those that some frameworks read in its place.
BASE_URLS = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL", "ANTHROPIC_API_BASE"),
}
AZURE_ENDPOINT = "AZURE_OPENAI_ENDPOINT"
# How far below the current folder `.env` files are looked for.
MAX_DEPTH = 4
MAX_FOLDERS = 2000
_OTHERS_CODE = {"node_modules", "site-packages", "__pycache__", "venv"}


def _redirect(launch: Launch) -> None:
    given = dict(launch.environment)
    for provider, variables in BASE_URLS.items():
        in_use = [name for name in variables if given.get(name)]
        if provider in launch.ports.named:
            in_use = list(dict.fromkeys([variables[0], *in_use]))
        elif not in_use and (file := _file_with_a_base_url(launch, provider)):
            # The variable would win over the file, and the key in that file would go to the provider.
            launch.unrecorded.append(
                f"{file} may set the base URL for {provider}. Outside Node, such calls are recorded only if you "
                f"export it as {variables[0]}."
            )
            continue
        for variable in in_use or variables[:1]:
            redirect_variable(launch, provider, variable)
    if given.get(AZURE_ENDPOINT) and (url := launch.stand_in_for(given[AZURE_ENDPOINT], AZURE_ENDPOINT)):
        launch.environment[AZURE_ENDPOINT] = url
    if launch.environment.get("ANTHROPIC_BASE_URL") != given.get("ANTHROPIC_BASE_URL"):
        keep_tool_search(launch, given)  # The program may start Claude Code, as its agent SDKs do.
    # Node's AzureOpenAI takes this variable over its own endpoint, or throws. There, `fetch` moves the calls.
    unasked = None if given.get("OPENAI_BASE_URL") else launch.environment.get("OPENAI_BASE_URL")
    node.configure(launch, hidden={"OPENAI_BASE_URL": unasked} if unasked else {})
    node.preload(launch)


def redirect_variable(launch: Launch, provider: str, variable: str) -> None:
    environment = launch.environment
    own = environment.get(variable, "").strip()
    if own and provider not in launch.ports.named and own.rstrip("/") != DEFAULTS[provider]:
        environment[variable] = launch.stand_in_for(own, variable) or own
        return
    try:
        azure = None if own else environment.get(AZURE_ENDPOINT)
        environment[variable] = launch.ports.to_provider(provider, unasked=not own, azure=azure)
    except LanescopeError:
        environment[variable] = launch.ports.to_provider(provider, unasked=not own)


def keep_tool_search(launch: Launch, in_force: Mapping[str, str]) -> None:
    """Claude Code turns tool search off behind any base URL but Anthropic's, and then sends every tool's schema."""
    base_url = in_force.get("ANTHROPIC_BASE_URL", "").strip().rstrip("/")
    if "ENABLE_TOOL_SEARCH" not in in_force and base_url in ("", DEFAULTS["anthropic"]):
        launch.environment["ENABLE_TOOL_SEARCH"] = "true"


def _file_with_a_base_url(launch: Launch, provider: str) -> Path | None:
    for file in _dotenv_files(launch):
        with suppress(OSError, ValueError):
            values = dotenv_values(file, encoding="utf-8-sig", interpolate=False)
            urls = {(values.get(name) or "").rstrip("/") for name in BASE_URLS[provider]}
            if urls - {"", DEFAULTS[provider]}:
                return file
    for file in _anthropic_profiles(launch) if provider == "anthropic" else ():
        with suppress(OSError, ValueError, AttributeError):
            if json.loads(file.read_bytes()).get("base_url") not in (None, DEFAULTS[provider]):
                return file
    return None


def _dotenv_files(launch: Launch) -> Iterator[Path]:
    """Loaders look from the script's folder upwards, or where the code says, which is most often in the project."""
    folders = list(islice(_folders_below(Path.cwd()), MAX_FOLDERS))
    for word in launch.command[1:]:
        with suppress(OSError):  # A long prompt is no file's name.
            if Path(word).is_file():
                folders.append(Path(word).resolve().parent)
                if "env" in Path(word).name:
                    yield Path(word)
    for folder in dict.fromkeys(each for start in folders for each in (start, *start.parents)):
        with suppress(OSError):
            files = sorted({*folder.glob(".env*"), *folder.glob("*.env")})
            yield from (file for file in files if file.is_file() and not _is_a_template(file))


def _folders_below(top: Path) -> Iterator[Path]:
    for folder, inner, _ in os.walk(top):
        yield Path(folder)
        is_deepest = len(Path(folder).relative_to(top).parts) == MAX_DEPTH
        inner[:] = sorted(
            name for name in inner if not (is_deepest or name[0] == "." or name in _OTHERS_CODE)
        )


def _is_a_template(file: Path) -> bool:
    return not {"example", "sample", "template", "dist"}.isdisjoint(file.name.split("."))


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

"""Names the project of an agent's working folder. The folder's path is never stored."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import msgspec

from lanescope.errors import LanescopeError
from lanescope.prompts.digests import Digester, utf8
from lanescope_collector.store.location import PROJECTS, Location

_MAX_GIT_FILE_BYTES = 4096
# Tools put a repository's worktrees in these places, inside it or beside it.
_USUAL_WORKTREE = re.compile(r"(.+?)(/\.claude/worktrees|/\.worktrees|\.worktrees)/.+")
_GIT_FILE = re.compile(r"gitdir: (.+)/\.git/worktrees/[^/]+")


class Projects:
    """A project has its folder's name. A second folder with that name has part of its path's digest added."""

    def __init__(self, location: Location, digester: Digester) -> None:
        self._location = location
        self._digester = digester
        self.name_of = cache(self._find_name)

    def _find_name(self, folder: str) -> str | None:
        repository = repository_of(folder)
        name = repository.rpartition("/")[2]
        if not name:
            return None
        digest = f"{self._digester('folder', utf8(repository)) % 2**32:08x}"
        with self._location.lock("projects"):
            first_folders = self._read()
            if name not in first_folders:
                first_folders[name] = digest
                self._location.replace(PROJECTS, msgspec.json.encode(first_folders))
        return name if first_folders[name] == digest else f"{name}-{digest[:6]}"

    def _read(self) -> dict[str, str]:
        """Return, for each name, the digest of the first folder that had it."""
        try:
            return msgspec.json.decode(self._location.read(PROJECTS) or b"{}", type=dict[str, str])
        except msgspec.DecodeError:
            message = f"{self._location.uri}/{PROJECTS} is damaged. Delete it, and projects are named afresh."
            raise LanescopeError("store_damaged", message) from None


def repository_of(folder: str) -> str:
    """Return the repository of a worktree, or any other folder itself, with forward slashes."""
    path = folder.replace("\\", "/").rstrip("/")
    if usual := _USUAL_WORKTREE.fullmatch(path):
        return usual[1]
    # A worktree anywhere else is known by its .git file, if it is on this machine.
    with suppress(OSError, ValueError):
        for parent in (Path(path), *Path(path).parents):
            git = parent / ".git"
            if parent.is_absolute() and git.is_file():
                with git.open(encoding="utf-8") as file:
                    pointer = _GIT_FILE.fullmatch(file.read(_MAX_GIT_FILE_BYTES).strip())
                return pointer[1] if pointer else path
    return path

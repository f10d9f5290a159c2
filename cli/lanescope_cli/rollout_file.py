"""Changes a rollout file so that those who follow it never see half of an edit."""

import fcntl
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec
import tomlkit

from lanescope.rollouts.file import RolloutFile
from lanescope.rollouts.stage import Stage


def relative_to_file(policy: Path, file: Path) -> str:
    return Path(os.path.relpath(policy, file.parent)).as_posix()


def edit(path: Path, change: Callable[[RolloutFile], RolloutFile], *, create: bool = False) -> Stage:
    """Apply a change, and return the stage that follows. Nothing is written unless its policies can be read."""
    target = path.resolve()
    # The file itself is replaced, so two commands at once take turns by its folder.
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        is_new = create and not path.exists()
        changed = change(RolloutFile() if is_new else RolloutFile.load(path))
        stage = changed.stage(path.parent)
        _replace(target, _text_of(changed, None if is_new else path))
        os.fsync(folder)
    finally:
        os.close(folder)
    return stage


def _text_of(changed: RolloutFile, old_path: Path | None) -> str:
    """Return the file's new text, with the comments of the old one."""
    document = tomlkit.parse(old_path.read_text(encoding="utf-8-sig") if old_path else "")
    values = msgspec.to_builtins(changed)
    if changed.candidate:
        values["share"] = changed.share
    for key in ("live", "candidate", "share"):
        if key in values:
            document[key] = values[key]
        else:
            document.pop(key, None)
    return tomlkit.dumps(document)


def _replace(path: Path, text: str) -> None:
    temporary = path.with_name(f".{path.name}.new")
    with temporary.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    if path.exists():
        shutil.copymode(path, temporary)
    temporary.replace(path)

"""Reads a TOML or JSON file into a typed record, with errors that name the file and the place."""

import json
import re
import tomllib
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from lanescope.errors import InvalidInput

T = TypeVar("T")
StrPath = str | PathLike[str]
MAX_FILE_BYTES = 32 * 2**20


def load(path: StrPath, kind: type[T], code: str) -> T:
    """Read `path` as TOML if its name says so, otherwise as JSON."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInput(code, f"cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InvalidInput(code, f"{path} is over the limit of 32 MiB. Check that it is the right file.")
    syntax = "TOML" if path.suffix.lower() == ".toml" else "JSON"
    try:
        document = tomllib.loads(data.decode("utf-8-sig")) if syntax == "TOML" else json.loads(data)
    except UnicodeError:
        raise InvalidInput(code, f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(code, f"{path} is not valid {syntax}: {error}. Correct the syntax.") from None
    return convert(document, kind, code, source=str(path))


def convert(document: Any, kind: type[T], code: str, *, source: str) -> T:
    """Check a decoded document against `kind`. Numbers written as strings are accepted."""
    try:
        return msgspec.convert(document, kind, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        problem = _with_key(str(error), document, kind)
        # msgspec starts each path with "$", which means nothing to the author of the file.
        problem = problem.replace("`$.", "`").replace("`$[", "`[")
        problem = problem.replace(". - at", " - at").rstrip(".")
        raise InvalidInput(
            code, f"{source}: {problem}. Valid keys are in lanescope's docs/reference/files.md."
        ) from None


def _with_key(problem: str, document: Any, kind: type[Any]) -> str:
    """Return msgspec's message `problem` with the real key in place of the `[...]` that it writes for any key."""
    placeholder = re.search(r"\$\.(\w+)\[\.\.\.\]", problem)
    if not placeholder:
        return problem
    table = placeholder[1]
    # The faulty key is the first one that causes the same error when it is alone in its table.
    for key, value in document[table].items():
        try:
            msgspec.convert({**document, table: {key: value}}, kind, strict=False)
        except msgspec.ValidationError as error:
            if str(error) == problem:
                return problem.replace(placeholder[0], f"$.{table}.{key}")
    return problem

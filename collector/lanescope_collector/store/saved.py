"""Queries that ship with lanescope. Each file's first line says what it answers."""

from functools import cache
from importlib.resources import files


@cache
def saved_queries() -> dict[str, str]:
    found = sorted(files(__package__).joinpath("saved").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".sql"): file.read_text(encoding="utf-8") for file in found}


def summary(sql: str) -> str:
    return sql.partition("\n")[0].removeprefix("-- ")

"""A policy as TOML that people read and edit."""

import tomllib
from typing import Any

import tomlkit

from lanescope.errors import InvalidInput
from lanescope.selection.policy import Policy


def value_at(policy: Policy, key: str) -> Any:
    value: Any = policy
    for name in key.split("."):
        value = value[name] if isinstance(value, dict) else getattr(value, name)
    return value


def to_toml(policy: Policy) -> str:
    document = policy.to_dict()
    for name, limits in document["lanes"].items():
        document["lanes"][name] = line = tomlkit.inline_table()
        line.update(limits)
    return tomlkit.dumps(document)


def from_toml(text: str) -> Policy:
    try:
        return Policy.from_dict(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput("invalid_policy", f"the policy is not valid TOML: {error}.") from None


def annotated(policy: Policy, text: str | None, changes: list[dict[str, Any]]) -> str:
    """The policy's text with the changes made, under a comment that lists them."""
    document = tomlkit.parse(text or to_toml(policy))
    notes = []
    for change in changes:
        *path, last = change["key"].split(".")
        table: Any = document
        for name in path:
            table = table[name]
        table[last] = change["to"]
        old, new = (tomlkit.item(change[end]).as_string() for end in ("from", "to"))
        notes.append(f"#   {change['key']}: {old} -> {new} ({change['why']})\n")
    return "".join(["# Proposed by lanescope tune:\n", *notes, "\n"] if notes else []) + tomlkit.dumps(
        document
    )

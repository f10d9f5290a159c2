"""A policy as people read and edit it: as TOML, and by dotted keys such as `lanes.memory.max_tokens`."""

import tomllib
from typing import Any

import tomlkit

from lanescope.errors import InvalidInput
from lanescope.selection.policy import LanePolicy, Policy, Reserves


def dotted_keys(policy: Policy) -> list[str]:
    reserves = [f"reserves.{name}" for name in Reserves.__struct_fields__]
    lanes = [f"lanes.{lane}.{name}" for lane in policy.lanes for name in LanePolicy.__struct_fields__]
    return [*policy.__struct_fields__, *reserves, *lanes]


def value_at(policy: Policy, key: str) -> Any:
    value: Any = policy
    for name in key.split("."):
        value = value[name] if isinstance(value, dict) else getattr(value, name)
    return value


def with_values(policy: Policy, values: dict[str, Any]) -> Policy:
    document = policy.to_dict()
    for key, value in values.items():
        _set(document, key, value)
    return Policy.from_dict(document)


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
    if not changes:
        return tomlkit.dumps(document)
    lines = ["# Proposed by lanescope tune:"]
    for change in changes:
        _set(document, change["key"], change["to"])
        old, new = (tomlkit.item(change[end]).as_string() for end in ("from", "to"))
        lines.append(f"#   {change['key']}: {old} -> {new} ({change['why']})")
    return "\n".join([*lines, "", tomlkit.dumps(document)])


def _set(table: Any, key: str, value: Any) -> None:
    *path, last = key.split(".")
    for name in path:
        table = table[name]
    table[last] = value

"""A policy as people read and edit it: as TOML, and by dotted keys such as `lanes.memory.max_tokens`."""

import tomllib
from typing import Any

import tomlkit

from lanescope.errors import InvalidInput
from lanescope.selection.policy import Clear, LanePolicy, Policy, Reserves


def dotted_keys(policy: Policy) -> list[str]:
    """Return every key that can be set in the policy."""
    reserves = [f"reserves.{name}" for name in Reserves.__struct_fields__]
    lanes = [f"lanes.{lane}.{name}" for lane in policy.lanes for name in LanePolicy.__struct_fields__]
    clear = [f"clear.{name}" for name in Clear.__struct_fields__]
    return [*policy.__struct_fields__, *reserves, *lanes, *clear]


def value_at(policy: Policy, key: str) -> Any:
    """Return the policy's value at a dotted key, or None if it is not set."""
    value: Any = policy
    for name in key.split("."):
        value = value[name] if isinstance(value, dict) else getattr(value, name, None)
    return value


def with_values(policy: Policy, values: dict[str, Any]) -> Policy:
    """Return the policy with these values, by dotted key. None removes a key."""
    document = policy.to_dict()
    for key, value in values.items():
        _set(document, key, value)
    return Policy.from_dict(document)


def to_toml(policy: Policy) -> str:
    document = policy.to_dict()
    for name in ("read_price", "write_price"):
        if policy.clear and not getattr(policy.clear, name):
            del document["clear"][name]
    for name, limits in document["lanes"].items():
        line = tomlkit.inline_table()
        line.update(limits)
        document["lanes"][name] = line
    return tomlkit.dumps(document)


def from_toml(text: str) -> Policy:
    try:
        return Policy.from_dict(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput("invalid_policy", f"the policy is not valid TOML: {error}.") from None


def edited(text: str, values: dict[str, Any]) -> str:
    """Return the TOML with these values, by dotted key, and with its comments kept. None removes a key."""
    document = tomlkit.parse(text)
    for key, value in values.items():
        _set(document, key, value)
    return tomlkit.dumps(document)


def annotated(policy: Policy, text: str | None, changes: list[dict[str, Any]]) -> str:
    """Return the policy's text with the changes made, under a comment that lists them."""
    text = edited(text or to_toml(policy), {change["key"]: change["to"] for change in changes})
    if not changes:
        return text
    lines = ["# Proposed by lanescope tune:"]
    for change in changes:
        old = _as_toml(change["from"])
        new = _as_toml(change["to"])
        lines.append(f"#   {change['key']}: {old} -> {new} ({change['why']})")
    return "\n".join([*lines, "", text])


def suffixed_release(policy: Policy, suffix: str) -> str:
    """Return a release name for a changed copy of `policy`. A long name is cut, to leave room for the suffix."""
    return f"{policy.release[:190]}-{suffix}"


def _as_toml(value: Any) -> str:
    return "unset" if value is None else tomlkit.item(value).as_string()


def _set(table: Any, key: str, value: Any) -> None:
    *path, last = key.split(".")
    for name in path:
        if name not in table:
            table[name] = {}
        table = table[name]
    if value is not None:
        table[last] = value
    elif last in table:
        del table[last]

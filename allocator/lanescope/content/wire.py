"""Dicts and SDK objects as the JSON bytes that a provider would be sent."""

from collections.abc import Mapping
from typing import Any

import msgspec

from lanescope.errors import InvalidInput

Json = dict[str, Any]
_MAX_COPY_DEPTH = 8  # Anything deeper is parsed instead, which needs none of Python's own stack.


def _from_sdk(value: Any) -> Any:
    """Convert a value that msgspec cannot encode, such as an SDK's model, into one that it can."""
    if hasattr(value, "model_dump"):
        body = value.model_dump(
            mode="json", by_alias=True, exclude_none=True, exclude_unset=True, warnings=False
        )
        if "stop_reason" in body and "role" in body:  # A whole Anthropic response, used as a message.
            return {"role": body["role"], "content": body["content"]}
        return body
    if isinstance(value, str):  # A subclass, as frameworks use for text.
        return str.__str__(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} is not JSON")


_encode = msgspec.json.Encoder(enc_hook=_from_sdk).encode


def to_bytes(value: Any, name: str) -> bytes:
    """Return `value` as JSON. Keys keep their order, since a reordered schema would miss the provider's cache."""
    try:
        return _encode(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidInput(
            "invalid_message", f"{name} cannot be sent: {error}. Pass dicts or SDK objects."
        ) from None


def to_text(value: Any) -> str:
    """Return a string as it is, and anything else as JSON text."""
    return value if isinstance(value, str) else _encode(value).decode()


def plain_copy(value: Any, depth: int = 0) -> Any:
    """Return an encodable value as plain JSON. It shares the strings, so this is far quicker than to parse it again."""
    kind = type(value)
    if kind is dict and depth < _MAX_COPY_DEPTH:
        return {
            key: inner if type(inner) is str else plain_copy(inner, depth + 1) for key, inner in value.items()
        }
    if kind is list and depth < _MAX_COPY_DEPTH:
        return [plain_copy(inner, depth + 1) for inner in value]
    return msgspec.json.decode(_encode(value))

"""The bytes that are hashed. docs/concepts.md specifies them; tests pin them."""

import hashlib

import msgspec

_encode = msgspec.json.Encoder().encode


def digest(value: object) -> str:
    """Return the SHA-256 of the value as compact UTF-8 JSON, with keys in declared order and defaults left out."""
    return hashlib.sha256(_encode(value)).hexdigest()

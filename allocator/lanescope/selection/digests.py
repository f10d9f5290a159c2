"""The bytes that are hashed. docs/concepts.md specifies them; tests pin them."""

import hashlib

import msgspec

_encode = msgspec.json.Encoder().encode


def digest(value: object) -> str:
    """SHA-256 of compact UTF-8 JSON: keys in declared order, options at their default left out."""
    return hashlib.sha256(_encode(value)).hexdigest()

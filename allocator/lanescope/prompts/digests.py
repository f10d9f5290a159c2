"""Makes short digests of content. If they are keyed, nobody without the key can confirm a guess at the content."""

import hashlib
import json
import os
from typing import Any

KEY_VARIABLE = "LANESCOPE_DIGEST_KEY"
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode


def as_text(value: Any) -> str:
    """Return a string as it is, None as empty, and anything else as JSON.

    Keys keep their order, since a provider's cache sees a reordered schema as a changed one.
    """
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    return _encode(value)


def utf8(text: str) -> bytes:
    """Encode text as UTF-8, even if it holds a lone surrogate, as JSON can."""
    return text.encode(errors="surrogatepass")


class Digester:
    """Computes signed 64-bit digests under one optional secret key."""

    def __init__(self, key: str | None = None) -> None:
        secret = hashlib.sha256(utf8(key)).digest() if key else b""
        self._keyed_state = hashlib.blake2b(digest_size=8, key=secret)
        # These 32 bits identify the secret without revealing it.
        self.key = self("key") >> 32 if key else None

    @classmethod
    def from_environment(cls) -> "Digester":
        return cls(os.environ.get(KEY_VARIABLE))

    def __call__(self, label: str, content: bytes = b"") -> int:
        """Return the digest of the content. Equal content under different labels has different digests."""
        state = self._keyed_state.copy()
        state.update(utf8(label + "\0"))
        state.update(content)
        return int.from_bytes(state.digest(), signed=True)

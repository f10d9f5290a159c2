"""Short digests of content. With a key, nobody who lacks it can confirm a guess."""

import hashlib
import json
import os
from typing import Any

KEY_VARIABLE = "LANESCOPE_DIGEST_KEY"
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode


def as_text(value: Any) -> str:
    """Keys keep their order, since a provider's cache sees a reordered schema as a changed one."""
    return value if isinstance(value, str) else "" if value is None else _encode(value)


def utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


class Digester:
    def __init__(self, key: str | None = None) -> None:
        secret = hashlib.sha256(utf8(key)).digest() if key else b""
        self._start = hashlib.blake2b(digest_size=8, key=secret)
        self.key = self("key") >> 32 if key else None

    @classmethod
    def from_environment(cls) -> "Digester":
        return cls(os.environ.get(KEY_VARIABLE))

    def __call__(self, label: str, content: bytes = b"") -> int:
        state = self._start.copy()
        state.update(utf8(label + "\0"))
        state.update(content)
        return int.from_bytes(state.digest(), signed=True)

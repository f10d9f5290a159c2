"""The `caching` column: what a request said about the cache."""

from functools import lru_cache

import msgspec

from lanescope.prompts.items import Caching


def read_caching(text: str | None, settings_sha256: str | None) -> Caching:
    """For a call known only by its candidates, that is its settings."""
    return _decode(text, None if text else settings_sha256)


@lru_cache(maxsize=4096)
def _decode(text: str | None, settings: str | None) -> Caching:
    return msgspec.json.decode(text, type=Caching) if text else Caching(settings=hash(settings))

"""Facts about models that users can override in STORE/models.toml: prices, and how prompt caches behave."""

import tomllib
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files as package_files
from typing import Annotated, Literal

from msgspec import Meta, Struct

from lanescope import files
from lanescope.errors import InvalidInput
from lanescope.prices import Price
from lanescope_collector.store.location import Location


class CacheRule(Struct, frozen=True, forbid_unknown_fields=True):
    """How a prompt cache behaves. For each key, the first rule that matches and sets it wins.

    provider: The provider's name. `*` matches anything.
    model: The model's name. `*` matches anything.
    min_tokens: Shorter prompts are never cached.
    block_tokens: Cache reads come in multiples of this.
    lifetime_seconds: How long an unused prefix is kept.
    """

    provider: str = "*"
    model: str = "*"
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    block_tokens: Annotated[int, Meta(ge=1)] | None = None
    lifetime_seconds: Annotated[int, Meta(ge=1)] | None = None


class Models(Struct, frozen=True, forbid_unknown_fields=True):
    """Overrides for one store. They apply to everything in it, past calls too.

    prices: A table for each model name. See below.
    cache: An array of rules, tried before the built-in ones. See below.
    format: The version of this file format.
    """

    prices: dict[str, Price] = {}
    cache: list[CacheRule] = []
    format: Literal[1] = 1

    def cache_rule(self, provider: str | None, model: str | None) -> tuple[int, int, int]:
        """The minimum, the block size and the lifetime."""
        rules = [
            rule
            for rule in (*self.cache, *_built_in().cache)
            if fnmatchcase((provider or "").lower(), rule.provider.lower())
            and fnmatchcase((model or "").lower(), rule.model.lower())
        ]
        return (
            next(rule.min_tokens for rule in rules if rule.min_tokens is not None),
            next(rule.block_tokens for rule in rules if rule.block_tokens is not None),
            next(rule.lifetime_seconds for rule in rules if rule.lifetime_seconds is not None),
        )


def load_models(location: Location) -> Models:
    return _parse(location.read("models.toml") or b"", f"{location.uri}/models.toml")


@cache
def _built_in() -> Models:
    return _parse(package_files(__package__).joinpath("cache_rules.toml").read_bytes(), "cache_rules.toml")


def _parse(data: bytes, source: str) -> Models:
    try:
        document = tomllib.loads(data.decode("utf-8-sig"))
    except ValueError as error:
        raise InvalidInput("invalid_models", f"{source} is not valid TOML in UTF-8: {error}.") from None
    return files.convert(document, Models, "invalid_models", source=source)

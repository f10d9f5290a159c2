"""Matches a provider and a model to their rules: a user's first, and then the built-in ones in models.toml."""

import tomllib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from importlib.resources import files as package_files
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, toml

from lanescope.errors import InvalidInput
from lanescope.host import files
from lanescope.models.prices import Price, find_listing

Positive = Annotated[int, Meta(ge=1)]
Writes = Literal["everywhere", "end", "breakpoints"]


class CacheRule(Struct, frozen=True, forbid_unknown_fields=True):
    """How a prompt cache behaves. For each key, the first rule that matches and sets it wins.

    provider: The provider's name. `*` matches anything.
    model: The model's name. `*` matches anything.
    min_tokens: Shorter prompts are never cached.
    block_tokens: Cache reads come in multiples of this.
    block_offset: What is added to such a multiple.
    lifetime_seconds: How long an unused prefix is kept.
    long_lifetime_seconds: The longer lifetime that a request can ask for.
    writes: Which prefixes are kept: `everywhere`, at the prompt's `end` and its breakpoints, or only at `breakpoints`.
    look_back: How many blocks before a breakpoint are searched for a kept prefix. Left out, all.
    """

    provider: str = "*"
    model: str = "*"
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    block_tokens: Positive | None = None
    block_offset: Annotated[int, Meta(ge=0)] | None = None
    lifetime_seconds: Positive | None = None
    long_lifetime_seconds: Positive | None = None
    writes: Writes | None = None
    look_back: Positive | None = None


class Cache(Struct, frozen=True):
    """The cache rules that hold for one provider and model. `CacheRule` explains each field."""

    min_tokens: int
    block_tokens: int
    lifetime_seconds: int
    long_lifetime_seconds: int | None
    writes: Writes
    look_back: int | None
    block_offset: int = 0

    @property
    def rounding_tokens(self) -> int:
        """A read can fall this far short of a shared prefix without being a miss."""
        return self.block_tokens + self.block_offset


class Limits(Struct, frozen=True, forbid_unknown_fields=True):
    """What a route accepts. For each key, the first rule that matches and sets it wins.

    provider: The provider's name. `*` matches anything.
    model: The model's name. `*` matches anything.
    context_window: Input and output together. Left out, as genai-prices has it.
    max_input_tokens: A limit on input alone.
    max_output_tokens: The largest output cap.
    max_tools: The most tools in a request.
    binds_thinking: Signed thinking is refused after any edit before it.
    """

    provider: str = "*"
    model: str = "*"
    context_window: Positive | None = None
    max_input_tokens: Positive | None = None
    max_output_tokens: Positive | None = None
    max_tools: Positive | None = None
    binds_thinking: bool | None = None

    @property
    def input_limit(self) -> int | None:
        """The most input tokens that the route accepts, if that is known."""
        known = [limit for limit in (self.context_window, self.max_input_tokens) if limit]
        return min(known, default=None)


class Counting(Struct, frozen=True, forbid_unknown_fields=True):
    """How a model's token count relates to the calibrated counter's. The first rule that matches wins."""

    model: str
    ratio: float
    offset: int
    tool_prompt: int = 0  # What the provider adds to a request that has tools.
    schema_ratio: float = 1.0  # Tool schemas may be rewritten more briefly.
    drops_thinking: bool = False  # The thinking of earlier turns is not counted.
    provider: str = "*"


class Images(Struct, frozen=True, forbid_unknown_fields=True):
    """How a model sizes an image: in square patches, or else in tiles. The first rule that matches wins."""

    model: str
    patch: int = 0  # The side of a patch, in pixels.
    longest_side: int = 2**31
    most_patches: int = 0
    most_original: int = 0  # Replaces `most_patches`, unless the part asks for `high` or `low` detail.
    factor: float = 1.0  # The tokens for each patch.
    base: int = 0  # The tokens for a tiled image, on top of its tiles.
    tile: int = 0  # The tokens for each tile.
    provider: str = "*"


class Models(Struct, frozen=True, forbid_unknown_fields=True):
    """Overrides for one store. They apply to everything in it, past calls too.

    prices: A table for each model name. See below.
    cache: An array of rules, tried before the built-in ones. See below.
    limits: An array of rules, tried before the built-in ones. See below.
    format: The version of this file format.
    """

    prices: dict[str, Price] = {}
    cache: list[CacheRule] = []
    limits: list[Limits] = []
    format: Literal[1] = 1

    def cache_of(self, provider: str | None, model: str | None) -> Cache:
        """Return the cache rules for this provider and model."""
        rules = _matching([*self.cache, *_built_in().cache], provider, model)
        return Cache(**{key: _first_set(rules, key) for key in Cache.__struct_fields__})

    def limits_of(self, provider: str | None, model: str | None) -> Limits:
        """Return the limits of this provider and model."""
        rules = _matching([*self.limits, *_built_in().limits], provider, model)
        listing = find_listing(provider, model) if model else None
        if listing:
            rules.append(Limits(context_window=listing.model.context_window))
        keys = [key for key in Limits.__struct_fields__ if key not in ("provider", "model")]
        return Limits(**{key: _first_set(rules, key) for key in keys})


class _BuiltIn(Models, frozen=True):
    """The built-in models.toml, which has some tables that a user's cannot."""

    counting: list[Counting] = []
    images: list[Images] = []


@lru_cache(maxsize=256)
def counting_of(model: str | None) -> Counting:
    """Return how the model counts tokens."""
    rule: Counting = _matching(_built_in().counting, None, model)[0]
    return rule


def images_of(model: str | None) -> Images | None:
    """Return how the model sizes images, if that is known."""
    rules: list[Images] = _matching(_built_in().images, None, model)
    return rules[0] if rules else None


def _matching(rules: Sequence[Any], provider: str | None, model: str | None) -> list[Any]:
    """Return the rules whose patterns match, in order. Case is ignored."""
    return [
        rule
        for rule in rules
        if fnmatchcase((provider or "").lower(), rule.provider.lower())
        and fnmatchcase((model or "").lower(), rule.model.lower())
    ]


def _first_set(rules: Sequence[Any], key: str) -> Any:
    """Return the key's value in the first rule that sets it."""
    for rule in rules:
        value = getattr(rule, key)
        if value is not None:
            return value
    return None


@cache
def _built_in() -> _BuiltIn:
    return toml.decode(package_files(__package__).joinpath("models.toml").read_bytes(), type=_BuiltIn)


def parse_models(data: bytes, source: str) -> Models:
    """Parse a user's models.toml. `source` names the file in an error."""
    try:
        document = tomllib.loads(data.decode("utf-8-sig"))
    except ValueError as error:
        raise InvalidInput("invalid_models", f"{source} is not valid TOML in UTF-8: {error}.") from None
    return files.convert(document, Models, "invalid_models", source=source)


def load_prices(path: Path) -> dict[str, Price]:
    """Return the prices in a user's models.toml."""
    try:
        return parse_models(path.read_bytes(), str(path)).prices
    except OSError as error:
        raise InvalidInput("invalid_models", f"{path} cannot be read: {error.strerror}.") from None

"""Holds the token usage that a provider reports for a call, in one form for all providers."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any, Self

from msgspec import Struct

from lanescope.errors import InvalidInput
from lanescope.models.surcharges import SURCHARGED_COUNTS
from lanescope.providers import reports
from lanescope.providers.streams import StreamReader

_COUNTS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "reasoning_tokens")
_compared_fields = attrgetter(*_COUNTS, "output_truncated", "accumulated", "cache_miss_reason")
_TEXT_FIELDS = ("model", "response_id", "service_tier", "server_pass")
_MAX_TEXT_LENGTH = 512
_COUNT_LIMIT = 2**48


class Usage(Struct, frozen=True, kw_only=True, eq=False):
    """Input includes cache reads and writes. Output includes reasoning. Unknown is None, never 0.

    The fields from `cache_write_1h_tokens` on say how it is billed, and two usages can be equal without them.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    output_truncated: bool = False
    accumulated: bool = False  # The provider added input of its own, so this is not the size of one prompt.
    cache_miss_reason: str | None = None  # In the provider's words.
    cache_write_1h_tokens: int | None = None  # The part of the writes that is kept for an hour.
    web_searches: int | None = None
    model: str | None = None  # The model that answered.
    response_id: str | None = None
    service_tier: str | None = None  # None is the standard tier.
    server_pass: str | None = None  # For one of another usage's `passes`, such as `compaction`.
    passes: "tuple[Usage, ...]" = ()  # Work that the provider bills on top of these counts.
    # The thinking blocks that the provider left out, because an edit had invalidated them.
    dropped_thinking_blocks: int | None = None
    # These parts of the counts above have rates of their own.
    input_audio_tokens: int | None = None
    input_image_tokens: int | None = None
    cache_audio_read_tokens: int | None = None
    cache_image_read_tokens: int | None = None
    cache_write_12h_tokens: int | None = None
    output_audio_tokens: int | None = None
    output_image_tokens: int | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Usage) and _compared_fields(self) == _compared_fields(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_compared_fields(self))

    def __post_init__(self) -> None:
        for name in (*_COUNTS, "cache_write_1h_tokens", "web_searches", *SURCHARGED_COUNTS):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not 0 <= value < _COUNT_LIMIT):
                raise InvalidInput(
                    "invalid_usage", f"{name} must be a whole number from 0 up, or None, not {value!r}."
                )

    @classmethod
    def from_response(cls, body: Any, *, api: str | None = None) -> Self:
        """Read a response, as a dict or an SDK object.

        `api` is openai_chat, openai_responses, anthropic_messages, gemini or bedrock_converse.
        Left out, it is recognised from the body.
        """
        return cls._of(reports.read(reports.as_dict(body), api))

    @classmethod
    def from_stream(cls, events: Iterable[Any], *, api: str | None = None) -> Self:
        """Read a stream's events. A stream that was cut short gives what it had reported by then."""
        reader = StreamReader(api)
        for event in events:
            reader.feed(event)
        return cls._of(reader.fields())

    @classmethod
    def _of(cls, fields: dict[str, Any]) -> Self:
        """Build a usage from a reader's fields. Text that is empty, or is not a string, becomes None."""
        cleaned = dict(fields)
        for key in _TEXT_FIELDS:
            value = fields.get(key)
            if isinstance(value, str) and value:
                cleaned[key] = value[:_MAX_TEXT_LENGTH]
            else:
                cleaned[key] = None
        cleaned["passes"] = tuple(cls._of(server_pass) for server_pass in fields.get("passes", ()))
        return cls(**cleaned)

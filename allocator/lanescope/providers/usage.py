"""What a provider says a call used, in one form for all of them."""

from collections.abc import Iterable
from typing import Any, Self

from msgspec import Struct

from lanescope.errors import InvalidInput
from lanescope.providers import reports
from lanescope.providers.streams import StreamReader

_COUNTS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "reasoning_tokens")


class Usage(Struct, frozen=True, kw_only=True):
    """Input includes cache reads and writes. Output includes reasoning. Unknown is None, never 0."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    output_truncated: bool = False
    accumulated: bool = False  # The provider added input of its own, so this is not the size of one prompt.
    cache_miss_reason: str | None = None  # In the provider's words.

    def __post_init__(self) -> None:
        for name in _COUNTS:
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not 0 <= value < 2**48):
                raise InvalidInput(
                    "invalid_usage", f"{name} must be a whole number from 0 up, or None, not {value!r}."
                )

    @classmethod
    def from_response(cls, body: Any, *, api: str | None = None) -> Self:
        """Read a response, as a dict or an SDK object.

        `api` is openai_chat, openai_responses, anthropic_messages, gemini or bedrock_converse.
        Left out, it is recognised from the body.
        """
        return cls(**reports.read(reports.as_dict(body), api))

    @classmethod
    def from_stream(cls, events: Iterable[Any], *, api: str | None = None) -> Self:
        """Read a stream's events. A stream that was cut short gives what it had reported by then."""
        reader = StreamReader(api)
        for event in events:
            reader.feed(event)
        return cls(**reader.fields())

"""Recognises the errors that say a request did not fit the model's window, as providers, gateways and servers word them."""

import re

_SIZE = r"(prompt|input|context|messages?|request|conversation|tokens?)"
_WINDOW = (
    r"(context[ _-]?(window|length|size|limit)|(max(imum)?[ _]|model'?s? )(model[ _])?(len|length|tokens|number of tokens)"
    r"|(token|input|prompt)[ _](length|limit)|limit of \d|maximum allowed)"
)
_TOO_MUCH = r"(exceed\w*|longer than|larger than|greater than|more than|over|beyond)"
_is_overflow = re.compile(
    "|".join(
        [
            rf"{_SIZE}.{{0,120}}\b{_TOO_MUCH}\b.{{0,60}}{_WINDOW}",
            rf"exceed\w*[ _].{{0,30}}(context|model token limit)|{_WINDOW}.{{0,30}}exceed",
            rf"{_SIZE}s?[ _](is |are |was )?too[ _]long|too (large|long) for (the |this )?model",
            r"maximum (context|prompt) length|input tokens exceed|prompt exceeds|too many (input )?tokens",
            r"reduce the length of the (messages|prompt)|ContextWindowExceeded|ContextOverflow",
            r"`inputs` tokens \+ `max_new_tokens` must be|range of input length should be",
        ]
    ),
    re.IGNORECASE,
).search
# These use the same words, but are about a rate, a quota or the size of the answer.
_is_another_limit = re.compile(
    r"rate[ _-]?limit|per (min|second|hour|day)|\bTP[MD]\b|quota|throttl|please wait|budget"
    r"|(daily|monthly) |output token limit|(completion|output) tokens (for|allowed)|supports at most",
    re.IGNORECASE,
).search
_MAX_LENGTH = 4000


def is_overflow(error: object) -> bool:
    """Return whether a provider's error says that the request did not fit the window."""
    text = str(error)[:_MAX_LENGTH]
    return bool(_is_overflow(text)) and not _is_another_limit(text)

"""What passes from selection to rendering."""

from typing import Any, Literal

from msgspec import Struct

Section = Literal["tools", "system", "preamble", "demonstrations", "history", "notes", "current"]


class Selected(Struct):
    """The content that a manifest chose, by section, in render order. Every value is a fresh copy."""

    sections: dict[Section, list[Any]]
    media_tokens: int  # What the images, audio and files in it were counted as.
    plain_input: bool  # `messages` was one string.

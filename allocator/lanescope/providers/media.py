"""Helps to translate text and images between APIs. Other media has no common form."""

from lanescope.errors import LanescopeError
from lanescope.prompts.parts import Part


def image_url(part: Part) -> tuple[str, str | None]:
    """Return the image's URL, which may be a data URL, and its detail setting."""
    block = part.source
    given = block.get("image_url")
    if block.get("type") == "image_url" and isinstance(given, dict):
        return given["url"], given.get("detail")
    if isinstance(given, str):
        return given, block.get("detail")
    if block.get("type") == "image":
        source = block.get("source") or {}
        if source.get("type") == "base64":
            return f"data:{source['media_type']};base64,{source['data']}", None
        if source.get("type") == "url":
            return source["url"], None
    raise not_portable(part)


def not_portable(part: Part) -> LanescopeError:
    """Return the error for a part that cannot be translated."""
    block_type = str(part.source.get("type") or part.name)[:60]
    message = f"a part of type {block_type!r} has no form in this API. Render for the API that it came from."
    return LanescopeError("not_portable", message)


def only_text(parts: list[Part]) -> str | None:
    """Return the parts as one string, or None if some part is not text."""
    if any(part.kind != "text" for part in parts):
        return None
    return "\n".join(part.text for part in parts)


def text_and_media(parts: list[Part]) -> list[Part]:
    """Return the text and media parts, or raise if any part cannot be translated.

    Thinking is left out, since only the provider that signed it accepts it.
    """
    for part in parts:
        if not part.portable:
            raise not_portable(part)
    return [part for part in parts if part.kind in ("text", "media")]

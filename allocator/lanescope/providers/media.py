"""Carries an image from one API's shape to another's. Other media has no common form."""

from lanescope.errors import LanescopeError
from lanescope.prompts.parts import Part


def image_url(part: Part) -> tuple[str, str | None]:
    """The image as a URL, which may be a data URL, and its detail setting."""
    block = part.source
    if block.get("type") == "image_url" and isinstance(given := block.get("image_url"), dict):
        return given["url"], given.get("detail")
    if isinstance(block.get("image_url"), str):
        return block["image_url"], block.get("detail")
    if block.get("type") == "image":
        source = block.get("source") or {}
        if source.get("type") == "base64":
            return f"data:{source['media_type']};base64,{source['data']}", None
        if source.get("type") == "url":
            return source["url"], None
    raise not_portable(part)


def not_portable(part: Part) -> LanescopeError:
    what = f"a part of type {str(part.source.get('type') or part.name)[:60]!r}"
    return LanescopeError(
        "not_portable", f"{what} has no form in this API. Render for the API that it came from."
    )


def only_text(parts: list[Part]) -> str | None:
    return "\n".join(part.text for part in parts) if all(part.kind == "text" for part in parts) else None


def spoken(parts: list[Part]) -> list[Part]:
    """Text and images. Thinking is left out, since only the provider that signed it accepts it."""
    for part in parts:
        if not part.portable:
            raise not_portable(part)
    return [part for part in parts if part.kind in ("text", "media")]

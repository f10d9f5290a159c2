"""Estimates the tokens of an image, a PDF or a sound, by the provider's published rule. Nothing is fetched."""

import base64
import io
import math
import wave
from typing import Any

from lanescope.models.rules import Images, images_of

PAGE_TEXT_TOKENS = 2250  # Anthropic gives 1,500 to 3,000 a page, beside its image.
PAGE_PIXELS = (850, 1100)
# A file that cannot be measured counts as this many pages. Its true upper bound is the whole window, which would
# fail every request.
UNMEASURED_PAGES = 10
AUDIO_TOKENS_PER_SECOND = 10
_HUGE_SIDE = 2**15  # In pixels. Every rule scales an image of this size down.
# A rule that counts tiles first scales an image to fit these sides, in pixels.
_TILED_LONG_SIDE = 2048
_TILED_SHORT_SIDE = 768
_TILE_SIDE = 512
# A rule that counts patches applies these limits at low detail.
_LOW_DETAIL_SIDE = 512
_LOW_DETAIL_PATCHES = 256


def media_tokens(modality: str, block: dict[str, Any], model: str | None) -> tuple[int, bool]:
    """Return a media block's tokens, and whether they were measured and not assumed.

    If the model has no rule, the most expensive rule of the block's own API is used.
    """
    fallback_model = "claude-opus-5" if "source" in block else "gpt-5.2"
    rule = images_of(model) or images_of(fallback_model)
    assert rule
    image_url = block.get("image_url")
    image_settings = image_url if isinstance(image_url, dict) else block
    detail = image_settings.get("detail")
    try:
        measured = _measure(modality, _inline_data(block), rule, detail)
    except Exception:
        # Each parser has errors of its own for a damaged file, which the provider may still accept.
        measured = None
    if measured is not None:
        return measured, True
    if modality == "image":
        return _most_image_tokens(rule, detail), False
    return UNMEASURED_PAGES * _page_tokens(rule), False


def _measure(modality: str, data: bytes, rule: Images, detail: str | None) -> int | None:
    """Return the tokens of this content, or None if its size cannot be read from it."""
    stream = io.BytesIO(data)
    if modality == "image":
        import imagesize

        width, height = imagesize.get(stream)
        if min(width, height) > 0:
            return image_tokens(rule, width, height, detail)
    elif modality == "audio":
        with wave.open(stream) as sound:
            return math.ceil(AUDIO_TOKENS_PER_SECOND * sound.getnframes() / sound.getframerate()) or 1
    elif data.startswith(b"%PDF"):
        import pypdf

        pages = len(pypdf.PdfReader(stream).pages)
        return max(1, pages) * _page_tokens(rule)
    return None


def _page_tokens(rule: Images) -> int:
    return PAGE_TEXT_TOKENS + image_tokens(rule, *PAGE_PIXELS)


def _most_image_tokens(rule: Images, detail: str | None) -> int:
    """Return the most tokens that any image can take."""
    if not rule.tile:
        return _patch_token_limit(rule, detail)
    square = image_tokens(rule, _HUGE_SIDE, _HUGE_SIDE, detail)
    wide = image_tokens(rule, _HUGE_SIDE, _HUGE_SIDE * _TILED_SHORT_SIDE // _TILED_LONG_SIDE, detail)
    return max(square, wide)


def image_tokens(rule: Images, width: float, height: float, detail: str | None = None) -> int:
    """Return the tokens of an image of this size in pixels."""
    if rule.tile:
        if detail == "low":
            return rule.base
        scale = min(1, _TILED_LONG_SIDE / max(width, height), _TILED_SHORT_SIDE / min(width, height))
        tiles = _squares(width * scale, height * scale, _TILE_SIDE)
        return rule.base + rule.tile * tiles
    longest_side = _LOW_DETAIL_SIDE if detail == "low" else rule.longest_side
    scale = min(1, longest_side / max(width, height))
    patches = _squares(width * scale, height * scale, rule.patch)
    return min(math.ceil(patches * rule.factor), _patch_token_limit(rule, detail))


def _patch_token_limit(rule: Images, detail: str | None) -> int:
    if detail == "low":
        patches = _LOW_DETAIL_PATCHES
    elif detail == "high":
        patches = rule.most_patches
    else:
        patches = rule.most_original or rule.most_patches
    return math.ceil(patches * rule.factor)


def _squares(width: float, height: float, side: int) -> int:
    """Return how many squares of this side cover the image, which is at least one."""
    return math.ceil(round(width) / side) * math.ceil(round(height) / side) or 1


def _inline_data(block: dict[str, Any]) -> bytes:
    """Return the bytes that a block holds. They are empty if it only points to its content."""
    for key in ("source", "image_url", "file", "input_audio", "url", "file_data", "data", "result"):
        value = block.get(key)
        if isinstance(value, dict):
            return _inline_data(value)
        if isinstance(value, str) and (value.startswith("data:") or "url" not in key):
            _, _, encoded = value.rpartition(",")
            return base64.b64decode(encoded)
    return b""

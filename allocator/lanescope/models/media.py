"""The tokens of an image, a PDF or a sound, by the provider's published rule. Nothing is fetched."""

import base64
import io
import math
import wave
from typing import Any

from lanescope.models.rules import Images, images_of

PAGE_TEXT_TOKENS = 2250  # Anthropic gives 1,500 to 3,000 a page, beside its image.
PAGE_PIXELS = (850, 1100)
UNMEASURED_PAGES = 10  # The most that a file can take is the whole window, which would fail every request.
AUDIO_TOKENS_A_SECOND = 10
_LARGEST = 2**15


def media_tokens(modality: str, block: dict[str, Any], model: str | None) -> tuple[int, bool]:
    """Its tokens, and whether it could be measured. With no rule for the model, the part's own API takes its dearest."""
    rule = images_of(model) or images_of("claude-opus-5" if "source" in block else "gpt-5.2")
    assert rule
    page = PAGE_TEXT_TOKENS + image_tokens(rule, *PAGE_PIXELS)
    inner = block.get("image_url")
    detail = (inner if isinstance(inner, dict) else block).get("detail")
    try:
        data = io.BytesIO(_inline_data(block))
        if modality == "image":
            import imagesize

            width, height = imagesize.get(data)
            if min(width, height) > 0:
                return image_tokens(rule, width, height, detail), True
        elif modality == "audio":
            with wave.open(data) as sound:
                return math.ceil(AUDIO_TOKENS_A_SECOND * sound.getnframes() / sound.getframerate()) or 1, True
        elif data.getvalue().startswith(b"%PDF"):
            import pypdf

            return max(1, len(pypdf.PdfReader(data).pages)) * page, True
    except (
        Exception
    ):  # Each parser has errors of its own for a damaged file, which the provider may still take.
        pass
    if modality == "image":
        shapes = ((_LARGEST, _LARGEST), (_LARGEST, _LARGEST * 3 // 8))
        return max(image_tokens(rule, *shape, detail) for shape in shapes) if rule.tile else _most(
            rule, detail
        ), False
    return UNMEASURED_PAGES * page, False


def image_tokens(rule: Images, width: float, height: float, detail: str | None = None) -> int:
    if rule.tile:
        if detail == "low":
            return rule.base
        scale = min(1, 2048 / max(width, height), 768 / min(width, height))
        return rule.base + rule.tile * _squares(width * scale, height * scale, 512)
    side = 512 if detail == "low" else rule.longest_side
    scale = min(1, side / max(width, height))
    return min(
        math.ceil(_squares(width * scale, height * scale, rule.patch) * rule.factor), _most(rule, detail)
    )


def _most(rule: Images, detail: str | None) -> int:
    patches = {"low": 256, "high": rule.most_patches}.get(
        detail or "", rule.most_original or rule.most_patches
    )
    return math.ceil(patches * rule.factor)


def _squares(width: float, height: float, side: int) -> int:
    return math.ceil(round(width) / side) * math.ceil(round(height) / side) or 1


def _inline_data(block: dict[str, Any]) -> bytes:
    """Empty for a part that only points to its content."""
    for key in ("source", "image_url", "file", "input_audio", "url", "file_data", "data", "result"):
        if isinstance(value := block.get(key), dict):
            return _inline_data(value)
        if isinstance(value, str) and (value.startswith("data:") or "url" not in key):
            return base64.b64decode(value.rpartition(",")[2])
    return b""

"""Retrieved evidence and memories."""

import html
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from lanescope.errors import InvalidInput
from lanescope.selection.candidate import SourceRange

_CLOSING_TAG = re.compile(r"<(?=\s*/?\s*(?:evidence|memory))", re.IGNORECASE)


class Chunk(Struct, frozen=True):
    """A piece of evidence or memory. Only this type can raise a chunk's standing: a plain dict cannot."""

    id: str
    text: str
    score: float | None = None
    required: bool = False
    priority: int | None = None
    rejected: bool = False
    source_range: SourceRange | None = None


def read_chunks(given: Iterable[Any], lane: str) -> list[tuple[Chunk, int]]:
    """Each chunk with its utility: its score in millionths or, with no score, 1 / its rank."""
    if isinstance(given, str | Mapping):
        raise InvalidInput("invalid_candidate", f"{lane} must be a list. Put it in brackets.")
    chunks = [_read(each, f"{lane}:{index}") for index, each in enumerate(given)]
    scores = [1 / (rank + 1) if chunk.score is None else chunk.score for rank, chunk in enumerate(chunks)]
    lowest = min([0.0, *scores])  # Some rerankers score below zero; shifting keeps their order.
    return [(chunk, round((score - lowest) * 1e6)) for chunk, score in zip(chunks, scores, strict=True)]


def _read(given: Any, slot: str) -> Chunk:
    if isinstance(given, Chunk):
        chunk = replace(given, id=str(given.id))  # Vector stores often number their documents.
    elif isinstance(given, str):
        chunk = Chunk(slot, given)
    elif isinstance(given, tuple) and len(given) == 2:  # (document, score), as vector stores return them.
        chunk = replace(_read(given[0], slot), score=given[1])
    else:

        def get(key: str) -> Any:
            return given.get(key) if isinstance(given, Mapping) else getattr(given, key, None)

        text: Any = next(
            (get(key) for key in ("text", "content", "page_content") if get(key) is not None), None
        )
        chunk = Chunk(slot if get("id") is None else str(get("id")), text, get("score"))
    if not isinstance(chunk.text, str):
        raise InvalidInput(
            "invalid_candidate", f"{chunk.id!r} has no text. Pass a string, or a dict with 'text'."
        )
    if chunk.score is None:
        return chunk
    try:
        score = float(chunk.score)
    except (TypeError, ValueError):
        score = math.nan
    if not abs(score) < 1e8:
        message = f"{chunk.id!r} has the score {chunk.score!r}. Give a finite number under 1e8, or none."
        raise InvalidInput("invalid_candidate", message)
    return replace(chunk, score=score)


def quoted(chunk: Chunk, lane: str) -> str:
    """The text as it is sent, in a tag that it cannot close."""
    return f'<{lane} id="{html.escape(chunk.id)}">\n{_CLOSING_TAG.sub("&lt;", chunk.text)}\n</{lane}>\n'

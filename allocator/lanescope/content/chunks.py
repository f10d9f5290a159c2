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

_SCORE_LIMIT = 1e8
_CLOSING_TAG = re.compile(r"<(?=\s*/?\s*(?:evidence|memory))", re.IGNORECASE)


class Chunk(Struct, frozen=True):
    """A piece of evidence or memory. Only a Chunk can set `required` or `priority`: a plain dict cannot."""

    id: str
    text: str
    score: float | None = None
    required: bool = False
    priority: int | None = None
    rejected: bool = False
    source_range: SourceRange | None = None


def read_chunks(given: Iterable[Any], lane: str) -> list[tuple[Chunk, int]]:
    """Return each chunk with its utility, in millionths: its score or, with no score, 1 / its rank."""
    if isinstance(given, str | Mapping):
        raise InvalidInput("invalid_candidate", f"{lane} must be a list. Put it in brackets.")
    chunks = [_read(entry, f"{lane}:{index}") for index, entry in enumerate(given)]
    scores = [1 / (rank + 1) if chunk.score is None else chunk.score for rank, chunk in enumerate(chunks)]
    lowest = min([0.0, *scores])  # Some rerankers score below zero; shifting keeps their order.
    return [(chunk, round((score - lowest) * 1e6)) for chunk, score in zip(chunks, scores, strict=True)]


def _read(given: Any, default_id: str) -> Chunk:
    if isinstance(given, Chunk):
        chunk = replace(given, id=str(given.id))  # Vector stores often number their documents.
    elif isinstance(given, str):
        chunk = Chunk(default_id, given)
    elif isinstance(given, tuple) and len(given) == 2:  # (document, score), as vector stores return them.
        chunk = replace(_read(given[0], default_id), score=given[1])
    else:
        text = _first_field(given, "text", "content", "page_content")
        own_id = _first_field(given, "id")
        chunk_id = default_id if own_id is None else str(own_id)
        chunk = Chunk(id=chunk_id, text=text, score=_first_field(given, "score"))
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
    if math.isnan(score) or abs(score) >= _SCORE_LIMIT:
        message = f"{chunk.id!r} has the score {chunk.score!r}. Give a finite number under 1e8, or none."
        raise InvalidInput("invalid_candidate", message)
    return replace(chunk, score=score)


def _first_field(document: Any, *names: str) -> Any:
    """Return the first of these keys or attributes that `document` has a value for, or None."""
    for name in names:
        value = document.get(name) if isinstance(document, Mapping) else getattr(document, name, None)
        if value is not None:
            return value
    return None


def quoted(chunk: Chunk, lane: str) -> str:
    """Return the chunk as it is sent: inside a tag, and escaped so that its text cannot close the tag."""
    text = _CLOSING_TAG.sub("&lt;", chunk.text)
    return f'<{lane} id="{html.escape(chunk.id)}">\n{text}\n</{lane}>\n'

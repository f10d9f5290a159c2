"""A count that errs high and needs no download."""

import re

from lanescope.content.wire import Json
from lanescope.counters.base import Counter, MediaRule
from lanescope.prompts.parts import ANTHROPIC, Api, Part

# Tokenizers merge what reads like a syllable. Anything else (digits, punctuation, capitals inside a word as
# in base64, each byte of non-ASCII text) is charged a token of its own, which no byte-level tokenizer exceeds.
_SYLLABLE = re.compile(
    rb" ?(?:\b[A-Z][b-df-hj-np-tv-xz]?|[b-df-hj-np-tv-xz][hlrt]?)?[aeiouy]{1,2}(?:ng|[b-df-hj-np-tv-xz][dhst]?)?"
    rb"| [A-Za-z]| {2,4}"
)
# Anthropic adds instructions of its own to a request that has tools.
ANTHROPIC_TOOL_PROMPT = 700
# Each tool call and each result takes this many tokens besides its text.
_TOOL_FRAMING = 24


class Estimator(Counter):
    """A counter that errs high and needs no download. docs/benchmarks.md shows by how much."""

    method = "conservative_estimate"
    release = "estimator-1"
    message_framing = 6
    request_framing = 8

    def __init__(self, *, media: MediaRule | None = None) -> None:
        self.media = media

    def count_text(self, text: str) -> int:
        rest, syllables = _SYLLABLE.subn(b"", text.encode(errors="surrogatepass"))
        return syllables + len(rest)

    def count_call(self, call: Part) -> int:
        return super().count_call(call) + _TOOL_FRAMING

    def count_result(self, result: Part) -> int:
        return _TOOL_FRAMING

    def count_request(self, request: Json, api: Api, media_tokens: int) -> int:
        tokens = super().count_request(request, api, media_tokens)
        is_claude = api == ANTHROPIC and "claude" in str(request.get("model", "claude"))
        if is_claude and request.get("tools"):
            tokens += ANTHROPIC_TOOL_PROMPT
        return tokens

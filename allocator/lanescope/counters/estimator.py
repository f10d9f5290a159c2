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


class Estimator(Counter):
    """Errs high: see docs/benchmarks.md for how far."""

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
        return super().count_call(call) + 24

    def count_result(self, result: Part) -> int:
        return 24

    def count_request(self, request: Json, api: Api, media_tokens: int) -> int:
        hidden = (
            ANTHROPIC_TOOL_PROMPT
            if api == ANTHROPIC and str(request.get("model", "claude")).count("claude")
            else 0
        )
        return super().count_request(request, api, media_tokens) + (hidden if request.get("tools") else 0)

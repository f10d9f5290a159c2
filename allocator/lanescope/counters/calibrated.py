"""Sizes an item from its content alone. calibration.py corrects the total."""

import string

from lanescope.counters.base import Counter
from lanescope.models.media import media_tokens
from lanescope.prompts.parts import Message, Part

# Fitted on the growth of real agents' prompts, as Claude counted it.
WORD = 0.2
LETTER = 0.185
CAPITAL = 0.14
DIGIT = 0.73
SIGN = 0.78
BREAK = 1.8
OTHER_BYTE = 0.4
SEALED_BYTE = 0.3  # Hidden reasoning travels encrypted, and the text beside it is only a summary.
TOOL_FRAMING = 38


def _classes(rest: str, **members: str) -> bytes:
    found = {ord(character): name for name, characters in members.items() for character in characters}
    return "".join(found.get(byte, rest) for byte in range(256)).encode()


_KINDS = _classes(
    "o",
    a=string.ascii_lowercase,
    A=string.ascii_uppercase,
    d=string.digits,
    s=string.punctuation,
    w=string.whitespace,
)
_LETTERS = _classes("_", a=string.ascii_letters)
_SPACES = _classes("_", w=" ", n="\n\t")


class Calibrated(Counter):
    method = "conservative_estimate"
    release = "calibrated-1"

    def __init__(self, model: str | None) -> None:
        self._model = model

    def count_text(self, text: str) -> int:
        data = b" " + text.encode(errors="surrogatepass")
        kinds = data.translate(_KINDS)
        spaces = b"_" + data[1:].translate(_SPACES)
        capitals = kinds.count(b"A")
        # One space joins the word after it. Any other run of white space is a token or two.
        breaks = spaces.count(b"_n") + spaces.count(b"_ww") + spaces.count(b"_wn")
        tokens = WORD * data.translate(_LETTERS).count(b"_a") + LETTER * (kinds.count(b"a") + capitals)
        tokens += CAPITAL * capitals + DIGIT * kinds.count(b"d") + SIGN * kinds.count(b"s")
        return round(tokens + BREAK * breaks + OTHER_BYTE * kinds.count(b"o") + len(data) / 1000)

    def count_message(self, message: Message) -> int:
        hidden = (
            len(part.signature) - 300 - 1.8 * len(part.text) for part in message.parts if part.signature
        )
        return super().count_message(message) + round(SEALED_BYTE * sum(max(0, size) for size in hidden))

    def count_call(self, call: Part) -> int:
        return self.count_text(f"{call.name} {call.text}") + TOOL_FRAMING

    def count_result(self, result: Part) -> int:
        return TOOL_FRAMING

    def size_media(self, part: Part, name: str) -> tuple[int, bool]:
        return media_tokens(part.modality, part.source, self._model)

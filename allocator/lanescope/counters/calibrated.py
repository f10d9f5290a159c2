"""Sizes an item from its content alone. calibration.py corrects the total."""

import string

from lanescope.counters.base import Counter
from lanescope.models.media import media_tokens
from lanescope.prompts.parts import Message, Part

# These are the tokens for each feature of a text. They were fitted to Claude's counts of real agents' prompts.
WORD = 0.2
LETTER = 0.185
CAPITAL = 0.14
DIGIT = 0.73
PUNCTUATION = 0.78
BREAK = 1.8
OTHER_BYTE = 0.4
ENCRYPTED_BYTE = 0.3  # Hidden reasoning travels encrypted, and the text beside it is only a summary.
TOOL_FRAMING = 38
# A signature has a fixed part, and a part that grows with the visible text. The rest is hidden reasoning.
_SIGNATURE_FIXED_BYTES = 300
_SIGNATURE_BYTES_PER_CHARACTER = 1.8


def _translation_table(default: str, **characters_by_class: str) -> bytes:
    """Return a table for `bytes.translate` that maps each byte to the one-letter name of its class."""
    table = [default] * 256
    for name, characters in characters_by_class.items():
        for character in characters:
            table[ord(character)] = name
    return "".join(table).encode()


_KINDS = _translation_table(
    "o",
    a=string.ascii_lowercase,
    A=string.ascii_uppercase,
    d=string.digits,
    s=string.punctuation,
    w=string.whitespace,
)
_LETTERS = _translation_table("_", a=string.ascii_letters)
_SPACES = _translation_table("_", w=" ", n="\n\t")


class Calibrated(Counter):
    """The default counter. It estimates tokens from the kinds of characters in a text, with no tokenizer."""

    method = "conservative_estimate"
    release = "calibrated-1"

    def __init__(self, model: str | None) -> None:
        self._model = model

    def count_text(self, text: str) -> int:
        # Translating and counting bytes is far quicker than a loop. The added space marks the first word's start.
        data = b" " + text.encode(errors="surrogatepass")
        kinds = data.translate(_KINDS)
        spaces = b"_" + data[1:].translate(_SPACES)
        capitals = kinds.count(b"A")
        # One space joins the word after it. Any other run of white space is a token or two.
        breaks = spaces.count(b"_n") + spaces.count(b"_ww") + spaces.count(b"_wn")
        words = data.translate(_LETTERS).count(b"_a")
        letters = kinds.count(b"a") + capitals
        digits = kinds.count(b"d")
        punctuation = kinds.count(b"s")
        other_bytes = kinds.count(b"o")
        tokens = WORD * words + LETTER * letters
        tokens += CAPITAL * capitals + DIGIT * digits + PUNCTUATION * punctuation
        return round(tokens + BREAK * breaks + OTHER_BYTE * other_bytes + len(data) / 1000)

    def count_message(self, message: Message) -> int:
        hidden_bytes = []
        for part in message.parts:
            if part.signature:
                visible_bytes = _SIGNATURE_BYTES_PER_CHARACTER * len(part.text)
                hidden_bytes.append(max(0, len(part.signature) - _SIGNATURE_FIXED_BYTES - visible_bytes))
        return super().count_message(message) + round(ENCRYPTED_BYTE * sum(hidden_bytes))

    def count_call(self, call: Part) -> int:
        return self.count_text(f"{call.name} {call.text}") + TOOL_FRAMING

    def count_result(self, result: Part) -> int:
        return TOOL_FRAMING

    def size_media(self, part: Part, name: str) -> tuple[int, bool]:
        return media_tokens(part.modality, part.source, self._model)

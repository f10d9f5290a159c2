"""Prices the tokens that do not cost what text does: audio, images, and cache writes that last twelve hours.

They are part of a call's input and output counts, which are priced as text. A surcharge is the difference.
"""

from collections.abc import Mapping
from decimal import Decimal

from msgspec import Struct

from lanescope.models.cost import Rates
from lanescope.models.prices import TWELVE_HOUR_FACTOR

# These are fields of a Usage and of a call's record. A count of audio or image input includes its cached part.
INPUT_COUNTS = (
    "input_audio_tokens",
    "input_image_tokens",
    "cache_audio_read_tokens",
    "cache_image_read_tokens",
    "cache_write_12h_tokens",
)
OUTPUT_COUNTS = ("output_audio_tokens", "output_image_tokens")
SURCHARGED_COUNTS = INPUT_COUNTS + OUTPUT_COUNTS


class Surcharges(Struct, frozen=True):
    """The dollars that a million tokens cost on top of the text rate, by the name of their count."""

    rates: dict[str, Decimal] = {}

    @classmethod
    def of(cls, listed: Mapping[str, Decimal], text: Rates) -> "Surcharges":
        """`listed` has a model's rates by their names in genai-prices. Media without one is priced as text."""
        rates = {}
        for medium in ("audio", "image"):
            input_extra = listed.get(f"input_{medium}_mtok", text.input) - text.input
            read_extra = listed.get(f"cache_{medium}_read_mtok", text.cache_read) - text.cache_read
            rates[f"input_{medium}_tokens"] = input_extra
            rates[f"cache_{medium}_read_tokens"] = read_extra - input_extra
            rates[f"output_{medium}_tokens"] = listed.get(f"output_{medium}_mtok", text.output) - text.output
        rates["cache_write_12h_tokens"] = TWELVE_HOUR_FACTOR * text.input - text.cache_write
        return cls(rates)

    def dollars(self, usage: object, names: tuple[str, ...] = SURCHARGED_COUNTS) -> Decimal:
        """Return the surcharge on these counts of a Usage, or of a call's record."""
        total = Decimal(0)
        for name in names:
            if tokens := getattr(usage, name):
                total += tokens * self.rates.get(name, 0)
        return total / 1_000_000

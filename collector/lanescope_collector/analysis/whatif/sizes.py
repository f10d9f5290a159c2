"""The size of each candidate as the provider counts it, from how a conversation's input grows."""

from collections.abc import Hashable, Sequence
from itertools import accumulate

from msgspec import Struct

from lanescope.prompts.window import TRUSTED_FACTOR

# What the provider counted beyond this multiple of our own count is taken to be a fixed addition, of up to this size.
USUAL_SCALE = 1.35
MOST_ADDED = 1000
Form = tuple[Hashable, int]  # What a candidate holds, and our own count of the form that it is sent in.


class Sizes(Struct, frozen=True):
    """As one call knows them."""

    front: float  # What no candidate accounts for.
    scale: float  # For a form that has not been sent.
    known: dict[Form, float]  # The whole conversation shares it, and a size in it never changes.

    def ends(self, forms: Sequence[Form]) -> list[float]:
        sizes = (self.known.get(form) or self.scale * form[1] for form in forms)
        return list(accumulate(sizes, initial=self.front))


def measure(forms: Sequence[Form], input_tokens: int, earlier: Sizes | None) -> Sizes:
    """`earlier` is from the conversation's last call. Tool results and schemas are often counted quite differently."""
    if earlier:
        new = [form for form in forms if form not in earlier.known]
        old_tokens = sum([earlier.known.get(form, 0) for form in forms])
        estimate = sum([tokens for _, tokens in new])
        scale = (input_tokens - earlier.front - old_tokens) / estimate if estimate else earlier.scale
        if not 1 / TRUSTED_FACTOR <= scale <= TRUSTED_FACTOR:
            scale = earlier.scale
        if (front := input_tokens - old_tokens - scale * estimate) > -1:
            earlier.known.update((form, scale * form[1]) for form in new)
            return Sizes(front, scale, earlier.known)
    ours = sum([tokens for _, tokens in forms])
    scale = max(min(input_tokens, USUAL_SCALE * ours), input_tokens - MOST_ADDED) / ours if ours else 1
    return Sizes(input_tokens - scale * ours, scale, {form: scale * form[1] for form in forms})

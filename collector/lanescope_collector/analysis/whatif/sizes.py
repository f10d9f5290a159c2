"""The size of each candidate as the provider counts it, from how a conversation's input grows."""

from collections.abc import Hashable, Sequence
from itertools import accumulate

from msgspec import Struct

from lanescope.prompts.window import TRUSTED_FACTOR

# What the provider counted beyond this multiple of our own count is taken to be unseen input, up to MAX_UNSEEN tokens.
USUAL_SCALE = 1.35
MAX_UNSEEN = 1000
# A key for a candidate's content, and our own count of the form that it is sent in.
# It is a plain tuple because one is made and hashed for every candidate of every request.
SentForm = tuple[Hashable, int]


class Sizes(Struct, frozen=True):
    """The provider's sizes of a conversation's candidates, as they are known at one call."""

    unseen: float  # The input that no candidate accounts for.
    scale: float  # The provider's tokens for each of ours, for a form that has not been sent.
    known: dict[SentForm, float]  # The whole conversation shares it, and a size in it never changes.

    def ends(self, forms: Sequence[SentForm]) -> list[float]:
        """Return the running total of the forms' sizes, starting with the unseen input."""
        sizes = (self.known.get(form) or self.scale * form[1] for form in forms)
        return list(accumulate(sizes, initial=self.unseen))


def estimate_sizes(forms: Sequence[SentForm], input_tokens: int, earlier: Sizes | None) -> Sizes:
    """Share a call's `input_tokens` among its forms. `earlier` is from the conversation's previous call.

    One scale for all would not do, because tool results and schemas are often counted quite differently.
    """
    if earlier and (sizes := _extend(earlier, forms, input_tokens)):
        return sizes
    our_tokens = sum([tokens for _, tokens in forms])
    scale = 1.0
    if our_tokens:
        usual_tokens = min(input_tokens, USUAL_SCALE * our_tokens)
        scale = max(usual_tokens, input_tokens - MAX_UNSEEN) / our_tokens
    known = {form: scale * form[1] for form in forms}
    return Sizes(unseen=input_tokens - scale * our_tokens, scale=scale, known=known)


def _extend(earlier: Sizes, forms: Sequence[SentForm], input_tokens: int) -> Sizes | None:
    """Give the input's growth to the new forms. Return None if the earlier sizes cannot explain this input."""
    new_forms = [form for form in forms if form not in earlier.known]
    known_tokens = sum([earlier.known.get(form, 0) for form in forms])
    our_new_tokens = sum([tokens for _, tokens in new_forms])
    scale = earlier.scale
    if our_new_tokens:
        measured = (input_tokens - earlier.unseen - known_tokens) / our_new_tokens
        if 1 / TRUSTED_FACTOR <= measured <= TRUSTED_FACTOR:
            scale = measured
    unseen = input_tokens - known_tokens - scale * our_new_tokens
    # Less than a token below zero is only rounding.
    if unseen <= -1:
        return None
    earlier.known.update((form, scale * form[1]) for form in new_forms)
    return Sizes(unseen=unseen, scale=scale, known=earlier.known)

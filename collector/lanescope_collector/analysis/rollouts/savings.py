"""What each policy saved or cost on the calls that were made, if the agent would have made the same ones without it."""

import math

import msgspec
from msgspec import Struct

from lanescope_collector.analysis.queries import Scope, Sql, render
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.views import literal
from lanescope_collector.wording import count, number, share, usd

# A smaller difference is only the rounding of sums.
_NEGLIGIBLE_USD = 1e-9


class Saving(Struct, frozen=True, kw_only=True):
    """The input of one policy's calls, as they were given and as it fitted them."""

    release: str
    source_sha256: str | None
    shadow: bool  # The policy was not applied, so the fitted side is modelled.
    given_is_modelled: bool
    calls: int
    priced_calls: int
    given_input_tokens: int
    fitted_input_tokens: int
    given_input_cost_usd: float | None
    fitted_input_cost_usd: float | None
    call_cost_usd: float | None  # The mean cost of a call under the policy, with its answer.
    saving_usd: float | None = None
    break_even_calls: int | None = None  # This many more calls would erase the saving.

    def in_words(self) -> str:
        calls = count(self.calls, "call")
        given_side = "modelled" if self.given_is_modelled else "billed"
        fitted_side = "modelled" if self.shadow else "billed"
        name = f"{self.release}, in shadow," if self.shadow else self.release
        if self.saving_usd is None or not self.given_input_cost_usd:
            sent = "would have sent" if self.shadow else "sent"
            return (
                f"{name} {sent} {number(self.fitted_input_tokens)} input tokens ({fitted_side}) in place of "
                f"{number(self.given_input_tokens)} ({given_side}), on {calls} with no price."
            )
        if abs(self.saving_usd) < _NEGLIGIBLE_USD:
            verb = "would have made" if self.shadow else "made"
            return f"{name} {verb} no difference to the input cost of {calls}."
        size = f"{usd(abs(self.saving_usd))} ({share(abs(self.saving_usd) / self.given_input_cost_usd)})"
        outcome = f"saved {size}" if self.saving_usd > 0 else f"cost {size} more"
        if self.shadow:
            outcome = f"would have {outcome}"
        sentence = (
            f"{name} {outcome} on the input of {calls}: {usd(self.fitted_input_cost_usd)} with it ({fitted_side}), "
            f"and {usd(self.given_input_cost_usd)} without ({given_side})."
        )
        if self.break_even_calls:
            more = share(self.break_even_calls / self.priced_calls)
            sentence += f" {count(self.break_even_calls, 'extra call')} ({more} more) would erase that."
        if self.priced_calls < self.calls:
            sentence += (
                f" The dollars leave out {count(self.calls - self.priced_calls, 'call')} with no price."
            )
        return sentence


def savings(reader: Reader, scope: Scope | None = None, *, rollout_id: str | None = None) -> list[Saving]:
    """Return what each policy saved: first those that were enforced, and then those that were in shadow."""
    condition = Sql(f"rollout_id = {literal(rollout_id)}" if rollout_id else "TRUE")
    found = []
    for row in reader.rows(render("savings", scope, condition=condition)):
        if row["priced_calls"]:
            row["saving_usd"] = row["given_input_cost_usd"] - row["fitted_input_cost_usd"]
            if row["saving_usd"] > _NEGLIGIBLE_USD and row["call_cost_usd"]:
                row["break_even_calls"] = math.ceil(row["saving_usd"] / row["call_cost_usd"])
        found.append(msgspec.convert(row, Saving))
    return found

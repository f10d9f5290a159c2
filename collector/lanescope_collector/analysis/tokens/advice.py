"""Advises the size of each reserve, for a chosen risk of running out."""

import math

import numpy as np
import pandas as pd
from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope_collector.wording import count

DEFAULT_RISK = 0.01
MIN_CALLS = 3
# Keeps a floating-point rounding error from pushing a value over a threshold or up to the next integer.
_EPSILON = 1e-9


class Advice(Struct, frozen=True):
    """The advised size of one reserve in tokens, and the number of calls that it is based on."""

    reserve: str
    current: int | None
    # None if there is too little data.
    advised: int | None
    calls: int
    note: str
    # True if `advised` is only a minimum, because truncated answers hide their full length.
    lower_bound: bool = False


def check_risk(risk: float) -> None:
    if not 0 < risk < 1:
        raise LanescopeError("invalid_query", f"the risk must be between 0 and 1, not {risk}.")


def measured(calls: pd.DataFrame) -> pd.DataFrame:
    """Return the calls whose token error is known, except those whose prompt the server seems to have truncated."""
    return calls[calls["token_error"].notna() & ~calls["suspected_truncation"].astype(bool)]


def needed_calls(risk: float) -> int:
    """Return the fewest calls for which the next one exceeds all of them with a probability of at most `risk`."""
    return math.ceil(1 / risk - 1 - _EPSILON)


def _latest(values: "pd.Series[float]") -> int | None:
    known = values.dropna()
    return int(known.iloc[-1]) if len(known) else None


def _too_few(calls: int, needed: int) -> str:
    return f"Too little data: {calls:,} of the {count(needed, 'call')} that this needs."


def input_advice(calls: pd.DataFrame, risk: float) -> list[Advice]:
    """Advise the protocol and safety reserves, from calls in time order.

    The protocol reserve covers the usual framing, and the safety reserve covers what exceeds it.
    """
    calls = measured(calls)
    total = len(calls)
    framing = np.sort((calls["token_error"] + calls["protocol_reserve"]).to_numpy(float))

    protocol = None
    protocol_note = _too_few(total, MIN_CALLS)
    if total and calls["counter_release"].str.startswith("calibrated").all():
        protocol = _latest(calls["protocol_reserve"])
        protocol_note = (
            "Leave it: the calibrated counter learns the framing, and the safety reserve covers its error."
        )
    elif total >= MIN_CALLS:
        protocol = max(0, math.ceil(np.median(framing)))
        protocol_note = "The median of (provider input − selected tokens), after any correction."

    safety = None
    safety_note = _too_few(total, max(MIN_CALLS, needed_calls(risk)))
    if protocol is not None and total >= max(MIN_CALLS, needed_calls(risk)):
        # The next call exceeds the value of this rank with a probability of at most `risk`.
        rank = min(total, math.ceil((total + 1) * (1 - risk) - _EPSILON))
        safety = max(0, math.ceil(framing[rank - 1]) - protocol)
        safety_note = f"With the advised protocol reserve, at most {risk:.1%} of calls would exceed this."

    current_protocol = _latest(calls["protocol_reserve"])
    current_safety = _latest(calls["safety_reserve"])
    return [
        Advice("protocol", current=current_protocol, advised=protocol, calls=total, note=protocol_note),
        Advice("safety", current=current_safety, advised=safety, calls=total, note=safety_note),
    ]


def output_advice(calls: pd.DataFrame, risk: float) -> Advice:
    """Advise the output cap that only the share `risk` of answers would exceed, from calls in time order.

    It uses the Kaplan-Meier estimator, because a truncated answer shows only that its length was above the cap.
    """
    calls = calls[calls["output_tokens"].notna()]
    total = len(calls)
    by_length = calls.assign(truncated=calls["output_truncated"].eq(True)).sort_values(
        ["output_tokens", "truncated"]
    )
    lengths = by_length["output_tokens"].to_numpy(float)
    truncated = by_length["truncated"].to_numpy()
    # For each length, estimate the share of answers that are longer. A truncated answer does not lower that share.
    remaining_answers = np.arange(total, 0, -1)
    share_longer = np.cumprod(np.where(truncated, 1.0, 1 - 1 / remaining_answers))
    within_risk = share_longer <= risk + _EPSILON

    advised = None
    lower_bound = False
    if total and not within_risk[-1]:
        advised = int(lengths[-1])
        lower_bound = True
        note = (
            f"More than {count(advised, 'token')}: {truncated.mean():.1%} of answers were cut off, "
            "so their full length is unknown. Try doubling the cap."
        )
    elif total < needed_calls(risk):
        note = _too_few(total, needed_calls(risk))
    else:
        advised = int(lengths[np.argmax(within_risk)])
        note = f"About {risk:.1%} of answers would be longer."
        thinking_budget = calls["thinking_budget"].max()
        if thinking_budget >= advised:
            advised = int(thinking_budget) + max(1, advised)
            note = f"The cap must exceed the thinking budget of {thinking_budget:,.0f}, so this adds the answer to it."
    current = _latest(calls["output_cap"])
    return Advice("output", current=current, advised=advised, calls=total, note=note, lower_bound=lower_bound)

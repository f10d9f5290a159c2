"""Reserve sizes for a chosen risk of running out."""

import math

import numpy as np
import pandas as pd
from msgspec import Struct

from lanescope.errors import LanescopeError

DEFAULT_RISK = 0.01
MIN_CALLS = 3


class Advice(Struct, frozen=True):
    reserve: str
    current: int | None
    advised: int | None  # None if there is too little data.
    calls: int
    note: str
    lower_bound: bool = False  # The need is at least this; truncated answers hide the rest.


def check_risk(risk: float) -> None:
    if not 0 < risk < 1:
        raise LanescopeError("invalid_query", f"the risk must be between 0 and 1, not {risk}.")


def measured(calls: pd.DataFrame) -> pd.DataFrame:
    """The calls whose token error is known, and is not that of a prompt that the server cut."""
    return calls[calls["token_error"].notna() & ~calls["suspected_truncation"].astype(bool)]


def needed_calls(risk: float) -> int:
    return math.ceil(1 / risk - 1 - 1e-9)


def _latest(values: "pd.Series[float]") -> int | None:
    known = values.dropna()
    return int(known.iloc[-1]) if len(known) else None


def _too_few(calls: int, needed: int) -> str:
    return f"Too little data: {calls:,} of the {needed:,} calls that this needs."


def input_advice(calls: pd.DataFrame, risk: float) -> list[Advice]:
    """The protocol reserve takes the usual framing, and the safety reserve what exceeds it. Calls are in time order."""
    calls = measured(calls)
    count = len(calls)
    framing = np.sort((calls["token_error"] + calls["protocol_reserve"]).to_numpy(float))
    protocol = safety = None
    protocol_note = _too_few(count, MIN_CALLS)
    safety_note = _too_few(count, max(MIN_CALLS, needed_calls(risk)))
    if count >= MIN_CALLS:
        protocol = max(0, math.ceil(np.median(framing)))
        protocol_note = "The median of provider input minus selected tokens, after any correction."
    if protocol is not None and count >= needed_calls(risk):
        # A further call exceeds this order statistic with a probability of at most `risk`.
        rank = min(count, math.ceil((count + 1) * (1 - risk) - 1e-9))
        safety = max(0, math.ceil(framing[rank - 1]) - protocol)
        safety_note = f"With that protocol reserve, at most {risk:.1%} of calls would pass it."
    return [
        Advice("protocol", _latest(calls["protocol_reserve"]), protocol, count, protocol_note),
        Advice("safety", _latest(calls["safety_reserve"]), safety, count, safety_note),
    ]


def output_advice(calls: pd.DataFrame, risk: float) -> Advice:
    """A Kaplan-Meier quantile, since a truncated answer only shows that its length was more than the cap."""
    calls = calls[calls["output_tokens"].notna()]
    current = _latest(calls["output_cap"])
    count = len(calls)
    ordered = calls.assign(cut=calls["output_truncated"].eq(True)).sort_values(["output_tokens", "cut"])
    lengths = ordered["output_tokens"].to_numpy(float)
    cut = ordered["cut"].to_numpy()
    longer = np.cumprod(np.where(cut, 1.0, 1 - 1 / np.arange(count, 0, -1)))
    if count and longer[-1] > risk + 1e-9:
        note = f"More than {lengths[-1]:,.0f}: {cut.mean():.1%} of answers were cut, which hides their length. Try double."
        return Advice("output", current, int(lengths[-1]), count, note, lower_bound=True)
    if count < needed_calls(risk):
        return Advice("output", current, None, count, _too_few(count, needed_calls(risk)))
    length = int(lengths[np.argmax(longer <= risk + 1e-9)])
    if (budget := calls["thinking_budget"].max()) >= length:
        note = f"The thinking budget of {budget:,.0f}, which the cap must be above, and the answers."
        return Advice("output", current, int(budget) + max(1, length), count, note)
    return Advice("output", current, length, count, f"About {risk:.1%} of answers would be longer.")

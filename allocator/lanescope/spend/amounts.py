"""Tokens and money as exact integers. Money is kept in billionths of a US dollar."""

from decimal import ROUND_CEILING, Decimal, InvalidOperation
from typing import Literal

from lanescope.errors import InvalidInput

Unit = Literal["tokens", "nanousd"]
Amount = int | Decimal  # As users see it: tokens, or dollars.
Money = Decimal | int | str
MAX_UNITS = 2**53  # Redis scripts compute in doubles, which are exact below this.


def read_amount(tokens: int | None, usd: Money | None) -> tuple[Unit, int]:
    if (tokens is None) == (usd is None):
        raise InvalidInput("invalid_amount", "give either tokens= or usd=.")
    return ("tokens", to_units(tokens, "tokens")) if usd is None else ("nanousd", to_units(usd, "nanousd"))


def to_units(amount: object, unit: Unit) -> int:
    if unit == "tokens":
        if type(amount) is int and 0 <= amount < MAX_UNITS:
            return amount
        raise InvalidInput(
            "invalid_amount", f"tokens must be a whole number from 0 to 2**53 - 1, not {amount!r}."
        )
    try:
        if type(amount) in (Decimal, int, str) and 0 <= (dollars := Decimal(amount)) <= 9_000_000:  # type: ignore[arg-type]
            return int(dollars.scaleb(9).to_integral_value(ROUND_CEILING))
    except InvalidOperation:
        pass
    message = f"usd must be a Decimal or a string such as '2.50', from 0 to 9,000,000, not {amount!r}."
    raise InvalidInput("invalid_amount", message)


def from_units(units: int, unit: Unit) -> Amount:
    return units if unit == "tokens" else Decimal(units) / 10**9


def describe(units: int, unit: Unit) -> str:
    return f"{units:,} tokens" if unit == "tokens" else f"${from_units(units, unit):f}"

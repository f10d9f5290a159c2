"""Tokens and money as exact integers. Money is kept in billionths of a US dollar."""

from contextlib import suppress
from decimal import ROUND_CEILING, Decimal, InvalidOperation
from typing import Literal

from lanescope.errors import InvalidInput

Unit = Literal["tokens", "nanousd"]
# An amount as users see it is a whole number of tokens, or a Decimal of dollars.
Amount = int | Decimal
Money = Decimal | int | str
# Redis scripts compute in doubles, which are exact only below this. `MAX_USD` in nanousd is just under it.
MAX_UNITS = 2**53
MAX_USD = 9_000_000
_NANO_DIGITS = 9


def read_amount(tokens: int | None, usd: Money | None) -> tuple[Unit, int]:
    """Return the unit and size of an amount that the user gave as either `tokens=` or `usd=`."""
    if tokens is not None and usd is None:
        return "tokens", to_units(tokens, "tokens")
    if usd is not None and tokens is None:
        return "nanousd", to_units(usd, "nanousd")
    raise InvalidInput("invalid_amount", "give either tokens= or usd=.")


def to_units(amount: object, unit: Unit) -> int:
    """Check an amount of tokens or dollars, and return it as a whole number of `unit`, rounded up."""
    if unit == "tokens":
        if type(amount) is int and 0 <= amount < MAX_UNITS:
            return amount
        raise InvalidInput(
            "invalid_amount", f"tokens must be a whole number from 0 to 2**53 - 1, not {amount!r}."
        )
    # Exact types are required, so that a bool is refused. A float is refused because it is not exact.
    if type(amount) is Decimal or type(amount) is int or type(amount) is str:
        with suppress(InvalidOperation):
            dollars = Decimal(amount)
            if 0 <= dollars <= MAX_USD:
                return int(dollars.scaleb(_NANO_DIGITS).to_integral_value(ROUND_CEILING))
    message = f"usd must be a Decimal or a string such as '2.50', from 0 to {MAX_USD:,}, not {amount!r}."
    raise InvalidInput("invalid_amount", message)


def from_units(units: int, unit: Unit) -> Amount:
    """Return a stored amount as users see it, in tokens or dollars."""
    if unit == "tokens":
        return units
    return Decimal(units) / Decimal(10**_NANO_DIGITS)


def describe(units: int, unit: Unit) -> str:
    """Return a stored amount as text for a message, such as `1,200 tokens` or `$2.5`."""
    if unit == "tokens":
        return f"{units:,} tokens"
    return f"${from_units(units, unit):f}"

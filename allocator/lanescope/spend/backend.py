"""What a ledger needs from its storage. Each operation is atomic."""

from typing import Literal, Protocol

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.spend.amounts import Unit

FORMAT = 1
Period = Literal["total", "day", "month"]


class Limit(Struct, frozen=True):
    """The most that one tenant may spend in each period."""

    unit: Unit
    units: int
    period: Period


class Totals(Struct, frozen=True):
    """What one account has on hold, and what it has been charged."""

    held: int
    spent: int


class HoldSize(Struct, frozen=True):
    """A call is admitted if `needed` is free, and then `held`, which is its worst case, is set aside.

    Where `held` is the larger, the balance can go below zero. No other call is admitted until it is back above, so
    a limit is overspent by one call at most.
    """

    needed: int
    held: int


class Backend(Protocol):
    """The storage of a ledger. It keeps accounts, each of which is one tenant's use of one unit in one period."""

    def set_limit(self, tenant: str, limit: Limit) -> None: ...
    def remove_limit(self, tenant: str) -> bool: ...
    def limit(self, tenant: str) -> Limit | None: ...
    def tenants(self) -> list[str]: ...
    def has_limits(self) -> bool: ...
    def close(self) -> None: ...

    def accounts(self, prefix: str) -> list[str]:
        """Return the accounts that have been charged, and whose keys start with `prefix`."""

    def totals(self, account: str, now: float) -> Totals:
        """Return the account's totals. An expired hold counts as neither held nor spent."""

    def reserve(
        self, account: str, hold_id: str, *, size: HoldSize, limit: int, now: float, expires: float
    ) -> Totals:
        """Add the hold if what it needs fits under `limit`. Either way, return the totals from before it."""

    def settle(self, account: str, hold_id: str, units: int) -> int:
        """Charge `units` once and forget the hold, expired or not. Return what the account has spent."""

    def charge(self, account: str, hold_id: str, units: int) -> int:
        """Do the same for a call whose `reserve` failed, so that its hold may not exist."""

    def now(self) -> float | None:
        """Return the time by the storage's clock, or None if it has none. Call `limit` first, which reads it."""


def check_format(found: int, where: str) -> None:
    if found != FORMAT:
        raise LanescopeError(
            "ledger_damaged", f"{where} has ledger format {found}, not {FORMAT}. Upgrade lanescope."
        )

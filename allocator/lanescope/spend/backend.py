"""What a ledger needs from its storage. Each operation is atomic."""

from typing import Literal, Protocol

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.spend.amounts import Unit

FORMAT = 1
Period = Literal["total", "day", "month"]


class Limit(Struct, frozen=True):
    unit: Unit
    units: int
    period: Period


class Backend(Protocol):
    """An account is one tenant's use of one unit in one period."""

    def set_limit(self, tenant: str, limit: Limit) -> None: ...
    def limit(self, tenant: str) -> Limit | None: ...
    def tenants(self) -> list[str]: ...
    def close(self) -> None: ...

    def totals(self, account: str, now: float) -> tuple[int, int]:
        """Held and spent. An expired hold counts as neither."""

    def reserve(
        self, account: str, hold: str, units: int, limit: int, now: float, expires: float
    ) -> tuple[int, int]:
        """Add the hold if it fits under `limit`. Either way, return what was held and spent before."""

    def settle(self, account: str, hold: str, units: int) -> int:
        """Charge `units` once and forget the hold, expired or not. Returns what the account has spent."""

    def now(self) -> float | None:
        """The time by the storage's own clock, if hosts with different clocks share it. Ask after `limit`."""


def check_format(found: int, where: str) -> None:
    if found != FORMAT:
        raise LanescopeError(
            "ledger_damaged", f"{where} has ledger format {found}, not {FORMAT}. Upgrade lanescope."
        )

"""A hold: an amount set aside before a call, and settled once after it."""

import asyncio
import contextvars
from collections.abc import Callable
from typing import Literal, Self, TypeVar

from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope.host import forks
from lanescope.spend.amounts import Amount, Money, Unit, describe, from_units, to_units
from lanescope.telemetry.records import SpendRecord

T = TypeVar("T")
Scope = Literal["run", "tenant"]


class Balance(Struct, frozen=True):
    """available + held + spent = limit. Tokens are integers, and dollars are Decimals."""

    unit: Literal["tokens", "usd"]
    period: str
    limit: Amount
    held: Amount
    spent: Amount
    available: Amount


def balance(unit: Unit, period: str, limit: int, held: int, spent: int) -> Balance:
    amounts = (from_units(units, unit) for units in (limit, held, spent, limit - held - spent))
    return Balance("tokens" if unit == "tokens" else "usd", period, *amounts)


class BudgetExhausted(LanescopeError):
    """A budget does not cover the next call's worst case. Nothing was held."""

    def __init__(
        self, scope: Scope, account: str, unit: Unit, *, limit: int, held: int, spent: int, needed: int
    ) -> None:
        available = limit - held - spent
        enough = from_units(held + spent + needed, unit)
        keyword = "tokens" if unit == "tokens" else "usd"
        if scope == "run":
            remedy = f"run.set_limit({keyword}={enough if unit == 'tokens' else repr(f'{enough:f}')})"
        else:
            remedy = f"`lanescope budget set TENANT --{keyword} {enough:{'d' if unit == 'tokens' else 'f'}}`"
        super().__init__(
            "budget_exhausted",
            f"{scope} {account!r} has spent {describe(spent, unit)} of {describe(limit, unit)} and has "
            f"{describe(available, unit)} free; the next call needs up to {describe(needed, unit)}. "
            f"To go on, raise the limit to at least that with {remedy}.",
        )
        self.scope = scope
        self.account = account
        self.limit = from_units(limit, unit)
        self.spent = from_units(spent, unit)
        self.needed = from_units(needed, unit)
        self.available = from_units(available, unit)
        self._record = SpendRecord(scope, account, "refused", unit, limit, available, needed, spent=spent)


class Hold:
    """Leaving its `with` block unsettled charges all of it, since the request may have gone out."""

    def __init__(self, record: SpendRecord, charge: Callable[[int], int | None]) -> None:
        """`charge` returns the account's new total."""
        self._record = record
        self._charge = charge
        self._lock = forks.Lock()
        self._on_settled: Callable[[SpendRecord], None] | None = None

    @property
    def amount(self) -> Amount:
        return from_units(self._record.held or 0, self._unit)

    @property
    def _unit(self) -> Unit:
        return self._record.unit or "tokens"

    def settle(self, used: Money) -> None:
        """Charge `used`, in the limit's unit, and release the rest. A second settlement changes nothing."""
        units = to_units(used, self._unit)
        with self._lock:
            if self._record.used is not None:
                return
            self._record.spent = self._charge(units)
            self._record.used = units
        if self._on_settled:
            self._on_settled(self._record)

    def release(self) -> None:
        """The call never went out: charge nothing."""
        self.settle(0)

    async def asettle(self, used: Money) -> None:
        await in_thread(lambda: self.settle(used))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._record.used is None:
            self._record.estimated = True
            self.settle(self.amount)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._record.used is None:
            await in_thread(self.__exit__)


async def in_thread(work: Callable[[], T], undo: Callable[[T], object] | None = None) -> T:
    """Run blocking ledger work to its end, even if the task is cancelled. `undo` then reverses it."""
    future = asyncio.get_running_loop().run_in_executor(None, contextvars.copy_context().run, work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:

        def clean_up(done: "asyncio.Future[T]") -> None:
            if done.exception() is None and undo:
                undo(done.result())

        future.add_done_callback(clean_up)
        await asyncio.wait([future])
        raise

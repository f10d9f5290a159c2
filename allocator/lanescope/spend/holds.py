"""A hold: an amount set aside before a call, and settled once after it."""

import asyncio
import contextvars
from collections.abc import Callable
from typing import Literal, Self, TypeVar

from msgspec import Struct

from lanescope.errors import InvalidInput, LanescopeError
from lanescope.host import forks
from lanescope.spend.amounts import Amount, Money, Unit, describe, from_units, to_units
from lanescope.telemetry.records import SpendRecord

T = TypeVar("T")
BudgetScope = Literal["run", "tenant"]
# What a call used, in whichever unit it is asked for. A ledger that fails open learns the unit only later.
UsedIn = Callable[[Unit], int]


class Balance(Struct, frozen=True):
    """The state of a budget, where available + held + spent = limit. Tokens are integers, and dollars Decimals."""

    unit: Literal["tokens", "usd"]
    period: str
    limit: Amount
    held: Amount
    spent: Amount
    available: Amount


def balance(unit: Unit, *, period: str, limit: int, held: int, spent: int) -> Balance:
    """Return the balance that users see, from amounts in stored units."""
    return Balance(
        unit="tokens" if unit == "tokens" else "usd",
        period=period,
        limit=from_units(limit, unit),
        held=from_units(held, unit),
        spent=from_units(spent, unit),
        available=from_units(limit - held - spent, unit),
    )


def _how_to_set_limit(scope: BudgetScope, unit: Unit, units: int) -> str:
    """Return the code or the command that sets a budget's limit to `units`."""
    if unit == "tokens":
        argument = f"tokens={units}"
        option = f"--tokens {units}"
    else:
        dollars = from_units(units, unit)
        argument = f"usd='{dollars:f}'"
        option = f"--usd {dollars:f}"
    if scope == "run":
        return f"run.set_limit({argument})"
    return f"`lanescope budget set TENANT {option}`"


class BudgetExhausted(LanescopeError):
    """A budget does not cover the next call. Nothing was held.

    `retryable` says that only the holds of calls in flight stand in the way, so the call may fit once they end.
    """

    def __init__(
        self, scope: BudgetScope, account: str, unit: Unit, *, limit: int, held: int, spent: int, needed: int
    ) -> None:
        available = limit - held - spent
        self.retryable = spent + needed <= limit
        message = (
            f"{scope} {account!r} has spent {describe(spent, unit)} of {describe(limit, unit)} and has "
            f"{describe(max(0, available), unit)} free; the next call needs {describe(needed, unit)}. "
        )
        if self.retryable:
            remedy = _how_to_set_limit(scope, unit, held + spent + needed)
            message += f"Calls in flight hold {describe(held, unit)}. Wait for them, or raise the limit with {remedy}."
        else:
            remedy = _how_to_set_limit(scope, unit, spent + needed)
            message += f"To go on, raise the limit to at least that with {remedy}."
        super().__init__("budget_exhausted", message)
        self.scope = scope
        self.account = account
        self.limit = from_units(limit, unit)
        self.spent = from_units(spent, unit)
        self.needed = from_units(needed, unit)
        self.available = from_units(available, unit)
        self._record = SpendRecord(
            scope=scope,
            account=account,
            outcome="refused",
            unit=unit,
            budget=limit,
            available=available,
            held=needed,
            spent=spent,
        )


class Hold:
    """An amount set aside for one call. It is settled at most once, which sets its record's `used`.

    Leaving its `with` block unsettled charges the whole amount, since the request may have been sent.
    """

    def __init__(self, record: SpendRecord, charge: Callable[[UsedIn], int | None]) -> None:
        """`charge` takes what was used, and returns all that the account has spent, if that is known."""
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

        def used_in(unit: Unit) -> int:
            if units and unit != self._unit:
                raise InvalidInput("invalid_amount", f"{self._record.account!r} is limited in another unit.")
            return units

        self._settle(used_in)

    def _settle(self, used_in: UsedIn) -> None:
        with self._lock:
            if self._record.used is not None:
                return
            self._record.spent = self._charge(used_in)
            self._record.used = used_in(self._unit)
        if self._on_settled:
            self._on_settled(self._record)

    def release(self) -> None:
        """Settle the hold with no charge, because the call was never sent."""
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
    context = contextvars.copy_context()
    future = asyncio.get_running_loop().run_in_executor(None, context.run, work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:

        def clean_up(done: "asyncio.Future[T]") -> None:
            if done.exception() is None and undo:
                undo(done.result())

        future.add_done_callback(clean_up)
        await asyncio.wait([future])
        raise

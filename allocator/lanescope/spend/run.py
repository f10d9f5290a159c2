"""The budget of one agent run."""

import uuid
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct

from lanescope.errors import InvalidInput
from lanescope.host import files, forks
from lanescope.spend.amounts import Amount, Money, Unit, read_amount
from lanescope.spend.holds import Balance, BudgetExhausted, Hold, balance
from lanescope.telemetry.records import SpendRecord


class RunOutcome(Struct, frozen=True):
    """How a run ended. If it was exhausted, `message` says how to raise the limit."""

    status: Literal["completed", "exhausted"]
    result: Any
    spent: Amount
    needed: Amount | None = None
    message: str = ""


class _SavedRun(Struct, forbid_unknown_fields=True):
    """The state that `RunBudget.to_dict` writes and `from_dict` reads."""

    format: Literal[1]
    id: str
    unit: Unit
    limit: Annotated[int, Meta(ge=0)]
    spent: Annotated[int, Meta(ge=0)]


class RunBudget:
    """A balance that parallel steps and sub-agents can share, across threads and tasks.

    As a `with` block it ends the run cleanly when a budget is exhausted: keep the partial result in
    `result` as you go, and read `outcome` afterwards.
    """

    result: Any
    outcome: RunOutcome | None

    def __init__(self, tokens: int | None = None, *, usd: Money | None = None, id: str | None = None) -> None:
        self._unit, self._limit = read_amount(tokens, usd)
        if id is None or id == "":
            id = uuid.uuid4().hex[:16]
        self.id = str(id)
        self.result = None
        self.outcome = None
        self._held = 0
        self._spent = 0
        self._lock = forks.Lock()

    @property
    def balance(self) -> Balance:
        with self._lock:
            return balance(self._unit, period="total", limit=self._limit, held=self._held, spent=self._spent)

    def set_limit(self, *, tokens: int | None = None, usd: Money | None = None) -> None:
        self._limit = self._to_units(tokens, usd)

    def reserve(self, *, tokens: int | None = None, usd: Money | None = None) -> Hold:
        """Hold a step's worst case, or raise BudgetExhausted. `context.call(run=...)` does this for you."""
        return self._reserve(self._to_units(tokens, usd))

    def to_dict(self) -> dict[str, Any]:
        """Return the state to save with the run. Open holds count as spent, since their calls may have been sent."""
        with self._lock:
            saved = _SavedRun(
                format=1, id=self.id, unit=self._unit, limit=self._limit, spent=self._spent + self._held
            )
        return msgspec.structs.asdict(saved)

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        saved = files.convert(state, _SavedRun, "invalid_amount", source="the saved run")
        run = cls(0, id=saved.id)
        run._unit = saved.unit
        run._limit = saved.limit
        run._spent = saved.spent
        return run

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_dict, (self.to_dict(),)

    def __enter__(self) -> Self:
        self.outcome = None
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if error is None:
            self.outcome = RunOutcome(status="completed", result=self.result, spent=self.balance.spent)
            return False
        refusal = _as_refusal(error)
        if refusal is None:
            return False
        self.outcome = RunOutcome(
            status="exhausted",
            result=self.result,
            spent=self.balance.spent,
            needed=refusal.needed,
            message=str(refusal),
        )
        return True

    def _to_units(self, tokens: int | None, usd: Money | None) -> int:
        """Return an amount in stored units, or raise if it is not in this run's unit."""
        unit, units = read_amount(tokens, usd)
        if unit != self._unit:
            raise InvalidInput(
                "invalid_amount", f"this run's budget is in {self.balance.unit}. Use that unit."
            )
        return units

    def _reserve(self, units: int) -> Hold:
        with self._lock:
            available = self._limit - self._held - self._spent
            if units > available:
                raise BudgetExhausted(
                    "run",
                    self.id,
                    self._unit,
                    limit=self._limit,
                    held=self._held,
                    spent=self._spent,
                    needed=units,
                )
            self._held += units

        def charge(used: int) -> int:
            with self._lock:
                self._held -= units
                self._spent += used
                return self._spent

        record = SpendRecord(
            scope="run",
            account=self.id,
            outcome="settled",
            unit=self._unit,
            budget=self._limit,
            available=available,
            held=units,
        )
        return Hold(record, charge)


def _as_refusal(error: BaseException) -> BudgetExhausted | None:
    """Return the BudgetExhausted that ended a run, or None if anything else went wrong."""
    # Parallel steps in a task group raise their errors together.
    if isinstance(error, BaseExceptionGroup):
        _, other_errors = error.split(BudgetExhausted)
        if other_errors is not None:
            return None
        return _as_refusal(error.exceptions[0])
    return error if isinstance(error, BudgetExhausted) else None

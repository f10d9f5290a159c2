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


class _Saved(Struct, forbid_unknown_fields=True):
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
        self.id = uuid.uuid4().hex[:16] if id is None or id == "" else str(id)
        self.result = self.outcome = None
        self._held = self._spent = 0
        self._lock = forks.Lock()

    @property
    def balance(self) -> Balance:
        with self._lock:
            return balance(self._unit, "total", self._limit, self._held, self._spent)

    def set_limit(self, *, tokens: int | None = None, usd: Money | None = None) -> None:
        self._limit = self._read(tokens, usd)

    def reserve(self, *, tokens: int | None = None, usd: Money | None = None) -> Hold:
        """Hold a step's worst case, or raise BudgetExhausted. `context.call(run=...)` does this for you."""
        return self._reserve(self._read(tokens, usd))

    def to_dict(self) -> dict[str, Any]:
        """State to save with the run. Open holds are saved as spent, since their calls may have gone out."""
        with self._lock:
            return msgspec.structs.asdict(
                _Saved(1, self.id, self._unit, self._limit, self._spent + self._held)
            )

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        saved = files.convert(state, _Saved, "invalid_amount", source="the saved run")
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
        if isinstance(error, BaseExceptionGroup):  # From parallel steps in a task group.
            exhausted, others = error.split(BudgetExhausted)
            while isinstance(exhausted, BaseExceptionGroup) and others is None:
                error = exhausted = exhausted.exceptions[0]  # type: ignore[assignment]
        if isinstance(error, BudgetExhausted):
            self.outcome = RunOutcome("exhausted", self.result, self.balance.spent, error.needed, str(error))
        elif error is None:
            self.outcome = RunOutcome("completed", self.result, self.balance.spent)
        return isinstance(error, BudgetExhausted)

    def _read(self, tokens: int | None, usd: Money | None) -> int:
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

        return Hold(SpendRecord("run", self.id, "settled", self._unit, self._limit, available, units), charge)

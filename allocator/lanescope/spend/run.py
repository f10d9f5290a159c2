"""The budget of one agent run."""

import time
import uuid
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct

from lanescope.errors import InvalidInput
from lanescope.host import files, forks
from lanescope.spend.amounts import Amount, Money, Unit, read_amount
from lanescope.spend.backend import HoldSize
from lanescope.spend.holds import Balance, BudgetExhausted, Hold, UsedIn, balance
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

    format: Literal[1, 2]
    id: str
    unit: Unit
    limit: Annotated[int, Meta(ge=0)]
    spent: Annotated[int, Meta(ge=0)]
    # Format 1 has no start. It is text, because some JSON readers round a number of this size.
    started_ns: Annotated[str, Meta(pattern=r"^[0-9]{1,19}$")] | None = None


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
        # Two runs can have one id, and their start tells them apart.
        self._started_ns = time.time_ns()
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
        units = self._to_units(tokens, usd)
        return self._reserve(HoldSize(needed=units, held=units))

    def to_dict(self) -> dict[str, Any]:
        """Return the state to save with the run. Open holds count as spent, since their calls may have been sent."""
        with self._lock:
            saved = _SavedRun(
                format=2,
                id=self.id,
                unit=self._unit,
                limit=self._limit,
                spent=self._spent + self._held,
                started_ns=str(self._started_ns),
            )
        return msgspec.structs.asdict(saved)

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        saved = files.convert(state, _SavedRun, "invalid_amount", source="the saved run")
        run = cls(0, id=saved.id)
        run._unit = saved.unit
        run._limit = saved.limit
        run._spent = saved.spent
        if saved.started_ns:
            run._started_ns = int(saved.started_ns)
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

    def _reserve(self, size: HoldSize) -> Hold:
        with self._lock:
            available = self._limit - self._held - self._spent
            if size.needed > available:
                refusal = BudgetExhausted(
                    "run",
                    self.id,
                    self._unit,
                    limit=self._limit,
                    held=self._held,
                    spent=self._spent,
                    needed=size.needed,
                )
                refusal._record.run_started_ns = self._started_ns
                raise refusal
            self._held += size.held

        def charge(used_in: UsedIn) -> int:
            used = used_in(self._unit)
            with self._lock:
                self._held -= size.held
                self._spent += used
                return self._spent

        record = SpendRecord(
            scope="run",
            account=self.id,
            outcome="settled",
            unit=self._unit,
            budget=self._limit,
            available=available,
            held=size.held,
            run_started_ns=self._started_ns,
        )
        return Hold(record, charge)


def _as_refusal(error: BaseException) -> BudgetExhausted | None:
    """Return the BudgetExhausted that ended a run, or None if anything else went wrong."""
    if isinstance(error, BudgetExhausted):
        return error
    # Parallel steps in a task group raise their errors together.
    if isinstance(error, BaseExceptionGroup):
        refusals = [_as_refusal(each) for each in error.exceptions]
        return refusals[0] if all(refusals) else None
    # A framework may raise an error of its own from one that a tool's or a subagent's call raised.
    return _as_refusal(error.__cause__) if error.__cause__ else None

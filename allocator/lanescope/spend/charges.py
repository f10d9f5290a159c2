"""The holds that one call places, on its runs and on its tenant."""

from collections.abc import Sequence
from functools import partial

from lanescope.errors import LanescopeError
from lanescope.providers.usage import Usage
from lanescope.spend.amounts import Unit
from lanescope.spend.backend import HoldSize
from lanescope.spend.holds import BudgetExhausted, Hold
from lanescope.spend.ledger import Ledger
from lanescope.spend.pricing import CallSize, Pricing
from lanescope.spend.run import RunBudget
from lanescope.telemetry.records import SpendRecord


class Charges:
    """Holds the worst case of one call against its budgets, and then charges what the call used.

    Either every budget that applies has a hold in `_holds`, or none has.
    """

    def __init__(
        self, pricing: Pricing, runs: Sequence[RunBudget], ledger: Ledger | None, tenant: str | None
    ) -> None:
        if tenant is not None and ledger is None:
            raise LanescopeError(
                "invalid_ledger", "tenant= needs a ledger. Pass Budgeter(ledger=Ledger.open(...))."
            )
        self._pricing = pricing
        self._runs = runs
        self._ledger = ledger
        self._tenant = tenant
        self._holds: list[Hold] = []
        self._refusal: SpendRecord | None = None

    @property
    def is_limited(self) -> bool:
        """Whether any budget holds for the call. A tenant with no limit holds nothing."""
        return bool(self._holds) and self._refusal is None

    def hold(self, size: CallSize) -> None:
        """Place a hold on each run and on the tenant. If any fails, release the others."""
        self._size = size
        self._holds = []
        self._refusal = None
        try:
            for run in self._runs:
                self._holds.append(run._reserve(self._hold_size(size, "run", run._unit)))
            if self._ledger and self._tenant is not None:
                hold = self._ledger._reserve(self._tenant, partial(self._hold_size, size, "tenant"))
                if hold:
                    self._holds.append(hold)
        except BudgetExhausted as refusal:
            self.release()
            self._refusal = refusal._record
            for stopped in self._holds:
                stopped._record.outcome = "stopped"
            raise
        except BaseException:
            self.release()
            self._holds = []
            raise

    def would_admit(self, size: CallSize) -> bool:
        """Return whether a call of this size would have been admitted when the holds were placed."""
        for hold in self._holds:
            available = hold._record.available
            wanted = self._hold_size(size, hold._record.scope, hold._unit)
            if available is not None and wanted.needed > available:
                return False
        return True

    def covers(self, size: CallSize) -> bool:
        """Return whether a call of this size needs no new holds."""
        for hold in self._holds:
            wanted = self._hold_size(size, hold._record.scope, hold._unit)
            if wanted.held > (hold._record.held or 0):
                return False
        return size.cache_seconds == self._size.cache_seconds and self.would_admit(size)

    def ledger_answers_within(self, seconds: float) -> bool:
        return self._tenant is None or self._ledger is None or self._ledger._answers_within(seconds)

    def settle(self, usage: Usage, *, estimated: bool) -> None:
        """Charge the usage. `estimated` says that the provider did not report all of it."""
        if self._ledger and usage.output_tokens is not None and not estimated:
            self._ledger._output_lengths.add((self._tenant, self._pricing.model), usage.output_tokens)
        for hold in self._holds:
            hold._record.estimated = estimated or None
            hold._settle(partial(self._pricing.used, self._size, usage))

    def release(self) -> None:
        for hold in self._holds:
            hold.release()

    def records(self) -> list[SpendRecord]:
        """Return the records of the holds and of any refusal, and forget them so that each is emitted once."""
        records = [hold._record for hold in self._holds]
        if self._refusal:
            records.append(self._refusal)
        self._refusal = None
        self._holds = []
        for record in records:
            needed_output, held_output = self._output_tokens(self._size, record.scope)
            output_tokens = needed_output if record.outcome == "refused" else held_output
            record.model = self._pricing.model
            record.held_output = self._pricing.worst_case(
                self._size, record.unit or "tokens", input_tokens=0, output_tokens=output_tokens
            )
        return records

    def _hold_size(self, size: CallSize, scope: str | None, unit: Unit) -> HoldSize:
        if not size.reports_usage:
            raise LanescopeError(
                "unmetered_endpoint",
                "this endpoint starts work whose usage it does not report, so a budget cannot be enforced for it. "
                "Call it without a run, and as a tenant with no limit.",
            )
        needed_output, held_output = self._output_tokens(size, scope)
        worst_case = partial(self._pricing.worst_case, size, unit)
        return HoldSize(
            needed=worst_case(input_tokens=size.input_tokens, output_tokens=needed_output),
            held=worst_case(input_tokens=size.max_input_tokens, output_tokens=held_output),
        )

    def _output_tokens(self, size: CallSize, scope: str | None) -> tuple[int, int]:
        """Return the output tokens that must be free for the call to be admitted, and those that are held."""
        held = size.max_output_tokens
        ledger = self._ledger
        if scope == "tenant" and ledger and ledger._output_quantile:
            key = (self._tenant, self._pricing.model)
            usual_length = ledger._output_lengths.quantile(key, ledger._output_quantile)
            held = min(held, usual_length or held)
        # A call with no cap could never be admitted to a small budget if all that the model can write had to be free.
        needed = held if size.has_output_cap else min(held, 1)
        return needed, held

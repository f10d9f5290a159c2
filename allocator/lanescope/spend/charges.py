"""The holds that one call places, on its run and on its tenant."""

import logging
from decimal import Decimal
from functools import partial

from lanescope.errors import LanescopeError
from lanescope.models.cost import Counts, Rates, cost
from lanescope.models.prices import all_rates, find_price
from lanescope.models.quotes import quote
from lanescope.providers.usage import Usage
from lanescope.spend.amounts import Unit, from_units, to_units
from lanescope.spend.holds import BudgetExhausted, Hold
from lanescope.spend.ledger import Ledger
from lanescope.spend.run import RunBudget
from lanescope.telemetry.records import SpendRecord

_log = logging.getLogger("lanescope")


class Charges:
    def __init__(
        self, ledger: Ledger | None, run: RunBudget | None, tenant: str | None, provider: str, model: str
    ) -> None:
        if tenant is not None and ledger is None:
            raise LanescopeError(
                "invalid_ledger", "tenant= needs a ledger. Pass Budgeter(ledger=Ledger.open(...))."
            )
        self._ledger = ledger
        self._run = run
        self._tenant = tenant
        self._provider = provider
        self._model = model
        self._own = ledger._prices if ledger else {}
        self._cache_seconds: int | None = None
        self._holds: list[Hold] = []
        self._refusal: SpendRecord | None = None

    def hold(self, input_tokens: int, output_cap: int, cache_seconds: int | None) -> None:
        """Place both holds, or neither."""
        output = output_cap
        self._holds = []
        self._cache_seconds = cache_seconds
        try:
            if self._run is not None:
                hold = self._run._reserve(self._worst_case(input_tokens, output, self._run._unit))
                self._keep(hold._record, output)
                self._holds.append(hold)
            if self._ledger and self._tenant is not None:
                if share := self._ledger._output_quantile:
                    output = min(
                        output, self._ledger._lengths.quantile((self._tenant, self._model), share) or output
                    )
                hold = self._ledger._reserve(self._tenant, partial(self._worst_case, input_tokens, output))
                self._keep(hold._record, output)
                self._holds.append(hold)
        except BaseException as error:
            self.release()
            self._holds = []
            if isinstance(error, BudgetExhausted):
                self._refusal = self._keep(error._record, output)
            raise

    def settle(self, usage: Usage) -> None:
        """Charge the reported usage or, where that is not known, each whole hold."""
        given = usage.input_tokens
        produced = usage.output_tokens
        billed = (usage, *usage.passes)
        if self._ledger and produced is not None:
            self._ledger._lengths.add((self._tenant, self._model), produced)
        for hold in self._holds:
            if given is None or produced is None:
                hold._record.estimated = True
                self._charge(hold, hold._record.held or 0)
            elif hold._unit == "tokens":
                self._charge(
                    hold, sum((each.input_tokens or 0) + (each.output_tokens or 0) for each in billed)
                )
            else:
                self._charge(hold, to_units(sum(map(self._cost, billed), Decimal(0)), "nanousd"))

    def release(self) -> None:
        for hold in self._holds:
            self._charge(hold, 0)

    def records(self) -> list[SpendRecord]:
        """Each is given out once."""
        found = [self._refusal] if self._refusal else [hold._record for hold in self._holds]
        self._refusal = None
        self._holds = []
        return found

    def _keep(self, record: SpendRecord, output: int) -> SpendRecord:
        record.model = self._model
        record.held_output = self._worst_case(0, output, record.unit or "tokens")
        return record

    def _charge(self, hold: Hold, units: int) -> None:
        try:
            hold.settle(from_units(units, hold._unit))
        except LanescopeError as error:
            # The answer is already paid for, so the application gets it. The hold expires by itself.
            hold._record.outcome = "unmetered"
            _log.warning("a finished call could not be charged: %s", error)

    def _worst_case(self, input_tokens: int, output_tokens: int, unit: Unit) -> int:
        if unit == "tokens":
            return input_tokens + output_tokens
        rates = self._rates(input_tokens)
        # Writing to the cache can cost more than plain input.
        long = input_tokens if self._cache_seconds == 3600 else 0
        plain = Counts(input_tokens, output_tokens)
        written = Counts(input_tokens, output_tokens, 0, input_tokens, long)
        return to_units(max(cost(plain, rates), cost(written, rates)), "nanousd")

    def _cost(self, usage: Usage) -> Decimal:
        counts = Counts(
            usage.input_tokens or 0,
            usage.output_tokens or 0,
            usage.cache_read_tokens or 0,
            usage.cache_write_tokens or 0,
            usage.cache_write_1h_tokens or 0,
            usage.web_searches or 0,
        )
        found = quote(
            self._provider,
            usage.model if usage.server_pass and usage.model else self._model,
            counts.input,
            answered=usage.model,
            tier=usage.service_tier,
            cache_seconds=self._cache_seconds,
        )
        own = self._own.get(usage.model or "") or self._own.get(found.model)
        rates = all_rates(own, Decimal(1) if found.factor is None else found.factor) if own else found.rates
        # The answer is already paid for, so without a better price it takes the one that it was held at.
        return Decimal(cost(counts, rates or self._rates(counts.input)))

    def _rates(self, input_tokens: int) -> Rates:
        price = self._own.get(self._model) or find_price(
            self._provider, self._model, input_tokens, cache_seconds=self._cache_seconds
        )
        if price:
            return all_rates(price)
        raise LanescopeError(
            "unknown_price",
            f"model {self._model!r} has no known price, so a money limit cannot bind it. "
            "Limit tokens, or pass Ledger.open(prices={model: Price(...)}).",
        )

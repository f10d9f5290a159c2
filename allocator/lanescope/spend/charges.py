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
_ONE_HOUR_SECONDS = 3600


class Charges:
    """Holds the worst case of one call against its budgets, and then charges what the call used.

    Either every budget that applies has a hold in `_holds`, or none has.
    """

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
        self._custom_prices = ledger._prices if ledger else {}
        self._cache_seconds: int | None = None
        self._holds: list[Hold] = []
        self._refusal: SpendRecord | None = None

    def hold(self, input_tokens: int, output_cap: int, cache_seconds: int | None) -> None:
        """Place a hold on the run and one on the tenant. If either fails, release the other."""
        output_tokens = output_cap
        self._holds = []
        self._cache_seconds = cache_seconds
        try:
            if self._run is not None:
                hold = self._run._reserve(self._worst_case(input_tokens, output_tokens, self._run._unit))
                self._describe_call(hold._record, output_tokens)
                self._holds.append(hold)
            if self._ledger and self._tenant is not None:
                output_tokens = self._expected_output(self._ledger, output_cap)
                worst_case_in = partial(self._worst_case, input_tokens, output_tokens)
                hold = self._ledger._reserve(self._tenant, worst_case_in)
                self._describe_call(hold._record, output_tokens)
                self._holds.append(hold)
        except BaseException as error:
            self.release()
            self._holds = []
            if isinstance(error, BudgetExhausted):
                self._describe_call(error._record, output_tokens)
                self._refusal = error._record
            raise

    def settle(self, usage: Usage) -> None:
        """Charge the reported usage or, where that is not known, each whole hold."""
        if self._ledger and usage.output_tokens is not None:
            self._ledger._output_lengths.add((self._tenant, self._model), usage.output_tokens)
        billed = (usage, *usage.passes)
        for hold in self._holds:
            if usage.input_tokens is None or usage.output_tokens is None:
                hold._record.estimated = True
                units = hold._record.held or 0
            elif hold._unit == "tokens":
                units = sum((part.input_tokens or 0) + (part.output_tokens or 0) for part in billed)
            else:
                dollars = sum(self._cost(part) for part in billed)
                units = to_units(dollars, "nanousd")
            self._charge(hold, units)

    def release(self) -> None:
        for hold in self._holds:
            self._charge(hold, 0)

    def records(self) -> list[SpendRecord]:
        """Return the records of the holds, or of the refusal, and forget them so that each is emitted once."""
        records = [self._refusal] if self._refusal else [hold._record for hold in self._holds]
        self._refusal = None
        self._holds = []
        return records

    def _expected_output(self, ledger: Ledger, output_cap: int) -> int:
        """Return the output tokens to hold for the tenant: the cap, or a quantile of its recent answers."""
        if not ledger._output_quantile:
            return output_cap
        usual_length = ledger._output_lengths.quantile((self._tenant, self._model), ledger._output_quantile)
        if not usual_length:
            return output_cap
        return min(output_cap, usual_length)

    def _describe_call(self, record: SpendRecord, output_tokens: int) -> None:
        """Add the model to a hold's record, and the part of the hold that is for output."""
        record.model = self._model
        record.held_output = self._worst_case(0, output_tokens, record.unit or "tokens")

    def _charge(self, hold: Hold, units: int) -> None:
        try:
            hold.settle(from_units(units, hold._unit))
        except LanescopeError as error:
            # The answer is already paid for, so the application gets it. The hold expires by itself.
            hold._record.outcome = "unmetered"
            _log.warning("a finished call could not be charged: %s", error)

    def _worst_case(self, input_tokens: int, output_tokens: int, unit: Unit) -> int:
        """Return the most that a call of this size can be charged, in `unit`."""
        if unit == "tokens":
            return input_tokens + output_tokens
        rates = self._rates(input_tokens)
        # Writing to the cache can cost more than plain input.
        written_1h = input_tokens if self._cache_seconds == _ONE_HOUR_SECONDS else 0
        uncached = Counts(input=input_tokens, output=output_tokens)
        all_written = Counts(
            input=input_tokens, output=output_tokens, written=input_tokens, written_1h=written_1h
        )
        dollars = max(cost(uncached, rates), cost(all_written, rates))
        return to_units(dollars, "nanousd")

    def _cost(self, usage: Usage) -> Decimal:
        """Return the cost of the reported usage, in dollars."""
        counts = Counts(
            input=usage.input_tokens or 0,
            output=usage.output_tokens or 0,
            read=usage.cache_read_tokens or 0,
            written=usage.cache_write_tokens or 0,
            written_1h=usage.cache_write_1h_tokens or 0,
            searches=usage.web_searches or 0,
        )
        # Extra work by the provider, such as a compaction, can run on a model of its own.
        model = usage.model if usage.server_pass and usage.model else self._model
        quoted = quote(
            self._provider,
            model,
            counts.input,
            answered=usage.model,
            tier=usage.service_tier,
            cache_seconds=self._cache_seconds,
        )
        rates = quoted.rates
        custom_price = self._custom_prices.get(usage.model or "") or self._custom_prices.get(quoted.model)
        if custom_price:
            factor = Decimal(1) if quoted.factor is None else quoted.factor
            rates = all_rates(custom_price, factor)
        if rates is None:
            # The call has already been made, so it is charged at the price that was used for its hold.
            rates = self._rates(counts.input)
        return Decimal(cost(counts, rates))

    def _rates(self, input_tokens: int) -> Rates:
        """Return the rates of the model that was asked for, or raise if it has no known price."""
        price = self._custom_prices.get(self._model)
        if price is None:
            price = find_price(self._provider, self._model, input_tokens, cache_seconds=self._cache_seconds)
        if price:
            return all_rates(price)
        raise LanescopeError(
            "unknown_price",
            f"model {self._model!r} has no known price, so a dollar limit cannot be enforced for it. "
            "Limit tokens, or pass Ledger.open(prices={model: Price(...)}).",
        )

"""Tenants' spending limits, shared by many processes. A call places a hold first, and settles it afterwards."""

import logging
import secrets
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Self, get_args

from lanescope.errors import InvalidInput, LanescopeError
from lanescope.models.output_lengths import OutputLengths
from lanescope.models.prices import Price
from lanescope.spend.amounts import Amount, Money, Unit, read_amount
from lanescope.spend.backend import Backend, Limit, Period
from lanescope.spend.holds import Balance, BudgetExhausted, Hold, balance, in_thread
from lanescope.telemetry.emitter import Emitter
from lanescope.telemetry.records import SpendRecord

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry

_log = logging.getLogger("lanescope")
_MAX_TENANT_LENGTH = 512
_DAY_SECONDS = 86_400
# These are `strftime` formats, which name the current period in an account's key.
_PERIOD_KEYS = {"total": "total", "day": "%Y-%m-%d", "month": "%Y-%m"}


class Ledger:
    """The limits and spending of tenants. Make one with `Ledger.open`. It is safe across threads, tasks and forks."""

    _backend: Backend
    _hold_seconds: float
    _fail_open: bool
    _output_quantile: float | None
    _prices: Mapping[str, Price]
    _clock: Callable[[], float]
    _output_lengths: OutputLengths
    _emitter: Emitter

    @classmethod
    def open(
        cls,
        url: str = "sqlite:///spend.db",
        *,
        hold_seconds: float = 600,
        fail_open: bool = False,
        output_quantile: float | None = None,
        prices: Mapping[str, Price] | None = None,
        tracer_provider: "TracerProvider | None" = None,
        registry: "CollectorRegistry | None" = None,
        clock: Callable[[], float] = time.time,
    ) -> Self:
        """Open `sqlite:///relative.db`, `sqlite:////absolute.db` or `redis://host:port/0`.

        A hold is released after `hold_seconds`. With `fail_open`, calls go through uncharged while the
        ledger is unreachable or empty. With `output_quantile`, a call holds that quantile of recent answers' lengths
        in place of the output cap. `prices` adds to or replaces the bundled ones, by model name. A Redis ledger
        goes by the server's clock, unless it is given a `clock` that is over a day from it, as in a simulation.
        """
        hold_is_valid = hold_seconds > 0
        quantile_is_valid = output_quantile is None or 0 < output_quantile <= 1
        if not (hold_is_valid and quantile_is_valid):
            raise InvalidInput(
                "invalid_amount", "hold_seconds must be above 0, and output_quantile from 0 to 1."
            )
        ledger = cls()
        ledger._backend = _connect(url)
        ledger._hold_seconds = hold_seconds
        ledger._fail_open = fail_open
        ledger._clock = clock
        ledger._output_quantile = output_quantile
        ledger._output_lengths = OutputLengths()
        ledger._prices = prices or {}
        ledger._emitter = Emitter(tracer_provider, registry)
        return ledger

    def set_limit(
        self, tenant: str, *, tokens: int | None = None, usd: Money | None = None, period: Period = "total"
    ) -> None:
        """Replace a tenant's limit. Days and months are in UTC.

        What the tenant has already spent still counts, unless the unit or the period changes.
        """
        if period not in get_args(Period):
            raise InvalidInput("invalid_amount", f"period must be total, day or month, not {period!r}.")
        if not isinstance(tenant, str) or not 0 < len(tenant) <= _MAX_TENANT_LENGTH:
            raise InvalidInput(
                "unknown_tenant", f"a tenant's name must be 1 to {_MAX_TENANT_LENGTH} characters."
            )
        unit, units = read_amount(tokens, usd)
        self._backend.set_limit(tenant, Limit(unit, units, period))

    def tenants(self) -> list[str]:
        return sorted(self._backend.tenants())

    def balance(self, tenant: str) -> Balance:
        limit = self._limit(tenant)
        now = self._now()
        totals = self._backend.totals(_account(tenant, limit, now), now)
        return balance(
            limit.unit, period=limit.period, limit=limit.units, held=totals.held, spent=totals.spent
        )

    def available(self, tenant: str) -> Amount:
        return self.balance(tenant).available

    def reserve(self, tenant: str, *, tokens: int | None = None, usd: Money | None = None) -> Hold:
        """Hold an amount, or raise BudgetExhausted. `context.call(tenant=...)` does this for you."""
        unit, units = read_amount(tokens, usd)

        def size_in(limit_unit: Unit) -> int:
            if limit_unit != unit:
                wanted = "tokens=" if limit_unit == "tokens" else "usd="
                raise InvalidInput(
                    "invalid_amount", f"tenant {tenant!r} is limited in another unit. Pass {wanted}."
                )
            return units

        try:
            hold = self._reserve(tenant, size_in, assumed_unit=unit)
        except BudgetExhausted as refusal:
            self._emitter.emit(refusal._record)
            raise
        hold._on_settled = self._emitter.emit
        return hold

    async def areserve(self, tenant: str, *, tokens: int | None = None, usd: Money | None = None) -> Hold:
        return await in_thread(lambda: self.reserve(tenant, tokens=tokens, usd=usd), undo=Hold.release)

    def close(self) -> None:
        self._backend.close()

    def _now(self) -> float:
        """Return the time by the storage's clock where it has one, so that all hosts agree."""
        local_time = self._clock()
        shared_time = self._backend.now()
        if shared_time is None:
            return local_time
        is_simulated = self._clock is not time.time and abs(local_time - shared_time) > _DAY_SECONDS
        return local_time if is_simulated else shared_time

    def _limit(self, tenant: str) -> Limit:
        limit = self._backend.limit(tenant)
        if limit is None:
            if self._fail_open and not self._backend.tenants():
                raise LanescopeError(
                    "ledger_unavailable",
                    "the ledger has no limits at all. A restart may have lost them.",
                )
            message = (
                f"tenant {tenant!r} has no limit. Set one with ledger.set_limit or `lanescope budget set`."
            )
            raise LanescopeError("unknown_tenant", message)
        return limit

    def _reserve(self, tenant: str, size_in: Callable[[Unit], int], assumed_unit: Unit = "tokens") -> Hold:
        """Place a hold, or raise BudgetExhausted.

        `size_in` gives the hold's size in a unit, since the unit is not known until the tenant's limit is read.
        If it cannot be read and the ledger fails open, the hold is in `assumed_unit` and charges nothing.
        """
        try:
            limit = self._limit(tenant)
            now = self._now()
            hold_id = secrets.token_hex(12)
            units = size_in(limit.unit)
            account = _account(tenant, limit, now)
            before = self._backend.reserve(
                account, hold_id, units=units, limit=limit.units, now=now, expires=now + self._hold_seconds
            )
        except LanescopeError as error:
            self._raise_unless_failing_open(error)
            unmetered = SpendRecord(
                scope="tenant",
                account=tenant,
                outcome="unmetered",
                unit=assumed_unit,
                held=size_in(assumed_unit),
            )
            return Hold(unmetered, charge=lambda used: None)
        available = limit.units - before.held - before.spent
        if units > available:
            raise BudgetExhausted(
                "tenant",
                tenant,
                limit.unit,
                limit=limit.units,
                held=before.held,
                spent=before.spent,
                needed=units,
            )
        record = SpendRecord(
            scope="tenant",
            account=tenant,
            outcome="settled",
            unit=limit.unit,
            budget=limit.units,
            available=available,
            held=units,
        )

        def charge(used: int) -> int | None:
            try:
                return self._backend.settle(account, hold_id, used)
            except LanescopeError as error:
                self._raise_unless_failing_open(error)
                record.outcome = "unmetered"
                return None

        return Hold(record, charge)

    def _raise_unless_failing_open(self, error: LanescopeError) -> None:
        if not self._fail_open or error.code != "ledger_unavailable":
            raise error
        _log.warning("a call is not being charged: %s", error)


def _account(tenant: str, limit: Limit, now: float) -> str:
    """Return the key of the tenant's account for the current period, such as `tokens:2026-03:acme`."""
    period = time.strftime(_PERIOD_KEYS[limit.period], time.gmtime(now))
    return f"{limit.unit}:{period}:{tenant}"


def _connect(url: str) -> Backend:
    path = url.removeprefix("sqlite:///")
    if url.startswith("sqlite:///") and path:
        from lanescope.spend.sqlite import SqliteBackend

        backend = SqliteBackend(path)
        backend.tenants()  # A wrong or damaged file is reported now, not at the first call.
        return backend
    if url.startswith(("redis://", "rediss://", "unix://")):
        try:
            from lanescope.spend.redis import RedisBackend

            return RedisBackend(url)
        except ImportError:
            raise LanescopeError(
                "ledger_unavailable", "a Redis ledger needs the redis extra. Install it."
            ) from None
        except ValueError:
            # The address is malformed, which the error below reports.
            pass
    raise InvalidInput("invalid_ledger", "a ledger's address is sqlite:///spend.db or redis://host:6379/0.")

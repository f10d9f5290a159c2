"""Ceilings that many processes share: reserve before the call, reconcile after it."""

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
_PERIOD_KEYS = {"total": "total", "day": "%Y-%m-%d", "month": "%Y-%m"}


class Ledger:
    """Make one with `Ledger.open`. It is safe across threads, tasks and forks."""

    _backend: Backend
    _hold_seconds: float
    _fail_open: bool
    _output_quantile: float | None
    _prices: Mapping[str, Price]
    _clock: Callable[[], float]
    _lengths: OutputLengths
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
        if not hold_seconds > 0 or not (output_quantile is None or 0 < output_quantile <= 1):
            raise InvalidInput(
                "invalid_amount", "hold_seconds must be above 0, and output_quantile from 0 to 1."
            )
        ledger = cls()
        ledger._backend = _connect(url)
        ledger._hold_seconds = hold_seconds
        ledger._fail_open = fail_open
        ledger._clock = clock
        ledger._output_quantile = output_quantile
        ledger._lengths = OutputLengths()
        ledger._prices = prices or {}
        ledger._emitter = Emitter(tracer_provider, registry)
        return ledger

    def set_limit(
        self, tenant: str, *, tokens: int | None = None, usd: Money | None = None, period: Period = "total"
    ) -> None:
        """Replace a tenant's limit. Days and months are in UTC. Use so far counts if unit and period stay."""
        if period not in get_args(Period):
            raise InvalidInput("invalid_amount", f"period must be total, day or month, not {period!r}.")
        if not isinstance(tenant, str) or not 0 < len(tenant) <= 512:
            raise InvalidInput("unknown_tenant", "a tenant's name must be 1 to 512 characters.")
        self._backend.set_limit(tenant, Limit(*read_amount(tokens, usd), period))

    def tenants(self) -> list[str]:
        return sorted(self._backend.tenants())

    def balance(self, tenant: str) -> Balance:
        limit = self._limit(tenant)
        now = self._now()
        return balance(
            limit.unit, limit.period, limit.units, *self._backend.totals(_account(tenant, limit, now), now)
        )

    def available(self, tenant: str) -> Amount:
        return self.balance(tenant).available

    def reserve(self, tenant: str, *, tokens: int | None = None, usd: Money | None = None) -> Hold:
        """Hold an amount, or raise BudgetExhausted. `context.call(tenant=...)` does this for you."""
        unit, units = read_amount(tokens, usd)

        def size(limit_unit: Unit) -> int:
            if limit_unit != unit:
                wanted = "tokens=" if limit_unit == "tokens" else "usd="
                raise InvalidInput(
                    "invalid_amount", f"tenant {tenant!r} is limited in another unit. Pass {wanted}."
                )
            return units

        try:
            hold = self._reserve(tenant, size, unit)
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
        own = self._clock()
        shared = self._backend.now()
        simulated = shared is not None and self._clock is not time.time and abs(own - shared) > 86_400
        return own if shared is None or simulated else shared

    def _limit(self, tenant: str) -> Limit:
        if (limit := self._backend.limit(tenant)) is None:
            if self._fail_open and not self._backend.tenants():
                raise LanescopeError(
                    "ledger_unavailable",
                    "the ledger has no limits at all, as after a restart that lost them.",
                )
            message = (
                f"tenant {tenant!r} has no limit. Set one with ledger.set_limit or `lanescope budget set`."
            )
            raise LanescopeError("unknown_tenant", message)
        return limit

    def _reserve(self, tenant: str, size: Callable[[Unit], int], assumed: Unit = "tokens") -> Hold:
        try:
            limit = self._limit(tenant)
            now = self._now()
            name = secrets.token_hex(12)
            units = size(limit.unit)
            account = _account(tenant, limit, now)
            held, spent = self._backend.reserve(
                account, name, units, limit.units, now, now + self._hold_seconds
            )
        except LanescopeError as error:
            self._tolerate(error)
            return Hold(
                SpendRecord("tenant", tenant, "unmetered", assumed, held=size(assumed)), lambda used: None
            )
        if held + spent + units > limit.units:
            raise BudgetExhausted(
                "tenant", tenant, limit.unit, limit=limit.units, held=held, spent=spent, needed=units
            )

        def charge(used: int) -> int | None:
            try:
                return self._backend.settle(account, name, used)
            except LanescopeError as error:
                self._tolerate(error)
                record.outcome = "unmetered"
                return None

        available = limit.units - held - spent
        record = SpendRecord("tenant", tenant, "settled", limit.unit, limit.units, available, units)
        return Hold(record, charge)

    def _tolerate(self, error: LanescopeError) -> None:
        if not self._fail_open or error.code != "ledger_unavailable":
            raise error
        _log.warning("a call is not being charged: %s", error)


def _account(tenant: str, limit: Limit, now: float) -> str:
    return f"{limit.unit}:{time.strftime(_PERIOD_KEYS[limit.period], time.gmtime(now))}:{tenant}"


def _connect(url: str) -> Backend:
    if url.startswith("sqlite:///") and (path := url.removeprefix("sqlite:///")):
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
            pass
    raise InvalidInput("invalid_ledger", "a ledger's address is sqlite:///spend.db or redis://host:6379/0.")

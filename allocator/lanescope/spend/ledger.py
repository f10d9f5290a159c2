"""Tenants' spending limits, shared by many processes. A call places a hold first, and settles it afterwards."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Self, get_args

from lanescope.errors import InvalidInput, LanescopeError
from lanescope.models.output_lengths import OutputLengths
from lanescope.models.prices import Price
from lanescope.models.rules import load_prices
from lanescope.spend.amounts import MAX_UNITS, Amount, Money, Unit, read_amount
from lanescope.spend.backend import Backend, HoldSize, Limit, Period
from lanescope.spend.backlog import Backlog
from lanescope.spend.holds import Balance, BudgetExhausted, Hold, UsedIn, balance, in_thread
from lanescope.telemetry.emitter import Emitter
from lanescope.telemetry.records import SpendRecord

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry

DEFAULT_TENANT = "*"  # Its limit applies to each tenant that has none of its own.
_log = logging.getLogger("lanescope")
_MAX_TENANT_LENGTH = 512
_DAY_SECONDS = 86_400
# After a timeout, the calls that queued behind it fail at once for this long, and do not each wait in turn.
_FAIL_FAST_SECONDS = 0.5
# These are `strftime` formats, which name the current period in an account's key.
_PERIOD_KEYS = {"total": "total", "day": "%Y-%m-%d", "month": "%Y-%m"}


class Ledger:
    """The limits and spending of tenants. Make one with `Ledger.open`. It is safe across threads, tasks and forks."""

    _backend: Backend
    _backlog: Backlog
    _timeout: float
    _fail_fast_until: float
    _has_warned_empty: bool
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
        prices: Mapping[str, Price] | str | PathLike[str] | None = None,
        timeout: float = 10,
        tracer_provider: "TracerProvider | None" = None,
        registry: "CollectorRegistry | None" = None,
        clock: Callable[[], float] = time.time,
    ) -> Self:
        """Open `sqlite:///relative.db`, `sqlite:////absolute.db` or `redis://host:port/0`.

        A hold is released after `hold_seconds`. A ledger that does not answer within `timeout` seconds is unavailable.
        Calls then raise or, with `fail_open`, go through and are charged when it is back. With `output_quantile`, a
        call holds that quantile of recent answers' lengths in place of the output cap. `prices` adds to or replaces
        the bundled ones: give the path of a store's models.toml, or a Price for each model name. A Redis ledger goes
        by the server's clock, unless it is given a `clock` that is over a day from it, as in a simulation.
        """
        times_are_valid = hold_seconds > 0 and timeout > 0
        quantile_is_valid = output_quantile is None or 0 < output_quantile <= 1
        if not (times_are_valid and quantile_is_valid):
            raise InvalidInput(
                "invalid_amount", "hold_seconds and timeout must be above 0, and output_quantile from 0 to 1."
            )
        ledger = cls()
        ledger._backend = _connect(url, timeout)
        ledger._backlog = Backlog()
        ledger._timeout = timeout
        ledger._fail_fast_until = 0.0
        ledger._has_warned_empty = False
        ledger._hold_seconds = hold_seconds
        ledger._fail_open = fail_open
        ledger._clock = clock
        ledger._output_quantile = output_quantile
        ledger._output_lengths = OutputLengths()
        ledger._prices = load_prices(Path(prices)) if isinstance(prices, str | PathLike) else prices or {}
        ledger._emitter = Emitter(tracer_provider, registry)
        return ledger

    def set_limit(
        self, tenant: str, *, tokens: int | None = None, usd: Money | None = None, period: Period = "total"
    ) -> None:
        """Replace a tenant's limit. Days and months are in UTC. The limit of `*` applies to each tenant without one.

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
        self._report_limit(tenant)

    def remove_limit(self, tenant: str) -> None:
        """Remove a tenant's own limit. What it has spent is kept, and counts again under any later limit."""
        if not self._backend.remove_limit(tenant):
            raise LanescopeError("unknown_tenant", f"tenant {tenant!r} has no limit of its own to remove.")
        self._report_limit(tenant)

    def tenants(self) -> list[str]:
        """Return the tenants that have a limit of their own, or have been charged under that of `*` in this period."""
        names = set(self._backend.tenants())
        if default := self._backend.limit(DEFAULT_TENANT):
            prefix = _account("", default, self._now())
            names.update(account.removeprefix(prefix) for account in self._backend.accounts(prefix))
        return sorted(names)

    def balance(self, tenant: str) -> Balance:
        limit, _ = self._limit(tenant)
        if limit is None:
            message = (
                f"tenant {tenant!r} has no limit. Set one with ledger.set_limit or `lanescope budget set`."
            )
            raise LanescopeError("unknown_tenant", message)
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

        def size_in(limit_unit: Unit) -> HoldSize:
            if limit_unit != unit:
                wanted = "tokens=" if limit_unit == "tokens" else "usd="
                raise InvalidInput(
                    "invalid_amount", f"tenant {tenant!r} is limited in another unit. Pass {wanted}."
                )
            return HoldSize(needed=units, held=units)

        try:
            hold = self._reserve(tenant, size_in, assumed_unit=unit)
        except BudgetExhausted as refusal:
            self._emitter.emit(refusal._record)
            raise
        if hold is None:
            return Hold(SpendRecord(unit=unit, held=units), charge=lambda used_in: None)
        hold._on_settled = self._emitter.emit
        return hold

    async def areserve(self, tenant: str, *, tokens: int | None = None, usd: Money | None = None) -> Hold:
        return await in_thread(lambda: self.reserve(tenant, tokens=tokens, usd=usd), undo=Hold.release)

    def close(self) -> None:
        self._backlog.close()
        self._backend.close()

    def _now(self) -> float:
        """Return the time by the storage's clock where it has one, so that all hosts agree."""
        local_time = self._clock()
        shared_time = self._backend.now()
        if shared_time is None:
            return local_time
        is_simulated = self._clock is not time.time and abs(local_time - shared_time) > _DAY_SECONDS
        return local_time if is_simulated else shared_time

    def _limit(self, tenant: str) -> tuple[Limit | None, bool]:
        """Return the limit that applies to a tenant, and whether that is the default one."""
        if own := self._backend.limit(tenant):
            return own, False
        return self._backend.limit(DEFAULT_TENANT), True

    def _report_limit(self, tenant: str) -> None:
        """Record the limit that now applies to a tenant, so that it does not show as blocked until its next call."""
        # The change itself has been made, so a failure to report it must not look like a failure to make it.
        with suppress(LanescopeError):
            limit, is_default = self._limit(tenant)
            record = SpendRecord(scope="tenant", account=tenant, outcome="limit_changed")
            if limit:
                now = self._now()
                _describe_limit(record, limit, now, is_default=is_default)
                record.spent = self._backend.totals(_account(tenant, limit, now), now).spent
            self._emitter.emit(record)

    def _reserve(
        self, tenant: str, size_in: Callable[[Unit], HoldSize], assumed_unit: Unit = "tokens"
    ) -> Hold | None:
        """Place a hold, or raise BudgetExhausted. Return None for a tenant with no limit.

        `size_in` gives the hold's size in a unit, since the unit is not known until the tenant's limit is read.
        If it cannot be read and the ledger fails open, the hold is in `assumed_unit`.
        """
        hold_id = secrets.token_hex(12)
        try:
            with self._failing_fast():
                return self._place_hold(tenant, hold_id, size_in)
        except LanescopeError as error:
            if not self._fail_open or error.code != "ledger_unavailable":
                raise
            _log.warning("a call goes out unchecked, and will be charged afterwards: %s", error)
        called_at = self._clock()

        def charge(used_in: UsedIn) -> None:
            self._backlog.add(partial(self._charge_unchecked, tenant, hold_id, used_in, called_at))

        record = SpendRecord(
            scope="tenant",
            account=tenant,
            outcome="unmetered",
            unit=assumed_unit,
            held=size_in(assumed_unit).held,
        )
        return Hold(record, charge)

    def _place_hold(self, tenant: str, hold_id: str, size_in: Callable[[Unit], HoldSize]) -> Hold | None:
        limit, is_default = self._limit(tenant)
        if limit is None:
            self._warn_if_empty()
            return None
        now = self._now()
        size = size_in(limit.unit)
        account = _account(tenant, limit, now)
        before = self._backend.reserve(
            account, hold_id, size=size, limit=limit.units, now=now, expires=now + self._hold_seconds
        )
        available = limit.units - before.held - before.spent
        if size.needed > available:
            refusal = BudgetExhausted(
                "tenant",
                tenant,
                limit.unit,
                limit=limit.units,
                held=before.held,
                spent=before.spent,
                needed=size.needed,
            )
            _describe_limit(refusal._record, limit, now, is_default=is_default)
            raise refusal
        record = SpendRecord(
            scope="tenant", account=tenant, outcome="settled", available=available, held=size.held
        )
        _describe_limit(record, limit, now, is_default=is_default)
        return Hold(record, lambda used_in: self._settle(account, hold_id, used_in(limit.unit)))

    def _settle(self, account: str, hold_id: str, units: int) -> int | None:
        """Charge a hold now or, if the ledger is unavailable, as soon as it is back. The hold stays until then."""
        settle = partial(self._backend.settle, account, hold_id, units)
        try:
            with self._failing_fast():
                return settle()
        except LanescopeError as error:
            _log.warning("a finished call will be charged when the ledger is back: %s", error)
            self._backlog.add(settle)
            return None

    def _charge_unchecked(self, tenant: str, hold_id: str, used_in: UsedIn, called_at: float) -> None:
        limit, _ = self._limit(tenant)
        if limit:
            self._backend.charge(_account(tenant, limit, called_at), hold_id, used_in(limit.unit))

    def _answers_within(self, seconds: float) -> bool:
        """Return whether the ledger takes a write in that time. The write asks for a hold that can never fit."""

        def probe() -> None:
            size = HoldSize(needed=MAX_UNITS, held=0)
            with suppress(LanescopeError):
                self._backend.reserve("tokens:total:", "probe", size=size, limit=0, now=0, expires=0)

        thread = threading.Thread(target=probe, daemon=True)
        thread.start()
        thread.join(seconds)
        return not thread.is_alive()

    @contextmanager
    def _failing_fast(self) -> Iterator[None]:
        """Raise at once if the ledger has just timed out."""
        started = time.monotonic()
        if started < self._fail_fast_until:
            raise LanescopeError("ledger_unavailable", "the ledger is not answering. Try again.")
        try:
            yield
        except LanescopeError as error:
            ended = time.monotonic()
            was_slow = ended - started > min(1, self._timeout / 2)
            if error.code == "ledger_unavailable" and was_slow:
                self._fail_fast_until = ended + _FAIL_FAST_SECONDS
            raise

    def _warn_if_empty(self) -> None:
        if not self._has_warned_empty and not self._backend.has_limits():
            self._has_warned_empty = True
            _log.warning(
                "the ledger has no limits at all, so every call passes. A restart may have lost them"
            )


def _period_key(limit: Limit, now: float) -> str:
    return time.strftime(_PERIOD_KEYS[limit.period], time.gmtime(now))


def _account(tenant: str, limit: Limit, now: float) -> str:
    """Return the key of the tenant's account for the current period, such as `tokens:2026-03:acme`."""
    return f"{limit.unit}:{_period_key(limit, now)}:{tenant}"


def _describe_limit(record: SpendRecord, limit: Limit, now: float, *, is_default: bool) -> None:
    record.unit = limit.unit
    record.budget = limit.units
    record.period = _period_key(limit, now)
    record.limit_is_default = is_default


def _connect(url: str, timeout: float) -> Backend:
    path = url.removeprefix("sqlite:///")
    if url.startswith("sqlite:///") and path:
        from lanescope.spend.sqlite import SqliteBackend

        backend = SqliteBackend(path, timeout)
        backend.tenants()  # A wrong or damaged file is reported now, not at the first call.
        return backend
    if url.startswith(("redis://", "rediss://", "unix://")):
        try:
            from lanescope.spend.redis import RedisBackend

            return RedisBackend(url, timeout)
        except ImportError:
            raise LanescopeError(
                "ledger_unavailable", "a Redis ledger needs the redis extra. Install it."
            ) from None
        except ValueError:
            # The address is malformed, which the error below reports.
            pass
    raise InvalidInput("invalid_ledger", "a ledger's address is sqlite:///spend.db or redis://host:6379/0.")

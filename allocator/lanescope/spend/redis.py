"""The ledger for several hosts. Each change is one Lua script, which Redis runs atomically."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from lanescope.errors import LanescopeError
from lanescope.spend.backend import FORMAT, HoldSize, Limit, Totals, check_format

_LIMITS_KEY = "lanescope:limits"
_FORMAT_KEY = "lanescope:format"

# The scripts are joined from the fragments below. In each, KEYS[1] is the account: a hash of `held`, `spent` and
# each unsettled hold's size. KEYS[2] is a sorted set of its live holds, by expiry.

# Release the holds that expired by the time ARGV[1], and read the totals.
_TOTALS = """
for _, hold in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', ARGV[1])) do
  redis.call('ZREM', KEYS[2], hold)
  local units = redis.call('HGET', KEYS[1], hold)
  if units ~= '0' then redis.call('HINCRBY', KEYS[1], 'held', '-' .. units) end
end
local totals = redis.call('HMGET', KEYS[1], 'held', 'spent')
local held, spent = tonumber(totals[1] or 0), tonumber(totals[2] or 0)
"""
# Add a hold if what it needs fits under the limit.
_RESERVE = """
local hold, units, needed, limit, expires = ARGV[2], ARGV[3], ARGV[4], ARGV[5], ARGV[6]
if redis.call('ZSCORE', KEYS[2], hold) then return {held - units, spent} end  -- A retry of a lost answer.
if held + spent + needed <= tonumber(limit) then
  redis.call('HSET', KEYS[1], hold, units)
  redis.call('HINCRBY', KEYS[1], 'held', units)
  redis.call('ZADD', KEYS[2], expires, hold)
end
"""
# Charge ARGV[2] units for the hold ARGV[1], once. KEYS[3] marks the hold as settled. Its absence from the account
# would not show that, because Redis may have restarted from a snapshot that is older than the hold.
_SETTLE = """
if redis.call('SET', KEYS[3], 1, 'NX', 'EX', 600) then
  redis.call('HINCRBY', KEYS[1], 'spent', ARGV[2])
  local units = redis.call('HGET', KEYS[1], ARGV[1])
  redis.call('HDEL', KEYS[1], ARGV[1])
  if redis.call('ZREM', KEYS[2], ARGV[1]) == 1 and units ~= '0' then
    redis.call('HINCRBY', KEYS[1], 'held', '-' .. units)
  end
end
local spent = tonumber(redis.call('HGET', KEYS[1], 'spent') or 0)
"""
# Keep the account for as many seconds as the last argument says, or for ever if that is 0.
_EXPIRE = """
if ARGV[#ARGV] ~= '0' then
  redis.call('EXPIRE', KEYS[1], ARGV[#ARGV])
  redis.call('EXPIRE', KEYS[2], ARGV[#ARGV])
end
"""
_SCRIPTS = {
    "limit": "return {redis.call('HGET', KEYS[1], ARGV[1]) or '', unpack(redis.call('TIME'))}",
    "totals": _TOTALS + "return {held, spent}",
    "reserve": _TOTALS + _RESERVE + _EXPIRE + "return {held, spent}",
    "settle": _SETTLE + _EXPIRE + "return spent",
}
# A day's or a month's account is kept this long after its last use.
RETENTION_SECONDS = 62 * 86_400
_KEEP_FOREVER = 0
_TAG_LENGTH = 16
_MAX_SOCKET_SECONDS = 2


class RedisBackend:
    """A `Backend` on a Redis server or cluster. It connects on first use, and `_scripts` is empty until then."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url = url
        # A command is tried twice within the timeout.
        socket_seconds = min(timeout / 2, _MAX_SOCKET_SECONDS)
        self._options: dict[str, Any] = {
            "decode_responses": True,
            "socket_timeout": socket_seconds,
            "socket_connect_timeout": socket_seconds,
        }
        # Error messages show the address, so it must not hold the password.
        parts = urlsplit(url)
        _, _, host = parts.netloc.rpartition("@")
        self._address = host or parts.path
        self._client: Any = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 1), **self._options)
        self._scripts: dict[str, Any] = {}
        self._clustered = False
        # This is the server's time minus this host's monotonic clock.
        self._clock_offset = 0.0

    def _connect(self) -> None:
        if not self._clustered and self._client.info("cluster").get("cluster_enabled"):
            self._client = redis.RedisCluster.from_url(
                self._url, retry=Retry(NoBackoff(), 2), **self._options
            )
            self._clustered = True
        self._client.set(_FORMAT_KEY, FORMAT, nx=True)
        check_format(int(self._client.get(_FORMAT_KEY)), f"Redis at {self._address}")
        self._scripts = {name: self._client.register_script(text) for name, text in _SCRIPTS.items()}

    @contextmanager
    def _connected(self) -> Iterator[None]:
        """Connect if that is still to do, and turn Redis's errors into lanescope's."""
        try:
            if not self._scripts:
                self._connect()
            yield
        except (redis.RedisError, RedisClusterException) as error:
            message = (
                f"the ledger on Redis at {self._address} is unavailable: {error} Check that it is running."
            )
            raise LanescopeError("ledger_unavailable", message) from error
        except (msgspec.MsgspecError, ValueError) as error:
            message = f"the ledger on Redis at {self._address} is damaged: {error}. Set its limits again."
            raise LanescopeError("ledger_damaged", message) from error

    def set_limit(self, tenant: str, limit: Limit) -> None:
        with self._connected():
            self._client.hset(_LIMITS_KEY, tenant, msgspec.json.encode(limit))

    def remove_limit(self, tenant: str) -> bool:
        with self._connected():
            return bool(self._client.hdel(_LIMITS_KEY, tenant))

    def limit(self, tenant: str) -> Limit | None:
        with self._connected():
            stored, seconds, microseconds = self._scripts["limit"](keys=[_LIMITS_KEY], args=[tenant])
            server_time = int(seconds) + int(microseconds) / 1e6
            self._clock_offset = server_time - time.monotonic()
            return msgspec.json.decode(stored, type=Limit) if stored else None

    def tenants(self) -> list[str]:
        with self._connected():
            return list(self._client.hkeys(_LIMITS_KEY))

    def has_limits(self) -> bool:
        with self._connected():
            return bool(self._client.exists(_LIMITS_KEY))

    def accounts(self, prefix: str) -> list[str]:
        with self._connected():
            tag = "{" + "?" * _TAG_LENGTH + "}:" if self._clustered else ""
            keys = self._client.scan_iter(f"lanescope:{tag}account:{prefix}*", count=1000)
            return [key.partition("account:")[2] for key in keys]

    def totals(self, account: str, now: float) -> Totals:
        with self._connected():
            held, spent = self._scripts["totals"](keys=self._keys(account), args=[now])
        return Totals(held, spent)

    def reserve(
        self, account: str, hold_id: str, *, size: HoldSize, limit: int, now: float, expires: float
    ) -> Totals:
        with self._connected():
            held, spent = self._scripts["reserve"](
                keys=self._keys(account),
                args=[now, hold_id, size.held, size.needed, limit, expires, _retention_seconds(account)],
            )
        return Totals(held, spent)

    def settle(self, account: str, hold_id: str, units: int) -> int:
        with self._connected():
            account_key, holds_key = self._keys(account)
            settled_key = f"{holds_key}:{hold_id}"
            spent = self._scripts["settle"](
                keys=[account_key, holds_key, settled_key], args=[hold_id, units, _retention_seconds(account)]
            )
            return int(spent)

    def charge(self, account: str, hold_id: str, units: int) -> int:
        # The hold may exist, if only the answer to `reserve` was lost. Settling is right either way.
        return self.settle(account, hold_id, units)

    def now(self) -> float:
        return time.monotonic() + self._clock_offset

    def close(self) -> None:
        self._client.close()

    def _keys(self, account: str) -> list[str]:
        """Return the key of an account's totals, and the key of its live holds."""
        tag = ""
        if self._clustered:
            # A script's keys must share a slot, and Redis chooses the slot by the part in braces.
            account_hash = hashlib.sha256(account.encode()).hexdigest()[:_TAG_LENGTH]
            tag = "{" + account_hash + "}:"
        return [f"lanescope:{tag}account:{account}", f"lanescope:{tag}holds:{account}"]


def _retention_seconds(account: str) -> int:
    _unit, period, _tenant = account.split(":", maxsplit=2)
    return _KEEP_FOREVER if period == "total" else RETENTION_SECONDS

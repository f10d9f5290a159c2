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
from lanescope.spend.backend import FORMAT, Limit, check_format

_LIMITS = "lanescope:limits"
_FORMAT = "lanescope:format"

# KEYS[1] is a hash of `held`, `spent` and each unsettled hold's size. KEYS[2] orders live holds by expiry.
_TOTALS = """
for _, hold in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', ARGV[1])) do
  redis.call('ZREM', KEYS[2], hold)
  local units = redis.call('HGET', KEYS[1], hold)
  if units ~= '0' then redis.call('HINCRBY', KEYS[1], 'held', '-' .. units) end
end
local totals = redis.call('HMGET', KEYS[1], 'held', 'spent')
local held, spent = tonumber(totals[1] or 0), tonumber(totals[2] or 0)
"""
_RESERVE = """
local hold, units, limit, expires = ARGV[2], ARGV[3], ARGV[4], ARGV[5]
if redis.call('ZSCORE', KEYS[2], hold) then return {held - units, spent} end  -- A retry of a lost answer.
if held + spent + units <= tonumber(limit) then
  redis.call('HSET', KEYS[1], hold, units)
  redis.call('HINCRBY', KEYS[1], 'held', units)
  redis.call('ZADD', KEYS[2], expires, hold)
end
"""
# A hold can be unknown because Redis came back from an earlier snapshot, so KEYS[3] is what marks it as settled.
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
PERIOD_SECONDS = 62 * 86_400  # A day's or a month's account is kept this long after its last use.
_OPTIONS: dict[str, Any] = {"decode_responses": True, "socket_timeout": 2, "socket_connect_timeout": 2}


class RedisBackend:
    def __init__(self, url: str) -> None:
        self._url = url
        self._where = urlsplit(url).netloc.rpartition("@")[2] or urlsplit(url).path  # Without the password.
        self._client: Any = redis.Redis.from_url(url, retry=Retry(NoBackoff(), 1), **_OPTIONS)
        self._scripts: dict[str, Any] = {}
        self._clustered = False
        self._ahead = 0.0

    def _connect(self) -> None:
        if not self._clustered and self._client.info("cluster").get("cluster_enabled"):
            self._client = redis.RedisCluster.from_url(self._url, retry=Retry(NoBackoff(), 2), **_OPTIONS)
            self._clustered = True
        self._client.set(_FORMAT, FORMAT, nx=True)
        check_format(int(self._client.get(_FORMAT)), f"Redis at {self._where}")
        self._scripts = {name: self._client.register_script(text) for name, text in _SCRIPTS.items()}

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            if not self._scripts:
                self._connect()
            yield
        except (redis.RedisError, RedisClusterException) as error:
            message = (
                f"the ledger on Redis at {self._where} is unavailable: {error} Check that it is running."
            )
            raise LanescopeError("ledger_unavailable", message) from error
        except (msgspec.MsgspecError, ValueError) as error:
            message = f"the ledger on Redis at {self._where} is damaged: {error}. Set its limits again."
            raise LanescopeError("ledger_damaged", message) from error

    def set_limit(self, tenant: str, limit: Limit) -> None:
        with self._reaching():
            self._client.hset(_LIMITS, tenant, msgspec.json.encode(limit))

    def limit(self, tenant: str) -> Limit | None:
        with self._reaching():
            stored, seconds, microseconds = self._scripts["limit"]([_LIMITS], [tenant])
            self._ahead = int(seconds) + int(microseconds) / 1e6 - time.monotonic()
            return msgspec.json.decode(stored, type=Limit) if stored else None

    def tenants(self) -> list[str]:
        with self._reaching():
            return list(self._client.hkeys(_LIMITS))

    def totals(self, account: str, now: float) -> tuple[int, int]:
        with self._reaching():
            held, spent = self._scripts["totals"](self._keys(account), [now])
        return held, spent

    def reserve(
        self, account: str, hold: str, units: int, limit: int, now: float, expires: float
    ) -> tuple[int, int]:
        with self._reaching():
            held, spent = self._scripts["reserve"](
                self._keys(account), [now, hold, units, limit, expires, _lifetime(account)]
            )
        return held, spent

    def settle(self, account: str, hold: str, units: int) -> int:
        with self._reaching():
            keys = self._keys(account)
            return int(
                self._scripts["settle"]([*keys, f"{keys[1]}:{hold}"], [hold, units, _lifetime(account)])
            )

    def now(self) -> float:
        return time.monotonic() + self._ahead

    def close(self) -> None:
        self._client.close()

    def _keys(self, account: str) -> list[str]:
        """In a cluster, a script's keys must share a slot."""
        tag = f"{{{hashlib.sha256(account.encode()).hexdigest()[:16]}}}:" if self._clustered else ""
        return [f"lanescope:{tag}account:{account}", f"lanescope:{tag}holds:{account}"]


def _lifetime(account: str) -> int:
    return 0 if account.split(":")[1] == "total" else PERIOD_SECONDS

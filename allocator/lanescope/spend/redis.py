"""The ledger for several hosts. Each change is one Lua script, which Redis runs atomically."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import msgspec
import redis
from redis.backoff import NoBackoff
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
_SETTLE = """
local units = redis.call('HGET', KEYS[1], ARGV[1])
if not units then return end
redis.call('HINCRBY', KEYS[1], 'spent', ARGV[2])
redis.call('HDEL', KEYS[1], ARGV[1])
if redis.call('ZREM', KEYS[2], ARGV[1]) == 1 and units ~= '0' then
  redis.call('HINCRBY', KEYS[1], 'held', '-' .. units)
end
"""


class RedisBackend:
    def __init__(self, url: str) -> None:
        self._where = urlsplit(url).netloc.rpartition("@")[2] or urlsplit(url).path  # Without the password.
        self._client: Any = redis.Redis.from_url(
            url,
            decode_responses=True,
            socket_timeout=2,
            socket_connect_timeout=2,
            retry=Retry(NoBackoff(), 1),
        )
        self._totals = self._client.register_script(_TOTALS + "return {held, spent}")
        self._reserve = self._client.register_script(_TOTALS + _RESERVE + "return {held, spent}")
        self._settle = self._client.register_script(_SETTLE)
        self._checked = False

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            if not self._checked:
                self._client.set(_FORMAT, FORMAT, nx=True)
                check_format(int(self._client.get(_FORMAT)), f"Redis at {self._where}")
                self._checked = True
            yield
        except redis.RedisError as error:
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
            stored = self._client.hget(_LIMITS, tenant)
            return msgspec.json.decode(stored, type=Limit) if stored else None

    def tenants(self) -> list[str]:
        with self._reaching():
            return list(self._client.hkeys(_LIMITS))

    def totals(self, account: str, now: float) -> tuple[int, int]:
        with self._reaching():
            held, spent = self._totals(_keys(account), [now])
        return held, spent

    def reserve(
        self, account: str, hold: str, units: int, limit: int, now: float, expires: float
    ) -> tuple[int, int]:
        with self._reaching():
            held, spent = self._reserve(_keys(account), [now, hold, units, limit, expires])
        return held, spent

    def settle(self, account: str, hold: str, units: int) -> None:
        with self._reaching():
            self._settle(_keys(account), [hold, units])

    def close(self) -> None:
        self._client.close()


def _keys(account: str) -> list[str]:
    return [f"lanescope:account:{account}", f"lanescope:holds:{account}"]

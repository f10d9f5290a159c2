"""Remembers what has been pruned, since an agent's log still holds those calls and is read again when it grows."""

import time

import msgspec
from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope_collector.store.location import Location
from lanescope_collector.store.rewrite import Removal

NAME = "pruned.json"


def removals(location: Location) -> list[Removal]:
    try:
        return msgspec.json.decode(location.read(NAME) or b"[]", type=list[Removal])
    except msgspec.DecodeError:
        message = f"{location.uri}/{NAME} is damaged. Delete it, and prune again what must stay out."
        raise LanescopeError("store_damaged", message) from None


def remember(location: Location, removal: Removal) -> None:
    now_ms = time.time_ns() // 10**6
    if removal.first_ms <= now_ms < removal.last_ms:
        # A service that is pruned can still make new calls.
        removal = replace(removal, last_ms=now_ms)
    with location.lock("pruned"):
        earlier = removals(location)
        if not any(other.includes(removal) for other in earlier):
            still_needed = [other for other in earlier if not removal.includes(other)]
            location.replace(NAME, msgspec.json.encode([*still_needed, removal]))

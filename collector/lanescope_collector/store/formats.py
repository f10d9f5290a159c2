"""The marker that says which format a store has."""

import json

from lanescope.errors import LanescopeError
from lanescope_collector.store.location import Location

FORMAT = 2
MARKER = "lanescope.json"


def read_format(location: Location) -> int | None:
    """None if there is no store. A newer format is refused."""
    if (marker := location.read(MARKER)) is None:
        return None
    try:
        found = json.loads(marker)["format"]
    except (ValueError, KeyError, TypeError):
        found = None
    if type(found) is not int or found < 1:
        raise LanescopeError("store_damaged", f"{location.uri}/{MARKER} is damaged. Restore it.")
    if found > FORMAT:
        message = f"{location.uri} has store format {found}; this lanescope reads up to {FORMAT}. Upgrade lanescope."
        raise LanescopeError("store_too_new", message)
    return found


def write_format(location: Location) -> None:
    location.replace(MARKER, json.dumps({"format": FORMAT}).encode())

"""The marker that says which format a store has."""

import json

from lanescope.errors import LanescopeError
from lanescope_collector.store.datafiles import Damaged
from lanescope_collector.store.location import Location
from lanescope_collector.store.schema import FORMAT

MARKER = "lanescope.json"


def read_format(location: Location) -> int | None:
    """Return the store's format, or None if there is no store. Raise an error for a newer format."""
    marker = location.read(MARKER)
    if marker is None:
        return None
    try:
        fields = json.loads(marker)
        found = fields["format"]
        if fields.get("negated", -found) != -found:
            found = None
    except (ValueError, KeyError, TypeError, AttributeError):
        found = None
    if type(found) is not int or found < 1:
        raise Damaged(f"{location.uri}/{MARKER} is damaged")
    if found > FORMAT:
        message = f"{location.uri} has store format {found}; this lanescope reads up to {FORMAT}. Upgrade lanescope."
        raise LanescopeError("store_too_new", message)
    return found


def write_format(location: Location, number: int = FORMAT) -> None:
    """Write the marker. It holds the number twice, so that a flipped bit does not pass for a newer format."""
    location.replace(MARKER, json.dumps({"format": number, "negated": -number}).encode())

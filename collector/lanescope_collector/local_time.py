"""The time zone in which people read and type times. It is the process's own, which `TZ` or `--timezone` sets."""

import os
import time
from datetime import datetime, tzinfo

from dateutil import tz


def zone() -> tzinfo:
    found: tzinfo | None = tz.gettz()
    return found or tz.tzlocal()


def zone_name() -> str:
    """Return a name such as America/Los_Angeles, PST/PDT or UTC."""
    return os.environ.get("TZ", "").removeprefix(":") or "/".join(dict.fromkeys(time.tzname))


def local(moment: datetime) -> datetime:
    return moment.astimezone(zone())


def set_zone(name: str | None) -> None:
    """Set the zone of this process, and of those that it starts. None returns to the machine's."""
    if name is None:
        os.environ.pop("TZ", None)
    else:
        os.environ["TZ"] = name
    time.tzset()

"""Times for charts and tables, which show a time with no zone as it is. Each page's heading names the zone."""

from typing import Any

import pandas as pd

from lanescope_collector.local_time import zone


def clock(times: "pd.Series[Any]") -> "pd.Series[Any]":
    """Return times as the local clock shows them."""
    return pd.to_datetime(times, utc=True).dt.tz_convert(zone()).dt.tz_localize(None)

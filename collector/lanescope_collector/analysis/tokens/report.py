"""Reports the token error of each route, and advises reserves for each service.

A route here is one combination of provider, model, counter and adapter release.
"""

import math
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct
from msgspec.structs import asdict

from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.tokens.advice import (
    DEFAULT_RISK,
    check_risk,
    input_advice,
    measured,
    output_advice,
)
from lanescope_collector.analysis.tokens.lines import MAX_OFFSET, FittedLine, change_point, fit_lines, runs_of
from lanescope_collector.analysis.traffic import Traffic, from_ns
from lanescope_collector.store.reader import Reader
from lanescope_collector.wording import count, moment, number, share

HISTOGRAM_BINS = 40
ROUTE_COLUMNS = ["provider", "model", "counter_release", "adapter_release", "estimated"]
# With fewer calls than this, a slope cannot be told from an offset.
MIN_CALLS_TO_FIT = 10
# A call counts as miscounted if its error is over both this share of its input and MAX_OFFSET tokens.
MISCOUNT_SHARE = 0.1
MIN_CALLS_TO_FIND_CHANGE = 20


class Miscount(Struct, frozen=True, kw_only=True):
    """A period in which calls followed a line whose verdict is not `ok`."""

    line: FittedLine
    since: datetime
    until: datetime
    # The number of calls that followed the line, and their share of all calls in the period.
    calls: int
    share: float
    ongoing: bool

    def in_words(self) -> str:
        since = moment(self.since)
        when = f"Since {since}" if self.ongoing else f"From {since} to {moment(self.until)}"
        if self.line.verdict == "framing_offset":
            counted = f"{self.line.offset:,.0f} tokens more than predicted"
        else:
            counted = f"{self.line.slope:.2f} tokens for each one predicted"
        return f"{when}, the provider counted {counted}, on {count(self.calls, 'call')}."


class RouteFit(Struct, frozen=True):
    """How the provider's counts relate to the predictions on one route."""

    # The value of each of ROUTE_COLUMNS.
    route: dict[str, Any]
    # The calls that the lines were fitted to, oldest first.
    calls: pd.DataFrame
    # The share of the predicted calls for which the provider reported a count.
    coverage: float
    suspected_truncations: int
    # The line that applies now comes first.
    lines: list[FittedLine]
    changed_at: datetime | None

    @property
    def is_calibrated(self) -> bool:
        return str(self.route["counter_release"]).startswith("calibrated")

    def faults(self) -> list[Miscount]:
        """Return the periods of miscounting, oldest first. Estimates have none, since they are not meant to be exact."""
        if self.route["estimated"]:
            return []
        times = self.calls["start_ns"].to_numpy()
        miscounts = []
        for line in self.lines:
            if line.verdict == "ok":
                continue
            for run in runs_of(line):
                # A run is ongoing if it reaches to within three of its usual gaps of the latest call.
                usual_gaps = 3 * run.total / run.hits
                miscount = Miscount(
                    line=line,
                    since=from_ns(times[run.first]),
                    until=from_ns(times[run.last]),
                    calls=run.hits,
                    share=run.hits / run.total,
                    ongoing=len(times) - run.last <= max(3, usual_gaps),
                )
                miscounts.append(miscount)
        return sorted(miscounts, key=lambda miscount: miscount.since)

    def in_words(self) -> str:
        """Return a sentence or two on how accurate the predictions were."""
        if not self.lines:
            too_few = f"Too few calls to judge: {len(self.calls)} of the {MIN_CALLS_TO_FIT} that it takes."
            return too_few + self._outliers_in_words()
        errors = self.calls["token_error"]
        if self.route["estimated"]:
            relative_errors = errors / self.calls["input_tokens"].clip(lower=1)
            median_error = share(relative_errors.abs().median())
            if self.is_calibrated:
                return f"The calibrated estimates have a median error of {median_error}.{self._outliers_in_words()}"
            return f"Estimates are meant to be high. These have a median error of {median_error}."
        if miscounts := self.faults():
            return " ".join(miscount.in_words() for miscount in miscounts)
        median_error = f"The median token error is {number(errors.median(), '+')}."
        if outliers := self._outliers_in_words():
            return median_error + outliers
        return f"The predictions were accurate throughout. {median_error}"

    @property
    def miscounted(self) -> "pd.Series[float]":
        """The errors of the calls that were far from their predictions."""
        errors = self.calls["token_error"]
        return errors[errors.abs() > (MISCOUNT_SHARE * self.calls["input_tokens"]).clip(lower=MAX_OFFSET)]

    def _outliers_in_words(self) -> str:
        errors = self.miscounted
        if errors.empty:
            return ""
        worst = number(errors.abs().max())
        return f" The prediction was off by over {MISCOUNT_SHARE:.0%} on {count(len(errors), 'call')}, by up to {worst} tokens."

    def row(self) -> dict[str, Any]:
        """Return the route's row in the result of `token_error`."""
        errors = self.calls["token_error"]
        line = self.lines[0] if self.lines else None
        # The other line applied before the change or, if there was no sudden change, to a minority of calls.
        other = self.lines[1] if len(self.lines) > 1 else None
        other_verdict = None
        if line is None:
            verdict = "too little data"
        elif self.route["estimated"]:
            verdict = "estimate"
        else:
            verdict = line.verdict
            other_verdict = other.verdict if other else None
        return self.route | {
            "calls": len(errors),
            "coverage": round(self.coverage, 4),
            "mean_error": round(float(errors.mean()), 1) if len(errors) else None,
            "slope": round(line.slope, 3) if line else None,
            "offset": round(line.offset) if line else None,
            "verdict": verdict,
            "other_verdict": other_verdict,
            "changed_at": self.changed_at,
            "other_slope": round(other.slope, 3) if other else None,
            "other_offset": round(other.offset) if other else None,
            "suspected_truncations": self.suspected_truncations,
            "in_words": self.in_words(),
        }


def fits(traffic: Traffic) -> list[RouteFit]:
    """Return a fit for each route: faulty routes first, estimates last, and otherwise the busiest first."""

    def sort_key(fit: RouteFit) -> tuple[bool, bool, int]:
        healthy = all(line.verdict == "ok" for line in fit.lines)
        return fit.route["estimated"], healthy, -len(fit.calls)

    route_fits = []
    predicted = traffic.sample[traffic.sample["predicted_tokens"].notna()]
    for values, calls in predicted.groupby(ROUTE_COLUMNS, dropna=False):
        route: dict[str, Any] = {}
        for column, value in zip(ROUTE_COLUMNS, values, strict=True):
            route[column] = None if pd.isna(value) else value
        route["estimated"] = bool(route["estimated"])
        route_fits.append(_fit_route(route, calls))
    return sorted(route_fits, key=sort_key)


def _fit_route(route: dict[str, Any], predicted: pd.DataFrame) -> RouteFit:
    calls = measured(predicted)
    lines = []
    changed_at = None
    if len(calls) >= MIN_CALLS_TO_FIT:
        lines = fit_lines(calls["predicted_tokens"].to_numpy(float), calls["input_tokens"].to_numpy(float))
    if len(lines) > 1:
        change_index = _last_change(lines)
        if change_index is not None:
            changed_at = from_ns(calls["start_ns"].iloc[change_index])
        # Put first the line with the most calls since the change, or overall if there was none.
        lines.sort(key=lambda line: -line.members[change_index:].sum())
    counted_calls = int(predicted["token_error"].count())
    return RouteFit(
        route=route,
        calls=calls,
        coverage=counted_calls / len(predicted),
        suspected_truncations=counted_calls - len(calls),
        lines=lines,
        changed_at=changed_at,
    )


def advice_rows(traffic: Traffic, risk: float = DEFAULT_RISK) -> list[dict[str, Any]]:
    """Do the work of `reserve_advice` for a caller that already has the traffic."""
    check_risk(risk)
    rows = []
    for (service, model), calls in traffic.sample.groupby(["service", "model"]):
        all_advice = [output_advice(calls, risk), *input_advice(since_last_change(calls), risk)]
        for advice in all_advice:
            if advice.calls:
                rows.append({"service": service, "model": model, **asdict(advice)})
    return rows


def since_last_change(calls: pd.DataFrame) -> pd.DataFrame:
    """Return the calls made with the latest counter and adapter, since their framing last changed."""
    calls = measured(calls)
    if calls.empty:
        return calls
    for column in ("counter_release", "adapter_release"):
        releases = calls[column].fillna("")
        calls = calls[releases == releases.iloc[-1]]
    if len(calls) < MIN_CALLS_TO_FIND_CHANGE:
        return calls
    lines = fit_lines(calls["selected_tokens"].to_numpy(float), calls["input_tokens"].to_numpy(float))
    change_index = _last_change(lines) or 0
    return calls.iloc[change_index:]


def _last_change(lines: list[FittedLine]) -> int | None:
    """Return the index of the latest call at which the calls switched lines, if they ever did."""
    changes = [change_point(line.members) for line in lines[1:]]
    return max((index for index in changes if index is not None), default=None)


def error_by_release(fit: RouteFit) -> pd.DataFrame:
    """Return the 5th, 50th and 95th percentile of the token error under each policy release."""
    errors = fit.calls.groupby("policy_release", sort=False)["token_error"]
    columns = {
        "calls": errors.size(),
        "low": errors.quantile(0.05),
        "median": errors.quantile(0.5),
        "high": errors.quantile(0.95),
    }
    return pd.DataFrame(columns).reset_index()


def histogram(values: "pd.Series[float]", width: int | None = None, most: int | None = None) -> pd.DataFrame:
    """Count the values in bins with integer edges. Each bin includes `low` and excludes `high`.

    With `most`, values below 0 are counted as 0, and values above `most` as `most`.
    """
    known = values.dropna().to_numpy(float)
    if not width:
        value_range = np.ptp(known) if len(known) else 0
        width = math.ceil((value_range + 1) / HISTOGRAM_BINS)
    if most is not None:
        known = known.clip(0, most)
    lows, counts = np.unique(np.floor(known / width) * width, return_counts=True)
    return pd.DataFrame(
        {
            "low": lows.astype(int),
            "high": lows.astype(int) + width,
            "middle": lows + width / 2,
            "calls": counts,
        }
    )


def token_error(reader: Reader, scope: Scope | None = None) -> list[dict[str, Any]]:
    """Return a row for each route, with its line (provider count = slope × prediction + offset) and when that changed."""
    return [fit.row() for fit in fits(Traffic(reader, scope))]


def reserve_advice(
    reader: Reader, scope: Scope | None = None, *, risk: float = DEFAULT_RISK
) -> list[dict[str, Any]]:
    """Return a row for each service, model and reserve, with the size that only the share `risk` of calls would exceed."""
    return advice_rows(Traffic(reader, scope), risk)

"""Token error for each provider, model, counter and adapter release, and reserve advice for each service."""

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
from lanescope_collector.analysis.tokens.lines import FittedLine, change_point, fit_lines, stretches
from lanescope_collector.analysis.traffic import Traffic, from_ns
from lanescope_collector.store.reader import Reader
from lanescope_collector.wording import count, moment, number, share

BINS = 40
ROUTE = ["provider", "model", "counter_release", "adapter_release", "estimated"]


class Stretch(Struct, frozen=True):
    """A time in which calls followed a faulty line."""

    line: FittedLine
    since: datetime
    until: datetime
    calls: int
    share: float
    ongoing: bool

    def in_words(self) -> str:
        when = (
            f"Since {moment(self.since)}"
            if self.ongoing
            else f"From {moment(self.since)} to {moment(self.until)}"
        )
        what = f"{self.line.slope:.2f} tokens for each one predicted"
        if self.line.verdict == "framing_offset":
            what = f"{self.line.offset:,.0f} tokens more than predicted"
        return f"{when}, the provider counted {what}, on {count(self.calls, 'call')}."


class Fit(Struct, frozen=True):
    route: dict[str, Any]
    calls: pd.DataFrame  # Those that were fitted, oldest first.
    coverage: float
    suspected_truncations: int
    lines: list[FittedLine]  # The one that is in force comes first.
    changed_at: datetime | None

    @property
    def is_calibrated(self) -> bool:
        return str(self.route["counter_release"]).startswith("calibrated")

    def faults(self) -> list[Stretch]:
        """Oldest first."""
        times = self.calls["start_ns"].to_numpy()
        found = [
            Stretch(line, from_ns(times[run.first]), from_ns(times[run.last]), run.hits, run.hits / run.total,
                    len(times) - run.last <= max(3, 3 * run.total / run.hits))
            for line in self.lines
            if line.verdict != "ok" and not self.route["estimated"]
            for run in stretches(line)
        ]  # fmt: skip
        return sorted(found, key=lambda stretch: stretch.since)

    def in_words(self) -> str:
        if not self.lines:
            return "Too few calls to judge."
        errors = self.calls["token_error"]
        if self.route["estimated"]:
            off = (errors / self.calls["input_tokens"].clip(lower=1)).abs().median()
            kind = (
                "Calibrated estimates are"
                if self.is_calibrated
                else "Estimates are meant to be high. These are"
            )
            return f"{kind} {share(off)} off at the median."
        said = [stretch.in_words() for stretch in self.faults()]
        return " ".join(said) or f"Right throughout: {number(errors.median(), '+')} tokens at the median."

    def row(self) -> dict[str, Any]:
        errors = self.calls["token_error"]
        line = self.lines[0] if self.lines else None
        other = self.lines[1] if len(self.lines) > 1 else None
        verdict = "too little data"
        other_verdict = None
        if line and self.route["estimated"]:
            verdict = "estimate"
        elif line:
            verdict = line.verdict
            other_verdict = other.verdict if other else None
        return self.route | {
            "calls": len(errors),
            "coverage": round(self.coverage, 4),
            "mean_error": round(float(errors.mean()), 1) if len(errors) else None,
            "slope": line and round(line.slope, 3),
            "offset": line and round(line.offset),
            "verdict": verdict,
            "other_verdict": other_verdict,
            "changed_at": self.changed_at,
            # Before the change or, with no moment of change, for a minority of calls.
            "other_slope": other and round(other.slope, 3),
            "other_offset": other and round(other.offset),
            "suspected_truncations": self.suspected_truncations,
            "in_words": self.in_words(),
        }


def fits(traffic: Traffic) -> list[Fit]:
    """One for each route: faulty ones first, estimates last, and otherwise the busiest first."""

    def rank(fit: Fit) -> tuple[bool, bool, int]:
        healthy = all(line.verdict == "ok" for line in fit.lines)
        return fit.route["estimated"], healthy, -len(fit.calls)

    found = []
    predicted = traffic.sample[traffic.sample["predicted_tokens"].notna()]
    for key, calls in predicted.groupby(ROUTE, dropna=False):
        route = {name: None if pd.isna(value) else value for name, value in zip(ROUTE, key, strict=True)}
        route["estimated"] = bool(route["estimated"])
        found.append(_fit_route(route, calls))
    return sorted(found, key=rank)


def _fit_route(route: dict[str, Any], predicted: pd.DataFrame) -> Fit:
    calls = measured(predicted)
    lines = []
    changed_at = None
    if len(calls) >= 2:
        lines = fit_lines(calls["predicted_tokens"].to_numpy(float), calls["input_tokens"].to_numpy(float))
    if len(lines) > 1:
        split = _last_change(lines)
        changed_at = None if split is None else from_ns(calls["start_ns"].iloc[split])
        lines.sort(key=lambda line: -line.members[split:].sum())
    counted = int(predicted["token_error"].count())
    return Fit(route, calls, counted / len(predicted), counted - len(calls), lines, changed_at)


def advice_rows(traffic: Traffic, risk: float = DEFAULT_RISK) -> list[dict[str, Any]]:
    check_risk(risk)
    rows = []
    for (service, model), calls in traffic.sample.groupby(["service", "model"]):
        for advice in (output_advice(calls, risk), *input_advice(since_last_change(calls), risk)):
            if advice.calls:
                rows.append({"service": service, "model": model, **asdict(advice)})
    return rows


def since_last_change(calls: pd.DataFrame) -> pd.DataFrame:
    """The calls under the latest counter and adapter, since their framing last changed."""
    calls = measured(calls)
    for column in ("counter_release", "adapter_release"):
        names = calls[column].fillna("")
        calls = calls[names == names.iloc[-1]] if len(calls) else calls
    if len(calls) < 20:
        return calls
    lines = fit_lines(calls["selected_tokens"].to_numpy(float), calls["input_tokens"].to_numpy(float))
    return calls.iloc[_last_change(lines) :]


def _last_change(lines: list[FittedLine]) -> int | None:
    return max(filter(None, (change_point(line.members) for line in lines[1:])), default=None)


def error_by_release(fit: Fit) -> pd.DataFrame:
    errors = fit.calls.groupby("policy_release", sort=False)["token_error"]
    spread = {
        name: errors.quantile(share) for name, share in (("low", 0.05), ("median", 0.5), ("high", 0.95))
    }
    return pd.DataFrame({"calls": errors.size(), **spread}).reset_index()


def histogram(values: "pd.Series[float]", width: int | None = None, most: int | None = None) -> pd.DataFrame:
    """Bins with whole edges, each from `low` up to but not `high`. With `most`, the first and last are open."""
    known = values.dropna().to_numpy(float)
    width = width or max(1, math.ceil((np.ptp(known) + 1) / BINS) if len(known) else 1)
    lows, counts = np.unique(
        np.floor((known if most is None else known.clip(0, most)) / width) * width, return_counts=True
    )
    return pd.DataFrame(
        {
            "low": lows.astype(int),
            "high": lows.astype(int) + width,
            "middle": lows + width / 2,
            "calls": counts,
        }
    )


def token_error(reader: Reader, scope: Scope | None = None) -> list[dict[str, Any]]:
    """A row for each route: provider count = slope × prediction + offset, and when that changed."""
    return [fit.row() for fit in fits(Traffic(reader, scope))]


def reserve_advice(
    reader: Reader, scope: Scope | None = None, *, risk: float = DEFAULT_RISK
) -> list[dict[str, Any]]:
    """A row for each service, model and reserve: the size at which it runs out in the share `risk` of calls."""
    return advice_rows(Traffic(reader, scope), risk)

"""Token error for each provider, model, counter and adapter release, and reserve advice for each service."""

from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd
from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.tokens.advice import input_advice, output_advice
from lanescope_collector.analysis.tokens.lines import Line, change_point, fit_lines
from lanescope_collector.analysis.traffic import Traffic, from_ns
from lanescope_collector.store.reader import Reader

ROUTE = ["provider", "model", "counter_release", "adapter_release", "estimated"]
DEFAULT_RISK = 0.01


class Fit(Struct, frozen=True):
    route: dict[str, Any]
    calls: pd.DataFrame  # Those that were fitted, oldest first.
    coverage: float
    suspected_truncations: int
    lines: list[Line]  # The one that is in force comes first.
    changed_at: datetime | None

    def row(self) -> dict[str, Any]:
        line, errors = self.lines[0] if self.lines else None, self.calls["token_error"]
        other = self.lines[1] if len(self.lines) > 1 else None
        verdict = (
            "too little data" if line is None else "estimate" if self.route["estimated"] else line.verdict
        )
        return self.route | {
            "calls": len(errors),
            "coverage": round(self.coverage, 4),
            "mean_error": round(float(errors.mean()), 1) if len(errors) else None,
            "slope": line and round(line.slope, 3),
            "offset": line and round(line.offset),
            "verdict": verdict,
            "other_verdict": None if self.route["estimated"] else other and other.verdict,
            "changed_at": self.changed_at,
            # Before the change or, with no moment of change, for a minority of calls.
            "other_slope": other and round(other.slope, 3),
            "other_offset": other and round(other.offset),
            "suspected_truncations": self.suspected_truncations,
        }


def fits(traffic: Traffic) -> list[Fit]:
    found = []
    predicted = traffic.sample[traffic.sample["predicted_tokens"].notna()]
    for key, group in predicted.groupby(ROUTE, dropna=False):
        known = group[group["token_error"].notna()]
        calls = known[~known["suspected_truncation"].astype(bool)]
        lines, changed_at = [], None
        if len(calls) >= 2:
            lines = fit_lines(
                calls["predicted_tokens"].to_numpy(float), calls["input_tokens"].to_numpy(float)
            )
        if len(lines) == 2:
            split = change_point(lines[1].members)
            changed_at = None if split is None else from_ns(calls["start_ns"].iloc[split])
            lines.sort(key=lambda line: -line.members[split:].sum())
        route = {name: None if pd.isna(value) else value for name, value in zip(ROUTE, key, strict=True)}
        route["estimated"] = bool(route["estimated"])
        found.append(Fit(route, calls, len(known) / len(group), len(known) - len(calls), lines, changed_at))
    return sorted(
        found,
        key=lambda fit: (
            fit.route["estimated"],
            all(line.verdict == "ok" for line in fit.lines),
            -len(fit.calls),
        ),
    )


def advice_rows(traffic: Traffic, risk: float = DEFAULT_RISK) -> list[dict[str, Any]]:
    if not 0 < risk < 1:
        raise LanescopeError("invalid_query", f"the risk must be between 0 and 1, not {risk}.")
    rows = []
    for (service, model), calls in traffic.sample.groupby(["service", "model"]):
        for advice in (output_advice(calls, risk), *input_advice(since_last_change(calls), risk)):
            if advice.calls:
                rows.append(
                    {
                        "service": service,
                        "model": model,
                        **{k: getattr(advice, k) for k in advice.__struct_fields__},
                    }
                )
    return rows


def since_last_change(calls: pd.DataFrame) -> pd.DataFrame:
    """The calls under the latest counter and adapter, since their framing last changed."""
    calls = calls[calls["token_error"].notna() & ~calls["suspected_truncation"].astype(bool)]
    for column in ("counter_release", "adapter_release"):
        names = calls[column].fillna("")
        calls = calls[names == names.iloc[-1]] if len(calls) else calls
    if len(calls) < 20:
        return calls
    lines = fit_lines(calls["selected_tokens"].to_numpy(float), calls["input_tokens"].to_numpy(float))
    return calls.iloc[change_point(lines[1].members) :] if len(lines) == 2 else calls


def error_by_release(fit: Fit) -> pd.DataFrame:
    errors = fit.calls.groupby("policy_release", sort=False)["token_error"]
    spread = {
        name: errors.quantile(share) for name, share in (("low", 0.05), ("median", 0.5), ("high", 0.95))
    }
    return pd.DataFrame({"calls": errors.size(), **spread}).reset_index()


def histogram(values: "pd.Series[float]", bins: int = 40) -> pd.DataFrame:
    known = values.dropna().to_numpy(float)
    whole_and_few = len(known) and np.ptp(known) < bins and (known == known.round()).all()
    counts, edges = np.histogram(
        known, np.arange(known.min() - 0.5, known.max() + 1) if whole_and_few else bins
    )
    return pd.DataFrame(
        {"low": edges[:-1], "high": edges[1:], "middle": (edges[:-1] + edges[1:]) / 2, "calls": counts}
    )


def token_error(reader: Reader, scope: Scope | None = None) -> list[dict[str, Any]]:
    """A row for each route: provider count = slope × prediction + offset, and when that changed."""
    return [fit.row() for fit in fits(Traffic(reader, scope))]


def reserve_advice(
    reader: Reader, scope: Scope | None = None, *, risk: float = DEFAULT_RISK
) -> list[dict[str, Any]]:
    """A row for each service, model and reserve: the size at which it runs out in the share `risk` of calls."""
    return advice_rows(Traffic(reader, scope), risk)

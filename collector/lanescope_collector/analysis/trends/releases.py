"""Compares figures between two releases, and scores between requests with and without drops.

The confidence intervals are 95%, and assume that calls are independent.
"""

import math
from collections import defaultdict
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope_collector.analysis import rollups
from lanescope_collector.analysis.queries import Scope, render
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.store.reader import Reader

Z_95_PERCENT = 1.96
# A figure with fewer observations than this gets no confidence interval.
MIN_SAMPLE = 10


class _Ratio(Struct):
    """The running sums for a figure Σa / Σb over `n` observations. The sums of products give its standard error."""

    n: int = 0
    a: float = 0
    b: float = 0
    aa: float = 0
    ab: float = 0
    bb: float = 0

    def add(self, row: dict[str, Any]) -> None:
        self.n += row["n"]
        self.a += row["a"]
        self.b += row["b"]
        self.aa += row["aa"]
        self.ab += row["ab"]
        self.bb += row["bb"]

    @property
    def value(self) -> float:
        return self.a / self.b

    @property
    def standard_error(self) -> float:
        residual = max(0.0, self.aa - 2 * self.value * self.ab + self.value**2 * self.bb)
        return math.sqrt(residual * self.n / (self.n - 1)) / self.b


def compare(reader: Reader, first: str, second: str, scope: Scope | None = None) -> list[dict[str, Any]]:
    """Return each figure under both releases, for each service that ran both.

    The releases served different traffic, so this is not a controlled experiment.
    """
    scope = replace(scope or Scope(), releases=(first, second))
    rows = rollups.read(reader, "release_figures", scope).to_pylist()
    if Traffic(reader).holds("score"):
        rows += reader.rows(render("release_scores", scope))
    service_pairs = _pair_services(_services_of(reader, rows, first), _services_of(reader, rows, second))

    all_ratios: defaultdict[tuple[str, str, str], _Ratio] = defaultdict(_Ratio)
    for row in rows:
        all_ratios[row["figure"], row["service"], row["policy_release"]].add(row)
    ratios = {key: ratio for key, ratio in all_ratios.items() if ratio.b}
    figures = {figure for figure, _service, _release in ratios}
    scores_first = sorted(figures, key=lambda figure: (not figure.startswith("score:"), figure))

    comparisons = []
    for first_service, second_service in service_pairs:
        service = first_service
        if second_service != first_service:
            service += f" and {second_service}"
        for figure in scores_first:
            first_ratio = ratios.get((figure, first_service, first))
            second_ratio = ratios.get((figure, second_service, second))
            if first_ratio or second_ratio:
                comparisons.append(
                    {"figure": figure, **_difference(first_ratio, second_ratio), "service": service}
                )
    return comparisons


def _services_of(reader: Reader, rows: list[dict[str, Any]], release: str) -> set[str]:
    """Return the services that ran the release. Raise an error if there are none."""
    services = {row["service"] for row in rows if row["policy_release"] == release}
    if not services:
        # If the store has no such release at all, this raises a more helpful error.
        Traffic(reader, Scope(releases=(release,))).check_filters()
        raise LanescopeError("not_found", f"the release {release!r} has no traffic under these filters.")
    return services


def _pair_services(first: set[str], second: set[str]) -> list[tuple[str, str]]:
    """Pair each service that ran both releases with itself. If each release ran in one service only, pair those two."""
    if shared := first & second:
        return [(service, service) for service in sorted(shared)]
    if len(first) > 1 or len(second) > 1:
        raise LanescopeError(
            "invalid_query", "no service has both releases. Name the two to compare with --service."
        )
    (first_service,) = first
    (second_service,) = second
    return [(first_service, second_service)]


def scores_by_drops(reader: Reader, scope: Scope | None = None) -> list[dict[str, Any]]:
    """Return, for each score and lane, the mean score without drops (`first`) and with drops (`second`).

    A difference shows a correlation, and not that the drops caused it.
    """
    if not Traffic(reader).holds("score"):
        return []
    with_drops = {}
    without_drops = {}
    for row in reader.rows(render("scores_by_drops", scope)):
        # A mean is a ratio in which every b is 1.
        mean = _Ratio(n=row["n"], a=row["a"], b=row["n"], aa=row["aa"], ab=row["a"], bb=row["n"])
        if row["with_drops"]:
            with_drops[row["name"], row["lane"]] = mean
        else:
            without_drops[row["name"], row["lane"]] = mean

    comparisons = []
    for score, lane in sorted(with_drops):
        difference = _difference(without_drops.get((score, lane)), with_drops[score, lane])
        comparisons.append({"score": score, "lane": lane, **difference})
    return comparisons


def _difference(first: _Ratio | None, second: _Ratio | None) -> dict[str, Any]:
    """Return both values, and their difference with its confidence interval. `clear` means that it excludes 0."""
    row: dict[str, Any] = {
        "first": first.value if first else None,
        "second": second.value if second else None,
        "difference": None,
        "low": None,
        "high": None,
        "clear": None,
        "first_n": first.n if first else 0,
        "second_n": second.n if second else 0,
    }
    if first is None or second is None:
        return row
    difference = second.value - first.value
    row["difference"] = difference
    if min(first.n, second.n) >= MIN_SAMPLE:
        margin = Z_95_PERCENT * math.hypot(first.standard_error, second.standard_error)
        row["low"] = difference - margin
        row["high"] = difference + margin
        row["clear"] = abs(difference) > margin
    return row

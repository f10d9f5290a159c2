"""Two releases side by side, and scores beside drops. Intervals are 95%, and take calls to be independent."""

import math
from typing import Any

from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope_collector.analysis import rollups
from lanescope_collector.analysis.queries import Scope, render
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.store.reader import Reader

Z = 1.96
_SUMS = ("n", "a", "b", "aa", "ab", "bb")
MIN_SAMPLE = 10  # Below this, a figure gets no interval.


def compare(reader: Reader, first: str, second: str, scope: Scope | None = None) -> list[dict[str, Any]]:
    """Each figure under both releases, within each service that has both. Their traffic differs, so this is no experiment."""
    scope = replace(scope or Scope(), releases=(first, second))
    rows = rollups.read(reader, "release_figures", scope).to_pylist()
    if Traffic(reader).holds("score"):
        rows += reader.rows(render("release_scores", scope))
    old, new = (
        {row["service"] for row in rows if row["policy_release"] == release} for release in (first, second)
    )
    for release, services in ((first, old), (second, new)):
        if not services:
            Traffic(reader, Scope(releases=(release,))).check_filters()
            raise LanescopeError("not_found", f"the release {release!r} has no traffic under these filters.")
    pairs = [(service, service) for service in sorted(old & new)]
    if not pairs and len(old) + len(new) > 2:
        raise LanescopeError(
            "invalid_query", "no service has both releases. Name the two to compare with --service."
        )
    sums: dict[tuple[str, str, str], dict[str, Any]] = {}
    for row in rows:
        total = sums.setdefault(
            (row["figure"], row["service"], row["policy_release"]), dict.fromkeys(_SUMS, 0)
        )
        total.update({name: total[name] + row[name] for name in _SUMS})
    sums = {key: total for key, total in sums.items() if total["b"]}
    figures = sorted({key[0] for key in sums}, key=lambda name: (not name.startswith("score:"), name))
    return [
        {"figure": name, **_difference(*both), "service": " and ".join(dict.fromkeys(services))}
        for services in pairs or [(old.pop(), new.pop())]
        for name in figures
        if any(both := [sums.get((name, services[0], first)), sums.get((name, services[1], second))])
    ]


def scores_by_drops(reader: Reader, scope: Scope | None = None) -> list[dict[str, Any]]:
    """Mean scores without (`first`) and with (`second`) a loss in each lane. This is association, not cause."""
    sums = {}
    for row in reader.rows(render("scores_by_drops", scope)) if Traffic(reader).holds("score") else []:
        # A mean is a ratio in which every b is 1.
        as_ratio = row | {"b": row["n"], "ab": row["a"], "bb": row["n"]}
        sums[row["name"], row["lane"], row["with_drops"]] = as_ratio
    return [
        {"score": name, "lane": lane, **_difference(sums.get((name, lane, False)), sums[name, lane, True])}
        for name, lane, with_drops in sorted(sums)
        if with_drops
    ]


def _estimate(sums: dict[str, Any] | None) -> tuple[float | None, float | None]:
    """The ratio Σa / Σb, and its standard error."""
    if sums is None:
        return None, None
    ratio = sums["a"] / sums["b"]
    n = sums["n"]
    if n < MIN_SAMPLE:
        return ratio, None
    residual = max(0.0, sums["aa"] - 2 * ratio * sums["ab"] + ratio**2 * sums["bb"])
    return ratio, math.sqrt(residual * n / (n - 1)) / sums["b"]


def _difference(first: dict[str, Any] | None, second: dict[str, Any] | None) -> dict[str, Any]:
    a, a_error = _estimate(first)
    b, b_error = _estimate(second)
    difference = None if a is None or b is None else b - a
    row = {"first": a, "second": b, "difference": difference, "low": None, "high": None, "clear": None}
    if difference is not None and a_error is not None and b_error is not None:
        margin = Z * math.hypot(a_error, b_error)
        row |= {"low": difference - margin, "high": difference + margin, "clear": abs(difference) > margin}
    return row | {"first_n": first["n"] if first else 0, "second_n": second["n"] if second else 0}

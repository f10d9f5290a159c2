"""Compares figures between two releases, and scores between requests with and without drops."""

from typing import Any

from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope_collector.analysis.queries import Scope, Sql, render
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends.intervals import Sample, difference
from lanescope_collector.analysis.trends.measures import MEASURES, measure_of
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.views import literal
from lanescope_collector.wording import count

# With fewer conversations than this in a group, an interval that holds zero says nothing.
MIN_UNITS_FOR_NO_CHANGE = 30


def compare(reader: Reader, first: str, second: str, scope: Scope | None = None) -> list[dict[str, Any]]:
    """Return each figure under both releases, for each service that ran both. `first_n` counts conversations.

    Of several policies with one release name, only the latest is taken. Outside a rollout the releases served
    different traffic, so this is not a controlled experiment.
    """
    scope = replace(scope or Scope(), releases=(first, second))
    policies = _latest_policies(reader, scope)
    rows = reader.rows(render("release_figures", scope, policies=policies, shadow=scope.shadow))
    service_pairs = _pair_services(_services_of(reader, rows, first), _services_of(reader, rows, second))
    comparisons = []
    for first_service, second_service in service_pairs:
        service = first_service
        if second_service != first_service:
            service += f" and {second_service}"
        first_rows = [
            row for row in rows if (row["service"], row["policy_release"]) == (first_service, first)
        ]
        second_rows = [
            row for row in rows if (row["service"], row["policy_release"]) == (second_service, second)
        ]
        comparisons += side_by_side(first_rows, second_rows, service)
    return comparisons


def side_by_side(
    first_rows: list[dict[str, Any]], second_rows: list[dict[str, Any]], service: str
) -> list[dict[str, Any]]:
    """Compare two groups, each given as a row of sums for each figure. Scores come first."""
    first = {row["figure"]: Sample.of_row(row) for row in first_rows}
    second = {row["figure"]: Sample.of_row(row) for row in second_rows}
    known = first.keys() | second.keys()
    comparisons = []
    for figure in (*sorted(known - MEASURES.keys()), *(name for name in MEASURES if name in known)):
        compared = _compared(
            first.get(figure, Sample()), second.get(figure, Sample()), is_rate=measure_of(figure).is_rate
        )
        comparisons.append({"figure": figure, **compared, "service": service})
    return comparisons


def reused_names(reader: Reader, scope: Scope) -> list[str]:
    """Return a sentence for each release name in the scope that covers more than one policy."""
    sentences = []
    for (service, release), (_, *earlier) in _policies_by_name(reader, scope).items():
        if earlier:
            left_out = count(sum(row["requests"] for row in earlier), "request")
            sentences.append(
                f"In {service}, the release {release} names {len(earlier) + 1} different policies. "
                f"The figures are of the latest, and leave out {left_out}."
            )
    return sentences


def _policies_by_name(reader: Reader, scope: Scope) -> dict[tuple[str, str], list[dict[str, Any]]]:
    """Return the policies of each service and release, the latest first."""
    by_name: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in reader.rows(render("release_policies", scope)):
        by_name.setdefault((row["service"], row["policy_release"]), []).append(row)
    return by_name


def _latest_policies(reader: Reader, scope: Scope) -> Sql:
    """Return the condition that keeps only the latest policy under each release name."""
    terms = []
    for (service, release), (latest, *earlier) in _policies_by_name(reader, scope).items():
        if earlier:
            terms.append(
                f"NOT (service = {literal(service)} AND policy_release = {literal(release)} "
                f"AND source_sha256 IS DISTINCT FROM {literal(latest['source_sha256'])})"
            )
    return Sql(" AND ".join(terms) or "TRUE")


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
        if row["with_drops"]:
            with_drops[row["name"], row["lane"]] = Sample.of_row(row)
        else:
            without_drops[row["name"], row["lane"]] = Sample.of_row(row)

    comparisons = []
    for score, lane in sorted(with_drops):
        compared = _compared(
            without_drops.get((score, lane), Sample()), with_drops[score, lane], is_rate=False
        )
        comparisons.append({"score": score, "lane": lane, **compared})
    return comparisons


def _compared(first: Sample, second: Sample, *, is_rate: bool) -> dict[str, Any]:
    """Return both values, and their difference with its interval. `clear` is None if there is too little data to say."""
    interval = difference(first, second, is_rate=is_rate)
    clear = None
    verdict = "too little data"
    if interval and interval.excludes_zero:
        clear = True
        verdict = "higher" if interval.low > 0 else "lower"
    elif interval and min(first.n, second.n) >= MIN_UNITS_FOR_NO_CHANGE:
        clear = False
        verdict = "no clear change"
    else:
        interval = None
    return {
        "first": first.value,
        "second": second.value,
        "difference": None if first.value is None or second.value is None else second.value - first.value,
        "low": interval.low if interval else None,
        "high": interval.high if interval else None,
        "clear": clear,
        "verdict": verdict,
        "first_n": first.n,
        "second_n": second.n,
    }

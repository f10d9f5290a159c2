"""Compares a service's conversations before and after a time, or under two of its versions."""

from datetime import datetime
from typing import Any

from lanescope.errors import LanescopeError
from lanescope_collector.analysis.queries import Scope, Sql, render
from lanescope_collector.analysis.trends.releases import side_by_side
from lanescope_collector.store.reader import Reader
from lanescope_collector.store.views import literal
from lanescope_collector.wording import timestamp

NOT_CONTROLLED = "This is no controlled test: the work differed too, so a difference may have other causes."


def compare_at(reader: Reader, at: datetime, scope: Scope | None = None) -> list[dict[str, Any]]:
    """Compare the conversations that began before a time (`first`) with those that began after it."""
    label = Sql(f"CASE WHEN time < {literal(at)} THEN 'before' ELSE 'after' END")
    comparisons = []
    for service, groups in _groups(reader, scope, label).items():
        if len(groups) == 2:
            comparisons += side_by_side(groups["before"], groups["after"], service)
    if not comparisons:
        raise LanescopeError(
            "not_found", f"no service has conversations both before and after {timestamp(at)}."
        )
    return comparisons


def compare_versions(
    reader: Reader, versions: tuple[str, str] | None = None, scope: Scope | None = None
) -> list[dict[str, Any]]:
    """Compare two versions of each service that ran both. They default to the two that it took up last."""
    comparisons = []
    known = []
    for service, groups in _groups(reader, scope, Sql("service_version")).items():
        known += list(groups)
        pair = versions or tuple(groups)[-2:]
        if len(pair) == 2 and all(version in groups for version in pair):
            first, second = pair
            rows = side_by_side(groups[first], groups[second], service)
            comparisons += [row | {"first_version": first, "second_version": second} for row in rows]
    if not comparisons:
        message = f"no service has two such versions. The versions are: {', '.join(known[-30:]) or 'none'}."
        raise LanescopeError("not_found", message)
    return comparisons


def _groups(reader: Reader, scope: Scope | None, label: Sql) -> dict[str, dict[str, list[dict[str, Any]]]]:
    """Return the rows of sums by service, and then by label, the oldest first."""
    groups: dict[str, dict[str, list[dict[str, Any]]]] = {}
    for row in reader.rows(render("period_figures", scope, label=label)):
        groups.setdefault(row["service"], {}).setdefault(row["label"], []).append(row)
    return groups

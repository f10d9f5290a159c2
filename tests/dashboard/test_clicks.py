"""A click opens exactly the rows behind its mark. A mark's count comes from the chart's sums, and the list's from SQL."""

import json
import random
import re
from urllib.parse import parse_qs

import pytest

from lanescope_collector import analysis

COUNTS = ("requests", "drops", "calls", "holds")


def marks(shown):
    """Of each series and table, the largest and one other."""
    rng = random.Random(0)
    groups = []
    for chart in shown.charts():
        for series in chart["data"]:
            groups.append([tuple(mark) for mark in series.get("customdata") or () if mark[0]])
    for table in shown.tables():
        if "opens" in table:
            counts = next((table[name] for name in COUNTS if name in table), [1] * len(table))
            groups.append(
                [pair for pair in zip(table["opens"], counts, strict=True) if isinstance(pair[0], str)]
            )
    for group in filter(None, groups):
        yield from {max(group, key=lambda mark: mark[1]), rng.choice(group)}


def check(shown, page, seen, **query):
    shown.open(page, **query)
    filters = {name: value for name, value in query.items() if name in ("service", "model", "range")}
    for target, count in list(marks(shown)):
        # One of each kind is enough where many pages, lanes and models share it.
        kind = re.sub(r"(?<==)[^&%]*\d[^&]*|%3A[^&]*", "", target) + json.dumps(filters) + str(count > 5)
        if kind in seen:
            continue
        seen.add(kind)
        text = shown.follow(target, **filters)
        assert not shown.app.error, target
        assert "The URL parameter" not in text, target
        if target.startswith("requests?"):
            assert re.search(r"^([\d,]+) requests?\b", text, re.MULTILINE)[1] == f"{count:,}", target
            assert sum(map(len, shown.tables())) == min(count, 100), target
        elif target.startswith("conversation?"):
            assert f"{count:,} call" in text, target
        elif target.startswith("request?"):
            assert "· trace" in text, target
        elif target.startswith("budgets?"):
            assert f"Run {parse_qs(target[8:])['run'][0]}: {count} step" in text, target


@pytest.mark.parametrize(
    ("page", "query"),
    [
        *(
            (page, {})
            for page in (
                "overview",
                "cost",
                "conversations",
                "lanes",
                "token_error",
                "cache",
                "reserves",
                "budgets",
            )
        ),
        ("overview", {"model": "gpt-4.1", "range": "Last day"}),
        ("conversation", {"id": "sim-coder-1", "of": "sim-coder"}),
    ],
)
def test_on_the_demo(site, demo, page, query):
    seen = set()
    check(site(demo.store.location.uri), page, seen, **query)
    assert seen


def test_on_findings(site, demo):
    shown = site(demo.store.location.uri)
    seen = set()
    for finding in analysis.doctor(demo):
        if finding.kind in ("required_overflow", "budget_exhaustion", "cache_lifetime"):
            check(shown, "finding", seen, kind=finding.kind, subject=finding.subject, of=finding.service)
    assert seen


@pytest.mark.parametrize("page", ["overview", "cache"])
def test_on_agents_logs(site, real_logs, page):
    seen = set()
    check(site(real_logs.path), page, seen)
    assert seen

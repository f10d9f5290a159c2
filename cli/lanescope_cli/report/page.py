"""Gathers a report's figures, and fills the template with them."""

from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd

from lanescope_collector import naming, wording
from lanescope_collector.analysis.findings.run import examine
from lanescope_collector.analysis.queries import Scope
from lanescope_collector.analysis.spending import costs
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends import figures
from lanescope_collector.ingest.logs.lookup import Names

CORE_MEASURES = ("starved", "token_error", "prefix_hit_rate", "output_use")
MAX_ROWS = 10
# With more days than this, the trend goes by week, and with more weeks by month.
MAX_BARS = 45


def render(traffic: Traffic, names: Names | None) -> str:
    """Return the report's HTML. With no `names`, conversations have only their ids, and files are left out."""
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "usd": wording.usd,
        "share": wording.share,
        "number": wording.number,
        "count": wording.count,
    }
    template = environment.from_string(files(__package__).joinpath("report.html").read_text(encoding="utf-8"))
    assert traffic.dates
    inventory = traffic.inventory
    period_name, trend = _trend(traffic)
    return template.render(
        period=wording.period(*traffic.dates),
        filters=_filters(traffic.scope),
        simulated=sorted(set(inventory.loc[inventory["simulated"], "service"])),
        calls=traffic.calls["calls"].sum(),
        cost_usd=traffic.calls["cost_usd"].sum(min_count=1),
        caveats=costs.caveats(traffic),
        period_name=period_name,
        trend=trend,
        measures=_core_measures(traffic),
        findings=examine(traffic),
        splits=_splits(traffic, names),
    )


def _filters(scope: Scope) -> list[str]:
    chosen = {
        "service": scope.services,
        "release": scope.releases,
        "model": scope.models,
        "tenant": scope.tenants,
        "task": scope.tasks,
    }
    filters = [f"{name}: {', '.join(values)}" for name, values in chosen.items() if values]
    return [*filters, "policies in shadow"] if scope.shadow else filters


def _trend(traffic: Traffic) -> tuple[str, list[dict[str, Any]]]:
    for period in costs.PERIODS:
        rows = costs.split(traffic, period)
        if len(rows) <= MAX_BARS:
            break
    return period, _bars(rows, rows[period])


def _splits(traffic: Traffic, names: Names | None) -> dict[str, list[dict[str, Any]]]:
    """Return the rows of each table, by its title."""
    tables = {}
    for by in ("kind", "tool", "model", "service", "task", "tenant", "conversation"):
        rows = costs.split(traffic, by).dropna(subset=by).head(MAX_ROWS)
        labels = rows[by].map(wording.KINDS) if by == "kind" else rows[by]
        if by == "conversation" and names:
            labels = naming.with_titles(rows, names)["title"].fillna(labels)
        if len(rows) > 1:
            tables[f"By {by}"] = _bars(rows, labels)
    if names:
        rows = naming.named_files(costs.most_expensive_files(traffic).head(MAX_ROWS), names)
        if len(rows):
            tables["By file"] = _bars(rows, rows["file"])
    return tables


def _bars(rows: pd.DataFrame, labels: "pd.Series[Any]") -> list[dict[str, Any]]:
    """Return the rows with their labels, and with each bar's length as a share of the longest."""
    largest_usd = rows["cost_usd"].max()
    lengths = (rows["cost_usd"] / largest_usd).fillna(0) if largest_usd > 0 else 0
    return costs.as_records(rows.assign(label=labels, length=lengths))


def _core_measures(traffic: Traffic) -> list[dict[str, str]]:
    if traffic.requests.empty:
        return []
    measures = []
    for name in CORE_MEASURES:
        reading = figures.reading(traffic, name)
        figure = reading.figure
        value = wording.amount(reading.value, figure.unit)
        measures.append({"label": figure.label, "value": value, "definition": figure.definition})
    return measures

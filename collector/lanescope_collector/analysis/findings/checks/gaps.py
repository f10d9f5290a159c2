"""Telemetry that is missing, so that other figures rest on only part of the traffic."""

from collections.abc import Iterator

import pandas as pd
from msgspec.structs import replace

from lanescope.models.prices import SELF_HOSTED
from lanescope_collector.analysis.findings.finding import Finding, report
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.queries import Sql, render
from lanescope_collector.analysis.subsets import CONDITIONS, Rows
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import count

_INCOMPLETE = Sql(
    f"(gap IS NOT NULL OR {CONDITIONS['uncounted']} OR (input_tokens IS NOT NULL AND input_cost_usd IS NULL))"
)
TELEMETRY_GAP = Kind(
    name="telemetry_gap",
    severity="info",
    subject="service",
    when="Attributes were dropped or cut, a tenth of calls lack usage or of requests their detail, or a model has no price",
    subset=Rows("calls", "service = {0} AND " + _INCOMPLETE, "a call of {0} lacks its items, usage or price"),
    chart=Chart("Calls with a known cost", ("priced",)),
)
KINDS = (TELEMETRY_GAP,)
COMMON = 0.1


def check(traffic: Traffic) -> Iterator[Finding]:
    for service in sorted({*traffic.calls["service"], *traffic.requests["service"]}):
        calls = traffic.calls[traffic.calls["service"] == service]
        gaps = list(_call_gaps(calls))
        in_calls = bool(gaps)
        gaps += _detail_gaps(traffic.requests[traffic.requests["service"] == service])
        if gaps:
            scope = replace(traffic.scope, services=(service,))
            (affected,) = traffic.reader.rows(render("call_totals", scope, condition=_INCOMPLETE))
            yield report(
                traffic,
                scope,
                TELEMETRY_GAP,
                service,
                subset=None if in_calls else "no_detail",
                message=" ".join(message for message, _ in gaps),
                remedy=" ".join(remedy for _, remedy in gaps),
                evidence={"incomplete_calls": affected["calls"], "calls": int(calls["calls"].sum())},
                cost_usd=affected["cost_usd"] or float("nan"),
            )


def _call_gaps(calls: pd.DataFrame) -> Iterator[tuple[str, str]]:
    if dropped := calls["dropped_calls"].sum():
        yield (
            f"The SDK dropped attributes of {count(dropped, 'call')}, and with them their items or usage.",
            "Set OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT=10000 for the application.",
        )
    if cut := calls["cut_calls"].sum():
        yield (
            f"The messages of {count(cut, 'call')} were cut short, so their items are not known.",
            "Raise or unset OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT and OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT.",
        )
    if (uncounted := calls["uncounted_calls"].sum()) >= max(1, COMMON * calls["calls"].sum()):
        yield (
            f"{count(uncounted, 'call')} succeeded and reported no usage.",
            "For OpenAI streams, set stream_options.include_usage.",
        )
    hosted = calls[~calls["provider"].fillna("").str.contains(SELF_HOSTED)]
    unpriced = (hosted["counted_calls"] - hosted["input_priced_calls"]).groupby(hosted["model"]).sum()
    if names := ", ".join(map(str, unpriced[unpriced > 0].nlargest(5).index)):
        yield (
            f"No price is known for {count(unpriced.sum(), 'call')} to {names}, so the dollars leave them out.",
            "Add the prices to the store's models.toml; 0 will do for a model of your own.",
        )


def _detail_gaps(requests: pd.DataFrame) -> Iterator[tuple[str, str]]:
    total = requests["requests"].sum()
    if (lost := total - requests["replayable"].sum() - requests["failed"].sum()) >= max(1, COMMON * total):
        yield (
            f"{count(lost, 'request')} came without detail, and cannot be explained or replayed.",
            "Raise Budgeter's detail_rate or max_detail_bytes, or the SDK's limit on attribute length.",
        )

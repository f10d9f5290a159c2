"""Checks for missing telemetry, which makes other figures cover only part of the traffic."""

from collections.abc import Iterator

import pandas as pd
from msgspec import Struct
from msgspec.structs import replace

from lanescope.models.prices import SELF_HOSTED
from lanescope_collector.analysis.findings.finding import Finding, report
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.queries import Sql, render
from lanescope_collector.analysis.subsets import CONDITIONS, SubsetDefinition
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import count

_INCOMPLETE = Sql(
    f"(gap IS NOT NULL OR {CONDITIONS['uncounted']} OR (input_tokens IS NOT NULL AND input_cost_usd IS NULL))"
)
TELEMETRY_GAP = Kind(
    name="telemetry_gap",
    severity="info",
    subject="service",
    when="Span attributes were dropped or truncated, 10% of calls lack usage, 10% of requests lack detail, "
    "or a model has no price",
    subset=SubsetDefinition(
        "calls", "service = {0} AND " + _INCOMPLETE, "a call of {0} lacks its items, usage or price"
    ),
    chart=Chart("Calls with a known cost", ("priced",)),
)
KINDS = (TELEMETRY_GAP,)
# Missing usage or detail is reported once it affects this share of the calls or requests.
MIN_MISSING_SHARE = 0.1
MAX_LISTED_MODELS = 5


class _Gap(Struct, frozen=True, kw_only=True):
    """One kind of missing telemetry. All the gaps of a service are reported in a single finding."""

    message: str
    remedy: str


def check(traffic: Traffic) -> Iterator[Finding]:
    for service in sorted({*traffic.calls["service"], *traffic.requests["service"]}):
        calls = traffic.calls[traffic.calls["service"] == service]
        requests = traffic.requests[traffic.requests["service"] == service]
        call_gaps = list(_call_gaps(calls))
        gaps = [*call_gaps, *_detail_gaps(requests)]
        if not gaps:
            continue
        scope = replace(traffic.scope, services=(service,))
        (affected,) = traffic.reader.rows(render("call_totals", scope, condition=_INCOMPLETE))
        yield report(
            traffic,
            scope,
            TELEMETRY_GAP,
            service,
            subset=None if call_gaps else "no_detail",
            message=" ".join(gap.message for gap in gaps),
            remedy=" ".join(gap.remedy for gap in gaps),
            evidence={"incomplete_calls": affected["calls"], "calls": int(calls["calls"].sum())},
            # NaN keeps `report` from estimating a cost.
            cost_usd=affected["cost_usd"] or float("nan"),
        )


def _call_gaps(calls: pd.DataFrame) -> Iterator[_Gap]:
    if dropped := calls["dropped_calls"].sum():
        yield _Gap(
            message=f"The SDK dropped attributes of {count(dropped, 'call')}, so items or usage are missing.",
            remedy="Set OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT=10000 for the application.",
        )
    if truncated := calls["cut_calls"].sum():
        yield _Gap(
            message=f"The messages of {count(truncated, 'call')} were cut short, so their items are not known.",
            remedy="Raise or unset OTEL_SPAN_ATTRIBUTE_VALUE_LENGTH_LIMIT and OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT.",
        )
    without_usage = calls["uncounted_calls"].sum()
    if _is_common(without_usage, total=calls["calls"].sum()):
        yield _Gap(
            message=f"{count(without_usage, 'call')} succeeded but reported no usage.",
            remedy="For OpenAI streams, set stream_options.include_usage.",
        )

    # A self-hosted model is not expected to have a price.
    billed = calls[~calls["provider"].fillna("").str.contains(SELF_HOSTED)]
    unpriced = billed["counted_calls"] - billed["input_priced_calls"]
    unpriced_by_model = unpriced.groupby(billed["model"]).sum()
    top_models = unpriced_by_model[unpriced_by_model > 0].nlargest(MAX_LISTED_MODELS).index
    if names := ", ".join(map(str, top_models)):
        yield _Gap(
            message=f"No price is known for {count(unpriced_by_model.sum(), 'call')} to {names}, "
            "so the cost figures are incomplete.",
            remedy="Add the prices to the store's models.toml. Use 0 for a model that you host yourself.",
        )


def _detail_gaps(requests: pd.DataFrame) -> Iterator[_Gap]:
    total = requests["requests"].sum()
    without_detail = total - requests["replayable"].sum() - requests["failed"].sum()
    if _is_common(without_detail, total=total):
        yield _Gap(
            message=f"{count(without_detail, 'request')} came without detail, and cannot be explained or replayed.",
            remedy="Raise Budgeter's detail_rate or max_detail_bytes, or the SDK's limit on attribute length.",
        )


def _is_common(missing: int, *, total: int) -> bool:
    return missing >= max(1, MIN_MISSING_SHARE * total)

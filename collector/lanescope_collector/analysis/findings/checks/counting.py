"""Checks for wrong token predictions: off by a factor, off by a constant, or because the server truncated the prompt."""

from collections.abc import Iterator
from datetime import timedelta

import numpy as np
from msgspec.structs import replace

from lanescope_collector.analysis.findings.finding import Finding, faulty_periods, report
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.tokens.report import Miscount, RouteFit, fits
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.analysis.trends.episodes import RateThresholds
from lanescope_collector.wording import count

_ERROR_CHART = Chart("Token error", ("token_error",), by="model")
SUSPECTED_TRUNCATION = Kind(
    name="suspected_truncation",
    severity="critical",
    subject="model",
    when="The provider's count is under 70% of a real tokenizer's, and more than 256 tokens lower",
    subset="truncated_input:{}",
    chart=_ERROR_CHART,
)
COUNTER_DRIFT = Kind(
    name="counter_drift",
    severity="warning",
    subject="model",
    when="The provider counts more than 1.035 or fewer than 0.93 tokens per predicted token",
    subset="error_over:{}:0",
    chart=_ERROR_CHART,
)
FRAMING_OFFSET = Kind(
    name="framing_offset",
    severity="warning",
    subject="model",
    when="The provider's count exceeds the prediction by a constant of more than 24 tokens",
    subset="error_over:{}:0",
    chart=_ERROR_CHART,
)
KINDS = (
    SUSPECTED_TRUNCATION,
    COUNTER_DRIFT,
    FRAMING_OFFSET,
)
# Even one truncation is reported: nothing else makes a real tokenizer so wrong, and the call looked like a success.
TRUNCATION_RATES = RateThresholds(usual=1e-6, faulty=0.01)


def check(traffic: Traffic) -> Iterator[Finding]:
    yield from _miscounts(traffic)
    yield from _truncations(traffic)


def _truncations(traffic: Traffic) -> Iterator[Finding]:
    periods = faulty_periods(
        traffic,
        traffic.calls,
        hits="suspected_truncations",
        total="calls",
        by=["model"],
        rates=TRUNCATION_RATES,
    )
    for period in periods:
        model = period.key["model"]
        yield report(
            traffic,
            period.scope,
            SUSPECTED_TRUNCATION,
            model,
            message=f"In {count(period.hits, 'call')}, {model} counted far fewer tokens than were sent. "
            "The server is probably truncating the prompt silently.",
            remedy="Check the server's real context size. Set context_window to that size, or raise it on the server.",
            evidence={"calls": period.hits},
            share=period.share,
        )


def _miscounts(traffic: Traffic) -> Iterator[Finding]:
    """Report one miscount for each model and verdict, preferring an ongoing one and then the one with most calls."""
    reported = set()
    for fit in fits(traffic):
        miscounts = sorted(fit.faults(), key=lambda miscount: (not miscount.ongoing, -miscount.calls))
        for miscount in miscounts:
            key = (fit.route["model"], miscount.line.verdict)
            if key not in reported:
                reported.add(key)
                yield _report_miscount(traffic, fit, miscount)


def _report_miscount(traffic: Traffic, fit: RouteFit, miscount: Miscount) -> Finding:
    line = miscount.line
    model = fit.route["model"]
    calls = fit.calls[line.members]
    offset = round(line.offset)
    scope = replace(
        traffic.scope,
        since=miscount.since,
        until=miscount.until + timedelta(milliseconds=1),
        services=tuple(sorted(set(calls["service"]))),
    )
    # A subset cannot select the calls on a line. It uses a bound on the error that 98% of those calls pass.
    errors = calls["token_error"].to_numpy(float)
    if line.slope >= 1 or line.verdict == "framing_offset":
        subset = f"error_over:{model}:{np.quantile(errors, 0.02) - 1:.0f}"
    else:
        subset = f"error_under:{model}:{np.quantile(errors, 0.98) + 1:.0f}"

    if line.verdict == "counter_drift":
        kind = COUNTER_DRIFT
        fix = {}
        message = (
            f"In {miscount.share:.0%} of calls, {model} counts {line.slope:.2f} tokens for each one that "
            f"{fit.route['counter_release']} predicts. The error grows with the size of the request."
        )
        remedy = (
            "Count with this model's own tokenizer or the provider's count endpoint. "
            "A fixed reserve cannot cover an error that grows."
        )
    else:
        kind = FRAMING_OFFSET
        protocol_reserve = int(calls["protocol_reserve"].iloc[-1]) + offset
        fix = {"reserves": {"protocol": protocol_reserve}}
        message = (
            f"In {miscount.share:.0%} of calls, {model} counts {count(offset, 'token')} more than predicted, "
            "whatever the size of the request."
        )
        remedy = (
            f"Raise reserves.protocol by {offset:,}, to {protocol_reserve:,}. The counter itself is right."
        )
    return report(
        traffic,
        scope,
        kind,
        model,
        subset=subset,
        message=message,
        remedy=remedy,
        evidence=fit.route | {"slope": round(line.slope, 3), "offset": offset, "calls_fitted": len(calls)},
        fix=fix,
        share=miscount.share,
    )

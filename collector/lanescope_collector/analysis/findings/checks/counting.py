"""A prediction that is wrong: by a slope, by a constant, or because the server cut the prompt."""

from collections.abc import Iterator
from datetime import timedelta

import numpy as np
from msgspec.structs import replace

from lanescope_collector.analysis.findings.finding import Finding, faulty_periods, report
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.tokens.report import Fit, Stretch, fits
from lanescope_collector.analysis.traffic import Traffic

_ERROR = Chart("Token error", ("token_error",), "model")
SUSPECTED_TRUNCATION = Kind(
    name="suspected_truncation",
    severity="critical",
    subject="model",
    when="A provider counts under 70% of what a real tokenizer did, and over 256 tokens fewer",
    subset="truncated_input:{}",
    chart=_ERROR,
)
COUNTER_DRIFT = Kind(
    name="counter_drift",
    severity="warning",
    subject="model",
    when="The fitted slope is above 1.035 or below 0.93",
    subset="error_over:{}:0",
    chart=_ERROR,
)
FRAMING_OFFSET = Kind(
    name="framing_offset",
    severity="warning",
    subject="model",
    when="The fitted offset is above 24 tokens",
    subset="error_over:{}:0",
    chart=_ERROR,
)
KINDS = (
    SUSPECTED_TRUNCATION,
    COUNTER_DRIFT,
    FRAMING_OFFSET,
)


def check(traffic: Traffic) -> Iterator[Finding]:
    yield from _miscounts(traffic)
    yield from _truncations(traffic)


def _truncations(traffic: Traffic) -> Iterator[Finding]:
    # Even one is reported: nothing else makes a real tokenizer so wrong, and the answer came back as a success.
    rates = {"usual": 1e-6, "faulty": 0.01}
    for period in faulty_periods(
        traffic, traffic.calls, ["model"], "suspected_truncations", "calls", **rates
    ):
        model = period.key["model"]
        yield report(
            traffic,
            period.scope,
            SUSPECTED_TRUNCATION,
            model,
            message=f"In {period.hits:,} calls {model} counted far fewer tokens than were sent. "
            "The server is probably cutting the prompt without saying so.",
            remedy="Check the server's real context size, and set context_window to it or raise the server's.",
            evidence={"calls": period.hits},
            share=period.share,
        )


def _miscounts(traffic: Traffic) -> Iterator[Finding]:
    seen = set()
    for fit in fits(traffic):
        for stretch in sorted(fit.faults(), key=lambda stretch: (not stretch.ongoing, -stretch.calls)):
            if (key := (fit.route["model"], stretch.line.verdict)) not in seen:
                seen.add(key)
                yield _miscount(traffic, fit, stretch)


def _miscount(traffic: Traffic, fit: Fit, stretch: Stretch) -> Finding:
    line = stretch.line
    share = stretch.share
    model = fit.route["model"]
    calls = fit.calls[line.members]
    until = stretch.until + timedelta(milliseconds=1)
    scope = replace(
        traffic.scope, since=stretch.since, until=until, services=tuple(sorted(set(calls["service"])))
    )
    errors = calls["token_error"].to_numpy(float)
    if line.slope >= 1 or line.verdict == "framing_offset":
        subset = f"error_over:{model}:{np.quantile(errors, 0.02) - 1:.0f}"
    else:
        subset = f"error_under:{model}:{np.quantile(errors, 0.98) + 1:.0f}"
    evidence = fit.route | {
        "slope": round(line.slope, 3),
        "offset": round(line.offset),
        "calls_fitted": len(calls),
    }
    if line.verdict == "counter_drift":
        fix = {}
        message = (
            f"{model} counts {line.slope:.2f} tokens for each one that {fit.route['counter_release']} predicts, "
            f"in {share:.0%} of calls. The error grows with the request."
        )
        remedy = "Count with this model's own tokenizer or the provider's count endpoint. No fixed reserve covers a slope."
    else:
        offset = round(line.offset)
        protocol = int(calls["protocol_reserve"].iloc[-1]) + offset
        fix = {"reserves": {"protocol": protocol}}
        message = f"{model} counts {offset:,} tokens more than predicted, whatever the size, in {share:.0%} of calls."
        remedy = f"Raise reserves.protocol by {offset:,}, to {protocol:,}. The counter itself is right."
    return report(
        traffic,
        scope,
        COUNTER_DRIFT if line.verdict == "counter_drift" else FRAMING_OFFSET,
        model,
        subset=subset,
        message=message,
        remedy=remedy,
        evidence=evidence,
        fix=fix,
        share=share,
    )

"""A prediction that is wrong: by a slope, by a constant, or because the server cut the prompt."""

from collections.abc import Iterator
from datetime import timedelta

import numpy as np
from msgspec.structs import replace

from lanescope_collector.analysis.findings.finding import Finding, report, spells
from lanescope_collector.analysis.tokens.lines import Line
from lanescope_collector.analysis.tokens.report import Fit, fits
from lanescope_collector.analysis.traffic import Traffic, from_ns


def check(traffic: Traffic) -> Iterator[Finding]:
    seen = set()
    for fit in fits(traffic):
        faulty = [line for line in fit.lines if line.verdict != "ok"]
        if (
            faulty
            and not fit.route["estimated"]
            and (key := (fit.route["model"], faulty[0].verdict)) not in seen
        ):
            seen.add(key)
            yield _miscount(traffic, fit, faulty[0])
    # Even one is reported: nothing else makes a real tokenizer so wrong, and the answer came back as a success.
    for spell in spells(
        traffic, traffic.calls, ["model"], "suspected_truncations", "calls", usual=1e-6, faulty=0.01
    ):
        model = spell.key["model"]
        yield report(
            traffic, spell.scope, f"truncated_input:{model}", "suspected_truncation", model,
            message=f"In {spell.hits:,} calls {model} counted far fewer tokens than were sent. "
            "The server is probably cutting the prompt without saying so.",
            remedy="Check the server's real context size, and set context_window to it or raise the server's.",
            evidence={"calls": spell.hits},
            share=spell.share,
        )  # fmt: skip


def _miscount(traffic: Traffic, fit: Fit, line: Line) -> Finding:
    calls, model = fit.calls[line.members], fit.route["model"]
    # A few healthy calls lie on a faulty line by chance, so a start is only given where there was a clear change.
    since = fit.changed_at if fit.changed_at and line is fit.lines[0] else from_ns(calls["start_ns"].min())
    until = fit.changed_at if fit.changed_at and line is not fit.lines[0] else None
    until = until or from_ns(calls["start_ns"].max()) + timedelta(milliseconds=1)
    scope = replace(traffic.scope, since=since, until=until, services=tuple(sorted(set(calls["service"]))))
    times = fit.calls["start_ns"] / 1e9
    share = line.members[times.between(since.timestamp(), until.timestamp()).to_numpy()].mean()
    errors = calls["token_error"].to_numpy(float)
    over = line.slope >= 1 or line.verdict == "framing_offset"
    subset = (
        f"error_over:{model}:{np.quantile(errors, 0.02) - 1:.0f}"
        if over
        else f"error_under:{model}:{np.quantile(errors, 0.98) + 1:.0f}"
    )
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
        subset,
        line.verdict,
        model,
        message=message,
        remedy=remedy,
        evidence=evidence,
        fix=fix,
        share=share,
    )

"""Requests that went out as they came, although a policy was enforced."""

from collections.abc import Iterator

from msgspec.structs import replace

from lanescope_collector.analysis.findings.finding import Finding, report
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.queries import Sql
from lanescope_collector.analysis.subsets import CONDITIONS, Rows
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import count

# Those that were too large belong to `required_overflow`, which knows what to raise.
_OTHERWISE_UNFITTED = Sql(
    f"{CONDITIONS['unfitted']} AND error_candidate IS NULL AND error <> 'preflight_failed'"
)
UNFITTED_REQUESTS = Kind(
    name="unfitted_requests",
    severity="warning",
    subject="error code",
    when="Any request goes out as it came under an enforced policy, for a reason other than its size",
    subset=Rows(
        "allocations", f"{_OTHERWISE_UNFITTED} AND error = {{0}}", "the request went out unfitted: {0}"
    ),
    chart=Chart("Failed allocations", ("failed",)),
)
KINDS = (UNFITTED_REQUESTS,)

_INVALID = (
    "their messages could not be read as a valid history",
    "Check the requests that the client builds.",
)
_CAUSES = {
    "edit_refused": (
        "the provider refused the fitted request, so each was sent twice",
        "Stop enforcing for this upstream, or take `cache_lifetime` out of the policy if it has one.",
    ),
    "history_at_provider": (
        "the provider holds part of their history",
        "Have the client send the whole history, in place of `previous_response_id` or `conversation`.",
    ),
    "invalid_message": _INVALID,
    "invalid_request": _INVALID,
    "unpaired_tool_call": _INVALID,
    "unpaired_tool_result": _INVALID,
    "invalid_candidate": ("they hold over 10,000 messages and tools", "Have the client shorten its history."),
}
_OUR_FAULT = (
    "lanescope failed to fit them",
    "The policy does not limit these requests. Report the error code.",
)


def check(traffic: Traffic) -> Iterator[Finding]:
    if not traffic.requests["failed"].any():
        return
    totals = traffic.requests.groupby("service")["requests"].sum()
    for row in traffic.frame("unfitted", condition=_OTHERWISE_UNFITTED).to_dict("records"):
        cause, remedy = _CAUSES.get(row["error"], _OUR_FAULT)
        yield report(
            traffic,
            replace(traffic.scope, services=(row["service"],)),
            UNFITTED_REQUESTS,
            row["error"],
            message=f"{count(row['requests'], 'request')} went out unfitted, because {cause} ({row['error']}).",
            remedy=remedy,
            evidence={"error": row["error"], "unfitted": row["requests"]},
            share=row["requests"] / totals[row["service"]],
        )

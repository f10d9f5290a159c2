"""Checks for requests that were sent unchanged, although a policy was enforced."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from lanescope_collector.analysis.findings.finding import Finding, report
from lanescope_collector.analysis.findings.kinds import Chart, Kind
from lanescope_collector.analysis.queries import Sql
from lanescope_collector.analysis.subsets import CONDITIONS, SubsetDefinition
from lanescope_collector.analysis.traffic import Traffic
from lanescope_collector.wording import count

# Requests that were too large are left to `required_overflow`, which says which limit to raise.
_OTHERWISE_UNFITTED = Sql(
    f"{CONDITIONS['unfitted']} AND error_candidate IS NULL AND error <> 'preflight_failed'"
)
UNFITTED_REQUESTS = Kind(
    name="unfitted_requests",
    severity="warning",
    subject="error code",
    when="Any request is sent unchanged under an enforced policy, for a reason other than its size",
    subset=SubsetDefinition(
        "allocations", f"{_OTHERWISE_UNFITTED} AND error = {{0}}", "the request went out unfitted: {0}"
    ),
    chart=Chart("Failed allocations", ("failed",)),
)
KINDS = (UNFITTED_REQUESTS,)


class _Cause(Struct, frozen=True, kw_only=True):
    """Why requests with some error code were not fitted, and what to do about it."""

    # This completes the sentence "... went out unfitted, because".
    reason: str
    remedy: str


_INVALID_HISTORY = _Cause(
    reason="the messages could not be read as a valid history",
    remedy="Check the requests that the client builds.",
)
_CAUSE_BY_ERROR = {
    "edit_refused": _Cause(
        reason="the provider refused the fitted request, so the original was sent in a second attempt",
        remedy="Stop enforcing for this upstream, or remove `cache_lifetime` from the policy if it is set.",
    ),
    "history_at_provider": _Cause(
        reason="the provider holds part of the history",
        remedy="Have the client send the whole history, instead of `previous_response_id` or `conversation`.",
    ),
    "invalid_message": _INVALID_HISTORY,
    "invalid_request": _INVALID_HISTORY,
    "unpaired_tool_call": _INVALID_HISTORY,
    "unpaired_tool_result": _INVALID_HISTORY,
    "invalid_candidate": _Cause(
        reason="there were more than 10,000 messages and tools", remedy="Have the client shorten its history."
    ),
}
_INTERNAL_ERROR = _Cause(
    reason="of an error in lanescope",
    remedy="The policy does not limit these requests. Report the error code as a bug.",
)


def check(traffic: Traffic) -> Iterator[Finding]:
    if not traffic.requests["failed"].any():
        return
    requests_by_service = traffic.requests.groupby("service")["requests"].sum()
    for row in traffic.frame("unfitted", condition=_OTHERWISE_UNFITTED).to_dict("records"):
        cause = _CAUSE_BY_ERROR.get(row["error"], _INTERNAL_ERROR)
        yield report(
            traffic,
            replace(traffic.scope, services=(row["service"],)),
            UNFITTED_REQUESTS,
            row["error"],
            message=f"{count(row['requests'], 'request')} went out unfitted, because {cause.reason} ({row['error']}).",
            remedy=cause.remedy,
            evidence={"error": row["error"], "unfitted": row["requests"]},
            share=row["requests"] / requests_by_service[row["service"]],
        )

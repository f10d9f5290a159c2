"""Prints the Grafana dashboard as JSON.

python dashboard/grafana/generate.py > dashboard/grafana/dashboards/lanescope.json
"""

import json

from grafana_foundation_sdk.builders import common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import LegendDisplayMode, LegendPlacement
from grafana_foundation_sdk.models.dashboard import (
    DashboardLinkType,
    DataSourceRef,
    DynamicConfigValue,
    VariableRefresh,
)
from msgspec import Struct

from lanescope_dashboard.palette import LANE_COLOURS

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
# These PromQL label matchers apply the dashboard's variables.
JOB = 'job=~"$job"'
RELEASE = f'{JOB}, policy_release=~"$release"'
ROUTE = f'{RELEASE}, model=~"$model"'
# Only collectors export the observed metrics, so this matcher needs no job.
OBSERVED = 'service=~"$service", model=~"$model"'


class PanelSpec(Struct, frozen=True, kw_only=True):
    title: str
    unit: str
    page: str  # The lanescope page that the panel links to.
    query: str
    legend: str


def rate(metric: str, where: str, by: str = "") -> str:
    return f"sum by ({by}) (rate(lanescope_{metric}{{{where}}}[$__rate_interval]))"


def or_zero(query: str) -> str:
    """Return a query that shows only the series above zero, or else one line at zero, and never "No data"."""
    return f"({query} > 0) or on() vector(0)"


def per_hour(metric: str, where: str, by: str) -> str:
    return f"3600 * {rate(metric, where, by)}"


def ratio(numerator: str, denominator: str, where: str, by: str = "") -> str:
    return f"{rate(numerator, where, by)} / {rate(denominator, where, by)}"


def per_request(metric: str, by: str) -> str:
    return f"{rate(metric, RELEASE, by)} / scalar({rate('allocations_total', RELEASE)})"


def quantile(share: float, metric: str, where: str, by: str = "") -> str:
    labels = f"le, {by}" if by else "le"
    buckets = rate(f"{metric}_bucket", where, labels)
    return f"histogram_quantile({share}, {buckets})"


def error_share(by: str) -> str:
    calls = rate("calls_total", ROUTE, by)
    errors = rate("calls_total", f'{ROUTE}, outcome!="ok"', by)
    return f"({errors} or 0 * {calls}) / {calls}"


def proxy_requests(outcome: str) -> str:
    return or_zero(rate("proxy_requests_total", f'outcome="{outcome}"'))


# Each row of the dashboard, by its title.
ROWS = {
    "All calls: cost": [
        PanelSpec(
            title="Dollars an hour",
            unit="currencyUSD",
            page="cost",
            query=per_hour("observed_cost_usd_total", OBSERVED, "service"),
            legend="{{service}}",
        ),
        PanelSpec(
            title="Input tokens a second",
            unit="short",
            page="cost",
            query=rate("observed_input_tokens_total", OBSERVED, "service, model"),
            legend="{{service}}: {{model}}",
        ),
        PanelSpec(
            title="Calls that the dollars leave out",
            unit="cps",
            page="cost",
            query=rate("observed_unpriced_calls_total", OBSERVED, "model"),
            legend="{{model}}",
        ),
    ],
    "All calls: cache and overflow": [
        PanelSpec(
            title="Input read from the cache",
            unit="percentunit",
            page="cache",
            query=ratio(
                "observed_cache_read_tokens_total",
                "observed_cacheable_input_tokens_total",
                OBSERVED,
                "service",
            ),
            legend="{{service}}",
        ),
        PanelSpec(
            title="Dollars an hour lost to misses",
            unit="currencyUSD",
            page="cache",
            query=or_zero(per_hour("observed_lost_usd_total", OBSERVED, "cause")),
            legend="{{cause}}",
        ),
        PanelSpec(
            title="Prompts refused as too long",
            unit="cps",
            page="overview",
            query=rate("observed_calls_total", f'{OBSERVED}, outcome="context_overflow"', "service, model"),
            legend="{{service}}: {{model}}",
        ),
    ],
    "Lanes": [
        PanelSpec(
            title="Requests in which a lane starved",
            unit="percentunit",
            page="lanes",
            query=per_request("lane_starved_total", "lane"),
            legend="{{lane}}",
        ),
        PanelSpec(
            title="Drops",
            unit="cps",
            page="lanes",
            query=or_zero(rate("drops_total", RELEASE, "lane, reason")),
            legend="{{lane}}: {{reason}}",
        ),
        PanelSpec(
            title="Failed allocations",
            unit="percentunit",
            page="overview",
            query=or_zero(per_request("allocation_errors_total", "code")),
            legend="{{code}}",
        ),
    ],
    "Token error and reserves": [
        PanelSpec(
            title="Token error, 95th percentile (tokens)",
            unit="short",
            page="token_error",
            query=quantile(0.95, "token_error_tokens", ROUTE, "model, direction"),
            legend="{{model}}: {{direction}}",
        ),
        PanelSpec(
            title="Mean reserve use",
            unit="percentunit",
            page="reserves",
            query=ratio("reserve_use_ratio_sum", "reserve_use_ratio_count", RELEASE, "reserve"),
            legend="{{reserve}}",
        ),
        PanelSpec(
            title="Reserves that ran out",
            unit="cps",
            page="reserves",
            query=rate("reserve_exhausted_total", RELEASE, "reserve"),
            legend="{{reserve}}",
        ),
    ],
    "Cache": [
        PanelSpec(
            title="Token hit rate",
            unit="percentunit",
            page="cache",
            query=ratio("cache_read_tokens_total", "cacheable_input_tokens_total", ROUTE, "model"),
            legend="{{model}}",
        ),
        PanelSpec(
            title="Prefix hit rate",
            unit="percentunit",
            page="cache",
            query=ratio("prefix_hit_tokens_total", "prefix_sent_tokens_total", ROUTE, "model"),
            legend="{{model}}",
        ),
        PanelSpec(
            title="Mean stable prefix (tokens)",
            unit="short",
            page="cache",
            query=ratio("stable_prefix_tokens_sum", "stable_prefix_tokens_count", RELEASE, "policy_release"),
            legend="{{policy_release}}",
        ),
    ],
    "By release": [
        PanelSpec(
            title="Starved lanes a request, by release",
            unit="percentunit",
            page="rollout",
            query=ratio("lane_starved_total", "allocations_total", RELEASE, "policy_release"),
            legend="{{policy_release}}",
        ),
        PanelSpec(
            title="Failed allocations, by release",
            unit="percentunit",
            page="rollout",
            query=ratio("allocation_errors_total", "allocations_total", RELEASE, "policy_release"),
            legend="{{policy_release}}",
        ),
        PanelSpec(
            title="Provider errors, by release",
            unit="percentunit",
            page="rollout",
            query=error_share("policy_release"),
            legend="{{policy_release}}",
        ),
        PanelSpec(
            title="Token hit rate, by release",
            unit="percentunit",
            page="rollout",
            query=ratio("cache_read_tokens_total", "cacheable_input_tokens_total", ROUTE, "policy_release"),
            legend="{{policy_release}}",
        ),
        PanelSpec(
            title="Prefix hit rate, by release",
            unit="percentunit",
            page="rollout",
            query=ratio("prefix_hit_tokens_total", "prefix_sent_tokens_total", ROUTE, "policy_release"),
            legend="{{policy_release}}",
        ),
        PanelSpec(
            title="Dollars an hour, by release",
            unit="currencyUSD",
            page="rollout",
            query=per_hour("observed_release_cost_usd_total", OBSERVED, "service, policy_release"),
            legend="{{service}}: {{policy_release}}",
        ),
    ],
    "Requests and budgets": [
        PanelSpec(
            title="Mean capacity left (tokens)",
            unit="short",
            page="lanes",
            query=ratio("remaining_tokens_sum", "remaining_tokens_count", RELEASE, "policy_release"),
            legend="{{policy_release}}",
        ),
        PanelSpec(
            title="Allocation time, 99th percentile",
            unit="s",
            page="requests",
            query=quantile(0.99, "allocation_duration_seconds", RELEASE),
            legend="p99",
        ),
        PanelSpec(
            title="Budget holds",
            unit="cps",
            page="budgets",
            query=rate("budget_holds_total", JOB, "scope, outcome"),
            legend="{{scope}}: {{outcome}}",
        ),
        PanelSpec(
            title="Tenants blocked or past 80% of their limit",
            unit="short",
            page="budgets",
            query=f"max by (state) (lanescope_budget_tenants{{{JOB}}})",
            legend="{{state}}",
        ),
    ],
    "Proxy": [
        PanelSpec(
            title="Requests whose upstream was unreachable",
            unit="cps",
            page="overview",
            query=proxy_requests("unreachable"),
            legend="unreachable",
        ),
        PanelSpec(
            title="Calls that were not recorded",
            unit="cps",
            page="overview",
            query=proxy_requests("unrecorded"),
            legend="unrecorded",
        ),
        PanelSpec(
            title="Calls that went out unfitted",
            unit="cps",
            page="overview",
            query=proxy_requests("unfitted"),
            legend="unfitted",
        ),
    ],
    "Collector": [
        PanelSpec(
            title="Spans",
            unit="cps",
            page="overview",
            query=rate("collector_spans_total", "", "outcome"),
            legend="{{outcome}}",
        ),
        PanelSpec(
            title="Commit time, 99th percentile",
            unit="s",
            page="overview",
            query=quantile(0.99, "collector_commit_duration_seconds", ""),
            legend="p99",
        ),
        PanelSpec(
            title="Free disk",
            unit="bytes",
            page="overview",
            query="min(lanescope_collector_disk_free_bytes)",
            legend="free",
        ),
    ],
}


def link(title: str, page: str) -> dashboard.DashboardLink:
    """Return a link that opens a lanescope page on Grafana's current time range."""
    path = "" if page == "overview" else page
    url = f"${{lanescope:raw}}/{path}?from=${{__from}}&to=${{__to}}"
    return dashboard.DashboardLink(title).type(DashboardLinkType.LINK).url(url).target_blank(True)


def variable(name: str, query: str, *, many: bool = True) -> dashboard.QueryVariable:
    built = (
        dashboard.QueryVariable(name)
        .datasource(SOURCE)
        .query(query)
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
    )
    if many:
        return built.multi(True).include_all(True).all_value(".*")
    return built


def panel(spec: PanelSpec) -> timeseries.Panel:
    query = (
        prometheus.Dataquery()
        .expr(spec.query)
        .legend_format(spec.legend)
        .ref_id("A")
        .exemplar("_bucket" in spec.query)
    )
    built = timeseries.Panel().title(spec.title).unit(spec.unit).min(0).datasource(SOURCE).with_target(query)
    built.legend(
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(LegendDisplayMode.LIST)
        .placement(LegendPlacement.BOTTOM)
    )
    if spec.legend == "{{lane}}":
        for lane, colour in LANE_COLOURS.items():
            built.override_by_name(
                lane, [DynamicConfigValue("color", {"mode": "fixed", "fixedColor": colour})]
            )
    return built.span(8).height(8).links([link("Open in lanescope", spec.page)])


def build() -> str:
    board = (
        dashboard.Dashboard("lanescope")
        .uid("lanescope")
        .tags(["lanescope"])
        .refresh("1m")
        .time("now-6h", "now")
        .links([link("Findings", "overview")])
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        # One job at a time: an application and the collector report the same requests.
        .with_variable(variable("job", "label_values(lanescope_allocations_total, job)", many=False))
        .with_variable(
            variable("release", f"label_values(lanescope_allocations_total{{{JOB}}}, policy_release)")
        )
        .with_variable(variable("service", "label_values(lanescope_observed_calls_total, service)"))
        .with_variable(
            variable("model", 'label_values({__name__=~"lanescope_(observed_)?calls_total"}, model)')
        )
        .with_variable(dashboard.TextBoxVariable("lanescope").default_value("http://127.0.0.1:8501"))
    )
    for title, panels in ROWS.items():
        board.with_row(dashboard.Row(title))
        for spec in panels:
            board.with_panel(panel(spec))
    return json.dumps(board.build(), cls=JSONEncoder, indent=1)


if __name__ == "__main__":
    print(build())

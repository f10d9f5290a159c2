"""Prints the Grafana dashboard: python dashboard/grafana/generate.py > dashboard/grafana/dashboards/lanescope.json"""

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

from lanescope_dashboard.palette import LANE_COLOURS

SOURCE = DataSourceRef(type_val="prometheus", uid="${datasource}")
JOB = 'job=~"$job"'
RELEASE = f'{JOB}, policy_release=~"$release"'
ROUTE = f'{RELEASE}, model=~"$model"'


def rate(metric: str, where: str, by: str = "") -> str:
    return f"sum by ({by}) (rate(lanescope_{metric}{{{where}}}[$__rate_interval]))"


def ratio(top: str, bottom: str, where: str, by: str = "") -> str:
    return f"{rate(top, where, by)} / {rate(bottom, where, by)}"


def per_request(metric: str, by: str) -> str:
    return f"{rate(metric, RELEASE, by)} / scalar({rate('allocations_total', RELEASE)})"


def quantile(share: float, metric: str, where: str, by: str = "") -> str:
    return f"histogram_quantile({share}, {rate(metric + '_bucket', where, f'le, {by}' if by else 'le')})"


OBSERVED = 'service=~"$service", model=~"$model"'  # Only collectors have these, so no job is chosen.
EXACT = f'{ROUTE}, counting="exact"'
# Row: title, unit, the lanescope page behind it, query and legend.
ROWS = {
    "All calls: cost": [
        ("Dollars an hour", "currencyUSD", "cost", "3600 * " + rate("observed_cost_usd_total", OBSERVED, "service"), "{{service}}"),
        ("Input tokens a second", "short", "cost", rate("observed_input_tokens_total", OBSERVED, "service, model"), "{{service}}: {{model}}"),
        ("Calls that the dollars leave out", "cps", "cost", rate("observed_unpriced_calls_total", OBSERVED, "model"), "{{model}}"),
    ],
    "All calls: cache and overflow": [
        ("Input read from the cache", "percentunit", "cache", ratio("observed_cache_read_tokens_total", "observed_cacheable_input_tokens_total", OBSERVED, "service"), "{{service}}"),
        ("Dollars an hour lost to misses", "currencyUSD", "cache", "3600 * " + rate("observed_lost_usd_total", OBSERVED, "cause"), "{{cause}}"),
        ("Prompts refused as too long", "cps", "overview", rate("observed_calls_total", f'{OBSERVED}, outcome="context_overflow"', "service, model"), "{{service}}: {{model}}"),
    ],
    "Lanes": [
        ("Requests in which a lane starved", "percentunit", "lanes", per_request("lane_starved_total", "lane"), "{{lane}}"),
        ("Drops", "cps", "lanes", rate("drops_total", RELEASE, "lane, reason") + " > 0", "{{lane}}: {{reason}}"),
        ("Failed allocations", "percentunit", "overview", per_request("allocation_errors_total", "code") + " > 0", "{{code}}"),
    ],
    "Token error and reserves": [
        ("Token error, 95th percentile (tokens)", "short", "token_error", quantile(0.95, "token_error_tokens", EXACT, "model, direction"), "{{model}}: {{direction}}"),
        ("Mean reserve use", "percentunit", "reserves", ratio("reserve_use_ratio_sum", "reserve_use_ratio_count", RELEASE, "reserve"), "{{reserve}}"),
        ("Reserves that ran out", "cps", "reserves", rate("reserve_exhausted_total", RELEASE, "reserve"), "{{reserve}}"),
    ],
    "Cache": [
        ("Token hit rate", "percentunit", "cache", ratio("cache_read_tokens_total", "cacheable_input_tokens_total", ROUTE, "model"), "{{model}}"),
        ("Prefix hit rate", "percentunit", "cache", ratio("prefix_hit_tokens_total", "prefix_sent_tokens_total", ROUTE, "model"), "{{model}}"),
        ("Mean stable prefix (tokens)", "short", "cache", ratio("stable_prefix_tokens_sum", "stable_prefix_tokens_count", RELEASE, "policy_release"), "{{policy_release}}"),
    ],
    "Requests and budgets": [
        ("Mean capacity left (tokens)", "short", "lanes", ratio("remaining_tokens_sum", "remaining_tokens_count", RELEASE, "policy_release"), "{{policy_release}}"),
        ("Allocation time, 99th percentile", "s", "requests", quantile(0.99, "allocation_duration_seconds", RELEASE), "p99"),
        ("Budget holds", "cps", "budgets", rate("budget_holds_total", JOB, "scope, outcome"), "{{scope}}: {{outcome}}"),
    ],
    "Collector": [
        ("Spans", "cps", "overview", rate("collector_spans_total", "", "outcome"), "{{outcome}}"),
        ("Commit time, 99th percentile", "s", "overview", quantile(0.99, "collector_commit_duration_seconds", ""), "p99"),
        ("Free disk", "bytes", "overview", "min(lanescope_collector_disk_free_bytes)", "free"),
    ],
}  # fmt: skip


def link(title: str, page: str) -> dashboard.DashboardLink:
    url = f"${{lanescope:raw}}/{page.removeprefix('overview')}?from=${{__from}}&to=${{__to}}"
    return dashboard.DashboardLink(title).type(DashboardLinkType.LINK).url(url).target_blank(True)


def variable(name: str, query: str, *, many: bool = True) -> dashboard.QueryVariable:
    built = (
        dashboard.QueryVariable(name)
        .datasource(SOURCE)
        .query(query)
        .refresh(VariableRefresh.ON_TIME_RANGE_CHANGED)
    )
    return built.multi(True).include_all(True).all_value(".*") if many else built


def panel(title: str, unit: str, page: str, expression: str, legend: str) -> timeseries.Panel:
    query = (
        prometheus.Dataquery()
        .expr(expression)
        .legend_format(legend)
        .ref_id("A")
        .exemplar("_bucket" in expression)
    )
    built = timeseries.Panel().title(title).unit(unit).min(0).datasource(SOURCE).with_target(query)
    built.legend(
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(LegendDisplayMode.LIST)
        .placement(LegendPlacement.BOTTOM)
    )
    for lane, colour in LANE_COLOURS.items() if legend == "{{lane}}" else ():
        built.override_by_name(lane, [DynamicConfigValue("color", {"mode": "fixed", "fixedColor": colour})])
    return built.span(8).height(8).links([link("Open in lanescope", page)])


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
        for settings in panels:
            board.with_panel(panel(*settings))
    return json.dumps(board.build(), cls=JSONEncoder, indent=1)


if __name__ == "__main__":
    print(build())

# In each case the series is healthy for an hour and then goes wrong: the alert must be silent, then fire.
rule_files:
  - ../../dashboard/prometheus/rules.yml
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - { series: 'lanescope_allocations_total{job="a",policy_release="r"}', values: 0+100x100 }
      - { series: 'lanescope_calls_total{job="a",policy_release="r",model="m"}', values: 0+100x100 }
      - { series: 'lanescope_lane_starved_total{job="a",policy_release="r",lane="evidence"}', values: 0+2x60 170+50x39 }
      - { series: 'lanescope_allocation_errors_total{job="a",policy_release="r",code="required_lane_budget_exceeded"}', values: 0+0x90 1+0x9 }
      - { series: 'lanescope_input_tokens_total{job="a",model="m"}', values: 0+1000x100 }
      - { series: 'lanescope_cacheable_input_tokens_total{job="a",model="m"}', values: 0+1000x100 }
      - { series: 'lanescope_cache_read_tokens_total{job="a",model="m"}', values: 0+600x60 36100+100x39 }
      - { series: 'lanescope_token_error_tokens_sum{job="a",model="m",direction="under"}', values: 0+5x60 400+100x39 }
      - { series: 'lanescope_reserve_exhausted_total{job="a",policy_release="r",reserve="output"}', values: 0+1x60 80+20x39 }
      - { series: 'lanescope_reserve_exhausted_total{job="a",policy_release="r",reserve="protocol"}', values: 0+50x100 }
      - { series: 'lanescope_budget_holds_total{job="a",scope="run",outcome="settled"}', values: 0+100x100 }
      - { series: 'lanescope_budget_holds_total{job="a",scope="run",outcome="refused"}', values: 0+1x60 80+20x39 }
      - { series: 'lanescope_budget_tenants{job="a",state="blocked"}', values: 0+0x80 2+0x19 }
      - { series: 'lanescope_budget_tenants{job="a",state="near_limit"}', values: 0+0x60 3+0x39 }
      - { series: 'lanescope_collector_commit_failures_total{job="lanescope-collector",instance="c"}', values: 0+0x60 1+1x39 }
    promql_expr_test:
      - expr: ALERTS
        eval_time: 59m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 95m
        exp_samples:
          - { labels: '{alertname="LanescopeLaneStarved"}', value: 1 }
          - { labels: '{alertname="LanescopeRequiredOverflow"}', value: 1 }
          - { labels: '{alertname="LanescopeTokenError"}', value: 1 }
          - { labels: '{alertname="LanescopeCacheHitsFalling"}', value: 1 }
          - { labels: '{alertname="LanescopeReserveExhausted"}', value: 1 }
          - { labels: '{alertname="LanescopeBudgetExhausted"}', value: 1 }
          - { labels: '{alertname="LanescopeTenantsBlocked"}', value: 1 }
          - { labels: '{alertname="LanescopeTenantsNearLimit"}', value: 1 }
          - { labels: '{alertname="LanescopeCollectorFailing"}', value: 1 }
  # The service `steady` spends much but evenly, `small` triples next to nothing, and `new` overflows on its first call.
  - interval: 1m
    input_series:
      - { series: 'lanescope_observed_cost_usd_total{job="c",service="loop"}', values: 0+0.1x300 30.5+0.5x99 }
      - { series: 'lanescope_observed_cost_usd_total{job="c",service="steady"}', values: 0+3x400 }
      - { series: 'lanescope_observed_cost_usd_total{job="c",service="small"}', values: 0+0.001x300 0.305+0.005x99 }
      - { series: 'lanescope_observed_calls_total{job="c",service="loop",outcome="context_overflow"}', values: 0+0x360 1+0x39 }
      - { series: 'lanescope_observed_calls_total{job="c",service="new",outcome="context_overflow"}', values: _x361 1+0x39 }
    promql_expr_test:
      - expr: ALERTS
        eval_time: 299m
        exp_samples: []
      - expr: count by (alertname, service) (ALERTS{alertstate="firing"})
        eval_time: 365m
        exp_samples:
          - { labels: '{alertname="LanescopeCostRising",service="loop"}', value: 1 }
          - { labels: '{alertname="LanescopeProviderOverflow",service="loop"}', value: 1 }
          - { labels: '{alertname="LanescopeProviderOverflow",service="new"}', value: 1 }
      - expr: ALERTS{alertname="LanescopeProviderOverflow"}
        eval_time: 380m
        exp_samples: []
  - interval: 1m
    input_series:
      - { series: 'lanescope_proxy_requests_total{job="p",outcome="recorded"}', values: 0+1000x100 }
      - { series: 'lanescope_proxy_requests_total{job="p",outcome="unreachable"}', values: 0+1x60 160+100x39 }
      - { series: 'lanescope_proxy_requests_total{job="p",outcome="unfitted"}', values: 0+1x60 160+100x39 }
      - { series: 'lanescope_proxy_requests_total{job="p",outcome="unrecorded"}', values: 0+0x90 1+0x9 }
    promql_expr_test:
      - expr: ALERTS
        eval_time: 59m
        exp_samples: []
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 95m
        exp_samples:
          - { labels: '{alertname="LanescopeUpstreamUnreachable"}', value: 1 }
          - { labels: '{alertname="LanescopeCallsUnrecorded"}', value: 1 }
          - { labels: '{alertname="LanescopeRequestsUnfitted"}', value: 1 }
  # After an hour, `bad` fails six times as often as the live arm. `even` fails as often, and `rare` only a few times.
  - interval: 1m
    input_series:
      - { series: 'lanescope_rollout_requests_total{job="a",candidate_release="bad",arm="live"}', values: 0+900x100 }
      - { series: 'lanescope_rollout_failures_total{job="a",candidate_release="bad",arm="live"}', values: 0+9x100 }
      - { series: 'lanescope_rollout_requests_total{job="a",candidate_release="bad",arm="candidate"}', values: 0+100x100 }
      - { series: 'lanescope_rollout_failures_total{job="a",candidate_release="bad",arm="candidate"}', values: 0+1x60 66+6x39 }
      - { series: 'lanescope_rollout_requests_total{job="a",candidate_release="even",arm="live"}', values: 0+900x100 }
      - { series: 'lanescope_rollout_failures_total{job="a",candidate_release="even",arm="live"}', values: 0+90x100 }
      - { series: 'lanescope_rollout_requests_total{job="a",candidate_release="even",arm="candidate"}', values: 0+100x100 }
      - { series: 'lanescope_rollout_failures_total{job="a",candidate_release="even",arm="candidate"}', values: 0+10x100 }
      - { series: 'lanescope_rollout_requests_total{job="a",candidate_release="rare",arm="live"}', values: 0+90x100 }
      - { series: 'lanescope_rollout_failures_total{job="a",candidate_release="rare",arm="live"}', values: 0+0x100 }
      - { series: 'lanescope_rollout_requests_total{job="a",candidate_release="rare",arm="candidate"}', values: 0+1x100 }
      - { series: 'lanescope_rollout_failures_total{job="a",candidate_release="rare",arm="candidate"}', values: 0+0x80 2+0x19 }
      - { series: 'lanescope_reload_errors_total{job="a"}', values: 0+0x90 1+0x9 }
    promql_expr_test:
      - expr: ALERTS
        eval_time: 59m
        exp_samples: []
      - expr: count by (alertname, candidate_release) (ALERTS{alertstate="firing"})
        eval_time: 95m
        exp_samples:
          - { labels: '{alertname="LanescopeCandidateFailing",candidate_release="bad"}', value: 1 }
          - { labels: '{alertname="LanescopeEditNotTakenUp"}', value: 1 }

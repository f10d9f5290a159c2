# Every rule keeps the job label, so a request that both an application and the collector report is not added twice.
groups:
  - name: lanescope-recording
    rules:
      - record: job_release:lanescope_allocations:rate10m
        expr: sum by (job, policy_release) (rate(lanescope_allocations_total[10m]))
      - record: job_release:lanescope_calls:rate10m
        expr: sum by (job, policy_release) (rate(lanescope_calls_total[10m]))
      - record: job_release_lane:lanescope_starved:ratio10m
        expr: |
          sum by (job, policy_release, lane) (rate(lanescope_lane_starved_total[10m]))
          / on (job, policy_release) group_left job_release:lanescope_allocations:rate10m
      - record: job_model:lanescope_token_undercount:ratio10m
        expr: |
          sum by (job, model) (rate(lanescope_token_error_tokens_sum{direction="under"}[10m]))
          / sum by (job, model) (rate(lanescope_input_tokens_total[10m]))
      - record: job_model:lanescope_cache_hits:ratio10m
        expr: |
          sum by (job, model) (rate(lanescope_cache_read_tokens_total[10m]))
          / (sum by (job, model) (rate(lanescope_cacheable_input_tokens_total[10m])) > 0)
      - record: job_release_reserve:lanescope_exhausted:ratio10m
        expr: |
          sum by (job, policy_release, reserve) (rate(lanescope_reserve_exhausted_total[10m]))
          / on (job, policy_release) group_left job_release:lanescope_calls:rate10m
      - record: job_candidate_arm:lanescope_failures:ratio30m
        expr: |
          sum by (job, candidate_release, arm) (rate(lanescope_rollout_failures_total[30m]))
          / sum by (job, candidate_release, arm) (rate(lanescope_rollout_requests_total[30m]))
      - record: job_service:lanescope_cost_usd:increase1h
        expr: sum by (job, service) (increase(lanescope_observed_cost_usd_total[1h]))

  - name: lanescope-alerts
    rules:
      - alert: LanescopeLaneStarved
        expr: |
          job_release_lane:lanescope_starved:ratio10m > 0.1
          and on (job, policy_release) job_release:lanescope_allocations:rate10m > 20 / 600
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The {{ $labels.lane }} lane starves in over 10% of requests.
          runbook: Run `lanescope doctor --since 1h`. Rule out duplicates and oversized items before enlarging the lane, and test the change with `lanescope replay`.
      - alert: LanescopeRequiredOverflow
        expr: sum by (job, policy_release) (increase(lanescope_allocation_errors_total{code=~"required_.*|preflight_failed"}[10m])) > 0
        labels: { severity: critical }
        annotations:
          summary: Requests under {{ $labels.policy_release }} fail before the model is called.
          runbook: Run `lanescope doctor --since 1h` for the candidate and its shortfall. Roll back a new policy, shorten the item, or raise its limit.
      - alert: LanescopeTokenError
        expr: job_model:lanescope_token_undercount:ratio10m > 0.03
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} counts over 3% more input than was predicted."
          runbook: Run `lanescope token-error --since 1h`. For an offset, raise reserves.protocol by it. For a slope, change the counter.
      - alert: LanescopeCacheHitsFalling
        expr: |
          job_model:lanescope_cache_hits:ratio10m < 0.5 * avg_over_time(job_model:lanescope_cache_hits:ratio10m[6h] offset 30m)
          and avg_over_time(job_model:lanescope_cache_hits:ratio10m[6h] offset 30m) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The cache hit rate of {{ $labels.model }} has halved.
          runbook: Run `lanescope sql cache_misses_by_cause`. If it blames a stable item, look at what the last deploy changed in it. If the cause is unexplained, look at the provider.
      - alert: LanescopeReserveExhausted
        expr: |
          job_release_reserve:lanescope_exhausted:ratio10m{reserve!="protocol"} > 0.05
          and on (job, policy_release) job_release:lanescope_calls:rate10m > 20 / 600
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The {{ $labels.reserve }} reserve runs out in over 5% of calls.
          runbook: Run `lanescope reserves --since 1h` for a size. Cut answers show only a lower bound, so look again after raising it.
      - alert: LanescopeBudgetExhausted
        expr: sum by (job, scope) (rate(lanescope_budget_holds_total{outcome="refused"}[10m])) / sum by (job, scope) (rate(lanescope_budget_holds_total[10m])) > 0.02
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over 2% of calls are refused by a {{ $labels.scope }} budget.
          runbook: Open the Budgets page to see whose. Raise a tenant's limit with `lanescope budget set`; for a run, look for a loop.
      - alert: LanescopeTenantsBlocked
        # Several processes can see one tenant, so their counts are not added.
        expr: max by (job) (lanescope_budget_tenants{state="blocked"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Tenants that are out of budget: at least {{ $value }}."
          runbook: Run `lanescope doctor --since 1h` for their names, and `lanescope cost --tenant NAME` for what they spent on. Raise a limit with `lanescope budget set`.
      - alert: LanescopeTenantsNearLimit
        expr: max by (job) (lanescope_budget_tenants{state="near_limit"}) > 0
        for: 5m
        labels: { severity: info }
        annotations:
          summary: "Tenants that have spent over 80% of their limit: at least {{ $value }}."
          runbook: Run `lanescope doctor --since 1h` for their names. Raise a limit with `lanescope budget set` before their calls are refused.
      - alert: LanescopeCostRising
        expr: |
          job_service:lanescope_cost_usd:increase1h > 2 * max_over_time(job_service:lanescope_cost_usd:increase1h[1d] offset 2h)
          and job_service:lanescope_cost_usd:increase1h > 5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.service }} has spent over $5 in an hour, and twice as much as in its most expensive hour of the past day."
          runbook: Run `lanescope cost --by conversation --since 1h` to look for a loop, then `--by tool`. If calls have not grown, run `lanescope doctor --since 1h` for a cache that stopped hitting.
      - alert: LanescopeProviderOverflow
        # The second half catches a series whose very first sample already counts an overflow.
        expr: |
          sum by (job, service, model) (increase(lanescope_observed_calls_total{outcome="context_overflow"}[10m])) > 0
          or sum by (job, service, model) (
            lanescope_observed_calls_total{outcome="context_overflow"}
            unless last_over_time(lanescope_observed_calls_total{outcome="context_overflow"}[1d] offset 10m)
          ) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} refuses prompts of {{ $labels.service }} as too long."
          runbook: Run `lanescope doctor --since 1h`, and open the conversation to see what filled it. Compact sooner, or cap the size of tool results.
      - alert: LanescopeUpstreamUnreachable
        expr: sum by (job) (rate(lanescope_proxy_requests_total{outcome="unreachable"}[5m])) / sum by (job) (rate(lanescope_proxy_requests_total[5m])) > 0.02
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The proxy cannot reach its upstream for over 2% of requests.
          runbook: Clients get a 502 that names the upstream and the error. Check --openai and --anthropic, the network, and any forward proxy.
      - alert: LanescopeCallsUnrecorded
        expr: sum by (job) (increase(lanescope_proxy_requests_total{outcome="unrecorded"}[10m])) > 0
        labels: { severity: warning }
        annotations:
          summary: The proxy relays calls without recording them, so costs are incomplete.
          runbook: More requests wait to be read than it can hold. Give the proxy more CPU, or run several.
      - alert: LanescopeRequestsUnfitted
        expr: sum by (job) (rate(lanescope_proxy_requests_total{outcome="unfitted"}[10m])) / sum by (job) (rate(lanescope_proxy_requests_total{outcome=~"recorded|unfitted"}[10m])) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over 1% of calls go out without the policy that the proxy should enforce.
          runbook: Run `lanescope doctor --since 1h` for the cause. Most often the tools or the task are too large for their lane.
      - alert: LanescopeCandidateFailing
        # It needs 10 failures, so that a few among a small share of the traffic are not taken for a trend.
        expr: |
          job_candidate_arm:lanescope_failures:ratio30m{arm="candidate"}
            > ignoring (arm) 2 * job_candidate_arm:lanescope_failures:ratio30m{arm="live"} + 0.01
          and sum by (job, candidate_release) (increase(lanescope_rollout_failures_total{arm="candidate"}[30m])) >= 10
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Requests fail over twice as often under the candidate {{ $labels.candidate_release }} as in the live arm.
          runbook: Run `lanescope rollout stop` to withdraw it, and `lanescope doctor --since 1h` for the cause.
      - alert: LanescopeEditNotTakenUp
        expr: sum by (job) (increase(lanescope_reload_errors_total[30m])) > 0
        labels: { severity: warning }
        annotations:
          summary: A rollout or policy file was broken by an edit, so the last good state stayed in force.
          runbook: The process's log names the file and the fault. Correct it before a restart, which would fail.
      - alert: LanescopeCollectorFailing
        expr: |
          up{job="lanescope-collector"} == 0
          or rate(lanescope_collector_commit_failures_total[5m]) > 0
          or rate(lanescope_collector_requests_total{outcome="unavailable"}[5m]) > 0
          or lanescope_collector_disk_free_bytes < 2^30
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: The collector at {{ $labels.instance }} is down, refusing spans or short of disk.
          runbook: Exporters drop a batch after 10 s, so traces are being lost; applications are unaffected. Read its log and /healthz. For space, run `lanescope store prune --before 30d --now`.

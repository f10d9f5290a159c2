-- Every figure is a ratio, sum(a) / sum(b), with one a and one b for each conversation. The sums of squares give its interval.
-- A subagent's calls belong to the conversation that started it, and a request with no conversation stands alone.
WITH shown_calls AS (
    SELECT * FROM calls WHERE $calls AND allocation_id IS NOT NULL AND shadow = $shadow AND $policies
),
by_request AS (
    SELECT
        service, policy_release,
        CAST(count(*) AS DOUBLE) AS requests,
        CAST(count(error) AS DOUBLE) AS failures,
        CAST(count(*) - count(error) AS DOUBLE) AS fitted,
        sum(CASE WHEN error IS NULL THEN CAST(starved AS DOUBLE) END) AS starved,
        sum(CASE WHEN error IS NULL THEN CAST(dropped_candidates AS DOUBLE) END) AS dropped_candidates,
        sum(CAST(selected_tokens AS DOUBLE)) AS selected_tokens,
        sum(CAST(stranded_tokens AS DOUBLE)) AS stranded_tokens
    FROM (SELECT * FROM allocations WHERE $requests AND $policies) AS a
    LEFT JOIN (
        SELECT service AS family_service, conversation AS child, max(parent_conversation) AS parent
        FROM shown_calls
        WHERE parent_conversation IS NOT NULL
        GROUP BY 1, 2
    ) AS f ON f.family_service = a.service AND f.child = a.conversation
    GROUP BY service, policy_release, coalesce(arm_unit, parent, conversation, allocation_id)
),
unit_calls AS (
    SELECT *, coalesce(arm_unit, parent_conversation, conversation, call_id) AS unit FROM shown_calls
),
by_call AS (
    SELECT
        service, policy_release,
        CAST(count(*) FILTER (WHERE server_pass IS NULL) AS DOUBLE) AS calls,
        CAST(count(*) FILTER (WHERE error <> 'cancelled') AS DOUBLE) AS errors,
        sum(CASE WHEN server_pass IS NULL THEN duration_ns / 1e6 END) AS latency_ms,
        sum(CASE WHEN NOT estimated THEN CAST(token_error AS DOUBLE) END) AS token_error,
        CAST(count(token_error) FILTER (WHERE NOT estimated) AS DOUBLE) AS predicted,
        sum(CAST(cache_read_tokens AS DOUBLE)) AS read_tokens,
        sum(CASE WHEN cache_read_tokens IS NOT NULL THEN CAST(input_tokens AS DOUBLE) END) AS cacheable_tokens,
        sum(CAST(prefix_hit_tokens AS DOUBLE)) AS prefix_hit_tokens,
        sum(CASE WHEN prefix_hit_tokens IS NOT NULL THEN CAST(stable_prefix_tokens AS DOUBLE) END) AS prefix_tokens,
        sum(output_use) AS output_use,
        CAST(count(output_use) AS DOUBLE) AS capped,
        sum(CAST(output_truncated AS DOUBLE)) AS truncated,
        CAST(count(output_truncated) AS DOUBLE) AS answers,
        sum(cost_usd) AS cost_usd,
        CAST(count(cost_usd) AS DOUBLE) AS priced
    FROM unit_calls
    GROUP BY service, policy_release, unit
),
measurements AS (
    SELECT
        service, policy_release,
        unnest(['failure_rate', 'starved_rate', 'dropped_candidates', 'selected_tokens', 'stranded_tokens']) AS figure,
        unnest([failures, starved, dropped_candidates, selected_tokens, stranded_tokens]) AS a,
        unnest([requests, fitted, fitted, fitted, fitted]) AS b
    FROM by_request
    UNION ALL
    SELECT
        service, policy_release,
        unnest([
            'provider_error_rate', 'latency_ms', 'token_error', 'token_hit_rate', 'prefix_hit_rate', 'output_use',
            'truncated_rate', 'cost_usd', 'calls_per_conversation', 'cost_per_conversation_usd'
        ]) AS figure,
        unnest([errors, latency_ms, token_error, read_tokens, prefix_hit_tokens, output_use, truncated, cost_usd, calls, cost_usd]) AS a,
        unnest([calls, calls, predicted, cacheable_tokens, prefix_tokens, capped, answers, priced, 1e0, 1e0]) AS b
    FROM by_call
    UNION ALL
    SELECT c.service, c.policy_release, 'score:' || s.name, avg(s.score), 1e0
    FROM scores AS s
    JOIN unit_calls AS c ON c.call_id = s.call_id
    GROUP BY c.service, c.policy_release, c.unit, s.name
)
SELECT
    service, figure, policy_release, count(*) AS n,
    sum(a) AS a, sum(b) AS b, sum(a * a) AS aa, sum(a * b) AS ab, sum(b * b) AS bb
FROM measurements
WHERE a IS NOT NULL AND b > 0
GROUP BY 1, 2, 3

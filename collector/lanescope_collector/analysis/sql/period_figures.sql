-- The sums of release_figures.sql, for any calls. A conversation and its subagents belong where their first call does.
WITH unit_calls AS (
    SELECT *, coalesce(session, conversation, trace_id || call_id) AS unit
    FROM calls
    LEFT JOIN _sessions ON session_service = service AND subagent = conversation
    WHERE $calls
),
by_unit AS (
    SELECT
        service, unit, min_by($label, start_ns) AS label, min(start_ns) AS first_ns,
        CAST(count(*) FILTER (WHERE server_pass IS NULL) AS DOUBLE) AS calls,
        CAST(count(*) FILTER (WHERE error <> 'cancelled') AS DOUBLE) AS errors,
        sum(CASE WHEN server_pass IS NULL THEN duration_ns / 1e6 END) AS latency_ms,
        sum(CAST(input_tokens AS DOUBLE)) AS input_tokens,
        CAST(count(input_tokens) AS DOUBLE) AS counted,
        sum(CAST(cache_read_tokens AS DOUBLE)) AS read_tokens,
        sum(CASE WHEN cache_read_tokens IS NOT NULL THEN CAST(input_tokens AS DOUBLE) END) AS cacheable_tokens,
        sum(CAST(output_truncated AS DOUBLE)) AS truncated,
        CAST(count(output_truncated) AS DOUBLE) AS answers,
        CAST(count(*) FILTER (WHERE compacted) AS DOUBLE) AS compactions,
        sum(cost_usd) AS cost_usd,
        CAST(count(cost_usd) AS DOUBLE) AS priced
    FROM unit_calls
    GROUP BY service, unit
),
measurements AS (
    SELECT
        service, label, first_ns,
        unnest([
            'provider_error_rate', 'latency_ms', 'input_tokens', 'token_hit_rate', 'truncated_rate', 'cost_usd',
            'calls_per_conversation', 'cost_per_conversation_usd', 'compactions_per_conversation'
        ]) AS figure,
        unnest([errors, latency_ms, input_tokens, read_tokens, truncated, cost_usd, calls, cost_usd, compactions]) AS a,
        unnest([calls, calls, counted, cacheable_tokens, answers, priced, 1e0, 1e0, 1e0]) AS b
    FROM by_unit
    UNION ALL
    SELECT u.service, u.label, u.first_ns, 'score:' || s.name, avg(s.score), 1e0
    FROM scores AS s
    JOIN unit_calls AS c ON c.call_id = s.call_id
    JOIN by_unit AS u ON u.service = c.service AND u.unit = c.unit
    GROUP BY u.service, u.label, u.first_ns, u.unit, s.name
)
SELECT
    service, figure, label, min(first_ns) AS first_ns, count(*) AS n,
    sum(a) AS a, sum(b) AS b, sum(a * a) AS aa, sum(a * b) AS ab, sum(b * b) AS bb
FROM measurements
WHERE a IS NOT NULL AND b > 0 AND label IS NOT NULL
GROUP BY 1, 2, 3
ORDER BY first_ns

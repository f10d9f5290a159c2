-- A chunk of calls with their candidates, after the earlier calls that they may be compared with.
-- Only the embedded DuckDB runs this.
WITH earlier AS NOT MATERIALIZED (
    SELECT span_id AS call_id, allocation_id, start_ns, service, provider, model, conversation, settings_sha256
    FROM _spans
    WHERE kind = 'call' AND time >= $horizon AND time < $first AND (error IS NULL OR input_tokens IS NOT NULL)
),
wanted AS (
    (SELECT start_ns FROM earlier ORDER BY start_ns DESC LIMIT $memory)
    UNION ALL SELECT max(start_ns) FROM earlier GROUP BY service, provider, model
    UNION ALL SELECT max(start_ns) FROM earlier
        WHERE conversation IN (SELECT conversation FROM _spans WHERE kind = 'call' AND time BETWEEN $first AND $last)
        GROUP BY service, provider, model, conversation
),
picked AS MATERIALIZED (
    SELECT
        trace_id, call_id, allocation_id, start_ns, service, policy_release, provider, model, conversation,
        settings_sha256, input_tokens, cache_read_tokens, simulated,
        provider_miss_reason AS provider_reason,
        input_price - cache_read_price AS saving_per_million
    FROM calls
    WHERE time BETWEEN $first AND $last AND dialect = 'lanescope' AND (error IS NULL OR input_tokens IS NOT NULL)
    UNION ALL BY NAME
    SELECT * FROM earlier WHERE start_ns IN (SELECT start_ns FROM wanted)
)
SELECT
    p.*,
    a.candidate_id AS ids, a.candidate_reason AS reasons, a.candidate_form AS forms, a.candidate_lane AS lanes,
    a.candidate_stable AS stable, a.candidate_required AS required, a.candidate_tokens AS tokens,
    list_transform(list_zip(a.candidate_id, a.candidate_content), lambda item: hash(item)) AS items
FROM picked AS p
JOIN _spans AS a ON a.span_id = p.allocation_id
WHERE a.kind = 'allocation' AND a.policy IS NOT NULL
    AND a.time BETWEEN (SELECT to_timestamp(min(start_ns) // 1000000000 - 3600) FROM picked) AND $last
ORDER BY p.start_ns, p.call_id

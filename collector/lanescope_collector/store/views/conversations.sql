-- One row for each conversation. `time` is that of its first call. A subagent is a conversation of its own, with a `parent_conversation`.
-- `cost_usd` covers only the `priced_calls`, and `lost_usd` is the part of it that cache misses cost.
SELECT c.*, m.lost_usd
FROM (
    SELECT
        conversation, service, min(time) AS time, max(time) AS last_time,
        max(parent_conversation) AS parent_conversation, max(task) AS task, max(agent) AS agent,
        max_by(model, start_ns) AS model,
        count(*) AS calls, count(cost_usd) AS priced_calls, count(*) FILTER (WHERE compacted) AS compactions,
        max(input_tokens) FILTER (WHERE server_pass IS NULL) AS peak_input_tokens,
        CAST(sum(input_tokens) AS BIGINT) AS input_tokens,
        CAST(sum(cache_read_tokens) AS BIGINT) AS cache_read_tokens,
        CAST(sum(output_tokens) AS BIGINT) AS output_tokens,
        sum(cost_usd) AS cost_usd, bool_or(simulated) AS simulated, max(tenant) AS tenant
    FROM calls
    WHERE conversation IS NOT NULL
    GROUP BY conversation, service
) AS c
LEFT JOIN (SELECT conversation, service, sum(lost_usd) AS lost_usd FROM cache_reuse GROUP BY conversation, service) AS m
    ON m.conversation = c.conversation AND m.service = c.service

-- What the calls of file tools and their results cost, by the file. One tool call stands for each, so that its log can name it.
SELECT
    max_by(conversation, time) AS conversation, max_by(tool_call_id, time) AS tool_call_id,
    count(DISTINCT tool_call_id) AS uses, CAST(sum(sent_tokens) AS BIGINT) AS input_tokens, sum(cost_usd) AS cost_usd
FROM (SELECT conversation, service, first_time AS time, last_time, tool, tool_call_id, target, sent_tokens, cost_usd FROM _items) AS held
WHERE $condition AND target IS NOT NULL AND tool_call_id IS NOT NULL AND lower(tool) IN ($tools)
GROUP BY target
ORDER BY cost_usd DESC NULLS LAST, input_tokens DESC, 2
LIMIT $limit

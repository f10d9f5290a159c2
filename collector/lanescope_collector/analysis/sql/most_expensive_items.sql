SELECT conversation, service, time, kind, tool, tool_call_id, tokens, calls, sent_tokens, cost_usd
FROM (SELECT conversation, service, first_time AS time, last_time, kind, tool, tool_call_id, digest, tokens, calls, sent_tokens, cost_usd FROM _items) AS held
WHERE $condition
ORDER BY cost_usd DESC NULLS LAST, sent_tokens DESC, conversation, digest
LIMIT $limit

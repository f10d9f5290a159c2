SELECT DISTINCT conversation, tool_call_id, target
FROM _items
WHERE time >= $since AND first_time <= $until AND kind = 'tool_call' AND target IS NOT NULL AND service IN ($services)

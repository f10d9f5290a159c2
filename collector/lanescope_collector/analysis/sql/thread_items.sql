SELECT kind, tool, tool_call_id, digest, tokens, first_time, last_time
FROM _items
WHERE thread = $thread AND first_time <= $at
ORDER BY first_time, tool_call_id NULLS FIRST, kind

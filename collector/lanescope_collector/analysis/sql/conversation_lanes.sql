SELECT allocation_id AS id, start_ns, lane, offered_tokens, selected_tokens
FROM lane_usage
WHERE time BETWEEN $first AND $last AND allocation_id IN ($ids) AND offered_tokens > 0
ORDER BY start_ns, lane

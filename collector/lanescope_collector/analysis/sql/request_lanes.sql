SELECT lane, max_tokens, candidates, offered_tokens, selected_tokens, stranded_tokens, starved
FROM _lane_usage
WHERE $condition
ORDER BY lane

-- The latest call of each conversation that has this id or, from eight characters, begins with it. An exact id comes first.
SELECT coalesce(max_by(allocation_id, start_ns), max_by(call_id, start_ns)) AS id, max(time) AS time, max(start_ns) AS start_ns, service,
    CASE WHEN max_by(allocation_id, start_ns) IS NULL THEN 'model_call' ELSE 'allocation' END AS kind
FROM calls
WHERE server_pass IS NULL
    AND (conversation = $id OR (length($id) >= 8 AND starts_with(conversation, $id) AND parent_conversation IS NULL))
GROUP BY service, conversation
ORDER BY conversation <> $id, 3 DESC
LIMIT 200

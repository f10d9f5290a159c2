-- The latest call of each conversation that has held this tool call.
SELECT coalesce(max_by(allocation_id, start_ns), max_by(call_id, start_ns)) AS id, max(time) AS time, max(start_ns) AS start_ns,
    max(service) AS service,
    CASE WHEN max_by(allocation_id, start_ns) IS NULL THEN 'model_call' ELSE 'allocation' END AS kind
FROM _calls
WHERE thread IN (SELECT thread FROM _items WHERE tool_call_id = $id)
GROUP BY thread
ORDER BY 3 DESC
LIMIT 200

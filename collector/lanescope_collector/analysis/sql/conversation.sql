SELECT allocation_id AS id, time, start_ns
FROM allocations
WHERE conversation = $conversation AND service = $service AND NOT superseded AND $condition
ORDER BY start_ns DESC, id
LIMIT $limit

SELECT policy FROM allocations WHERE $requests AND replayable ORDER BY start_ns DESC, allocation_id LIMIT 1

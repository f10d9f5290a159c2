SELECT time, outcome, unit, budget, available, held, used, available - coalesce(used, 0) AS balance, allocation_id
FROM spend
WHERE scope = 'run' AND account = $run
ORDER BY start_ns
LIMIT 5000

SELECT time, outcome, unit, budget, held, used, spent, estimated, allocation_id, count(*) OVER () AS found
FROM spend
WHERE scope = 'run' AND account = $run
ORDER BY start_ns
LIMIT 5000

-- The steps of one run, in the order in which they were charged. With no start given, it is the latest run with the id.
WITH steps AS (
    SELECT *, coalesce(run_started_ns, 0) AS run FROM spend WHERE scope = 'run' AND account = $run
)
SELECT time, outcome, unit, budget, held, used, spent, estimated, allocation_id, count(*) OVER () AS found
FROM steps
WHERE run = coalesce($started_ns, (SELECT max(run) FROM steps))
ORDER BY spent, start_ns
LIMIT 5000

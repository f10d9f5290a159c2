-- Reads only rows near its range.
-- For each candidate of a conversation, the request from which it has been cleared or dropped without a break.
WITH requests AS (
    SELECT allocation_id, time, row_number() OVER (ORDER BY start_ns, allocation_id) AS number
    FROM allocations
    WHERE service = $service AND conversation = $conversation AND NOT superseded AND shadow = $shadow
        AND start_ns <= $start_ns
),
fates AS (
    SELECT d.candidate_id, r.number, r.time, d.reason IS NOT NULL AS dropped, d.form > 0 AS smaller,
        max(CASE WHEN d.reason IS NULL THEN r.number END) OVER (PARTITION BY d.candidate_id) AS last_sent,
        max(CASE WHEN d.reason IS NULL AND d.form = 0 THEN r.number END) OVER (PARTITION BY d.candidate_id) AS last_whole
    FROM (SELECT * FROM decisions WHERE service = $service AND time BETWEEN $first AND $last) AS d
    JOIN requests AS r ON r.allocation_id = d.allocation_id
)
SELECT candidate_id, dropped, min(number) AS number, min(time) AS time
FROM fates
WHERE CASE WHEN dropped THEN number > coalesce(last_sent, 0) ELSE smaller AND number > coalesce(last_whole, 0) END
GROUP BY 1, 2

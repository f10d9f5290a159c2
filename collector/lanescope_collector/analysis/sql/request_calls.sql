-- Reads only rows near its range.
SELECT c.*, r.reusable_tokens, r.lost_tokens, r.cause AS miss_cause, r.candidate_id AS miss_candidate
FROM (SELECT * FROM calls WHERE time BETWEEN $first AND $last AND coalesce(allocation_id, call_id) = $id) AS c
LEFT JOIN (SELECT * FROM cache_reuse WHERE time BETWEEN $first AND $last) AS r ON r.call_id = c.call_id
ORDER BY c.start_ns

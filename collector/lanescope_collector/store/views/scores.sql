-- The latest score of each name that the application gave a call. Time and trace are the call's.
SELECT c.span_id AS call_id, c.allocation_id, c.trace_id, c.time, c.start_ns, c.service, c.policy_release, c.model,
    s.name, s.score, c.simulated, c.tenant, c.task
FROM (
    SELECT call_id, score_name AS name, max_by(score, start_ns) AS score
    FROM _spans
    WHERE kind = 'score' AND score IS NOT NULL
    GROUP BY call_id, score_name
) AS s
JOIN _spans AS c ON c.span_id = s.call_id
WHERE c.kind = 'call'

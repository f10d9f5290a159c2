-- The mean of each score in each conversation of a rollout.
SELECT c.service, coalesce(c.arm_unit, c.allocation_id, c.call_id) AS unit, s.name, avg(s.score) AS score
FROM (SELECT * FROM calls WHERE $calls AND rollout_id = $rollout_id AND arm_share > 0 AND arm_share < 1) AS c
JOIN scores AS s ON s.call_id = c.call_id
GROUP BY 1, 2, 3

-- A refused call's likely cost is its input, plus the mean output of the holds that did settle.
SELECT
    r.time, r.scope, r.account, r.unit, r.available, r.held AS needed,
    r.held - r.held_output + t.output AS likely,
    r.held - r.held_output + t.output <= r.available AS would_fit,
    r.allocation_id, count(*) OVER () AS found
FROM (SELECT * FROM spend WHERE $calls AND outcome = 'refused') AS r
LEFT JOIN (
    SELECT service, model, unit, avg(greatest(0, used - (held - held_output))) AS output
    FROM spend
    WHERE outcome = 'settled' AND used > 0 AND held_output IS NOT NULL
    GROUP BY service, model, unit
) AS t ON t.service = r.service AND t.model = r.model AND t.unit = r.unit
ORDER BY r.start_ns DESC
LIMIT 500

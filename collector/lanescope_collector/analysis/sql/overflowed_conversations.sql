-- Reads only rows near its range.
-- A refused call is free. What is at stake is the work that led up to it.
SELECT count(*) AS conversations, sum(cost_usd) AS cost_usd
FROM (
    SELECT sum(cost_usd) AS cost_usd
    FROM calls
    WHERE $calls AND conversation IS NOT NULL
    GROUP BY conversation
    HAVING bool_or(model = $model AND error = 'context_overflow')
) AS overflowed

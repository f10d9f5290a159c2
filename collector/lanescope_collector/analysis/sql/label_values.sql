-- The most frequent values of a label, such as the tenant, among those that meet a condition.
SELECT $label AS name
FROM _spans
WHERE $label IS NOT NULL AND $condition
GROUP BY 1
ORDER BY count(*) DESC, 1
LIMIT 1000

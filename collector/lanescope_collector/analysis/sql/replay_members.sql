-- Reads only rows near its range.
SELECT call_key, CASE WHEN by_candidates THEN allocation_id END AS allocation_id
FROM ($requests_query) AS requests
WHERE unit IN $units AND (by_candidates OR has_items)

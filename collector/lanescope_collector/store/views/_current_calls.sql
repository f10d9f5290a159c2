-- Calls as the spans have them now, with what has been derived of their items so far.
SELECT $resolved_columns, $itemised_columns
FROM _resolved_calls AS r
LEFT JOIN _calls AS d ON d.trace_id = r.trace_id AND d.call_id = r.call_id AND d.time = r.time

-- The other calls of some threads, from any time.
SELECT $columns FROM _calls
WHERE thread IN ($threads) AND time NOT BETWEEN $skip_first AND $skip_last
ORDER BY start_ns, call_id, trace_id

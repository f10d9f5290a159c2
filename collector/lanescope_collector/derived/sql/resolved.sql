SELECT $columns FROM _resolved_calls WHERE time BETWEEN $first AND $last ORDER BY start_ns, call_id, trace_id

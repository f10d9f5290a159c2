-- Reads only rows near its range.
SELECT max(start_ns) AS last_ns FROM _spans WHERE kind IN ('call', 'model_call') AND $calls

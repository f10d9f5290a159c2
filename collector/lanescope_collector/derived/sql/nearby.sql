-- The spans that `_resolved_calls` needs for the calls in a range of time: the traces that have a span in it, and
-- those that may hold another sighting of one of their calls. Its joins then grow with the range, and not with all the
-- traffic of the hours around it. They are also planned three times as fast on a table as on files.
CREATE OR REPLACE TABLE _nearby AS
WITH around AS NOT MATERIALIZED (
    SELECT trace_id, time, kind, response_id, call_id, server_pass, dialect, input_tokens
    FROM _spans
    WHERE kind IN ('call', 'model_call', 'other') AND time BETWEEN getvariable('since') AND getvariable('until')
),
own AS MATERIALIZED (
    SELECT trace_id, time, response_id, call_id
    FROM around
    WHERE trace_id IN (SELECT trace_id FROM around WHERE kind <> 'other' AND time BETWEEN $first AND $last)
),
own_ids AS (
    SELECT unnest([response_id, call_id]) AS id FROM own
),
other_traces AS (
    SELECT trace_id
    FROM around
    WHERE kind <> 'other' AND time NOT BETWEEN $first AND $last AND (
        response_id IN (SELECT id FROM own_ids)
        OR call_id IN (SELECT id FROM own_ids)
        -- These two are joined by their counts, since they may have no id.
        OR server_pass IS NOT NULL
        OR input_tokens IN (SELECT input_tokens FROM around WHERE dialect = 'monocle')
    )
),
wanted AS (
    SELECT trace_id, time FROM own
    UNION ALL
    SELECT trace_id, time FROM around WHERE trace_id IN (SELECT trace_id FROM other_traces)
)
-- A join on the time too lets DuckDB skip the row groups that hold none of these.
SELECT $columns
FROM _spans SEMI JOIN wanted USING (trace_id, time)
WHERE kind IN ('call', 'model_call', 'other')

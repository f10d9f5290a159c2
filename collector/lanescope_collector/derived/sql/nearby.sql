-- The spans that `_resolved_calls` needs for the calls in a range of time: the traces that have a span in it, and
-- those that may hold another sighting of one of their calls. Its joins then grow with the range, and not with all the
-- traffic of the hours around it. They are also planned three times as fast on a table as on files.
CREATE OR REPLACE TABLE _nearby AS
WITH around AS MATERIALIZED (
    SELECT trace_id, time, response_id, call_id, server_pass, dialect, input_tokens
    FROM _spans
    WHERE kind IN ('call', 'model_call') AND time BETWEEN getvariable('since') AND getvariable('until')
),
own_traces AS (
    SELECT trace_id FROM around WHERE time BETWEEN $first AND $last
),
own_ids AS (
    SELECT unnest([response_id, call_id]) AS id FROM around WHERE trace_id IN (SELECT trace_id FROM own_traces)
),
traces AS (
    SELECT trace_id
    FROM around
    WHERE time BETWEEN $first AND $last
        OR response_id IN (SELECT id FROM own_ids)
        OR call_id IN (SELECT id FROM own_ids)
        -- These two are joined by their counts, since they may have no id.
        OR server_pass IS NOT NULL
        OR input_tokens IN (SELECT input_tokens FROM around WHERE dialect = 'monocle')
)
SELECT $columns
FROM _spans
WHERE kind IN ('call', 'model_call', 'other')
    AND time BETWEEN getvariable('since') AND getvariable('until')
    AND trace_id IN (SELECT trace_id FROM traces)

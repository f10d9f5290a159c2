-- One row for each stored span. `weight` is how many spans it represents, if the sampler reported that.
-- `attributes` holds, as JSON, only what --keep-attribute named.
SELECT trace_id, span_id, parent_span_id, time, start_ns, duration_ns, service, name, kind, simulated, weight, attributes
FROM _spans

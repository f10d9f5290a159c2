-- What the store holds: the choices for each filter, and the time that each covers.
SELECT
    kind, service, policy_release, model, simulated,
    count(*) AS spans, min(start_ns) AS first_ns, max(start_ns) AS last_ns,
    count(*) FILTER (WHERE weight > 1) AS sampled
FROM _spans
GROUP BY kind, service, policy_release, model, simulated

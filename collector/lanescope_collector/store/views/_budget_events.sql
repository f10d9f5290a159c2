-- A hold, a refusal or a change of limit. Amounts are in `unit`: tokens, or US dollars.
SELECT
    allocation_id, trace_id, time, start_ns, service, policy_release, model, scope, account, outcome,
    CASE WHEN unit = 'nanousd' THEN 'usd' ELSE unit END AS unit,
    budget / scale AS budget,
    available / scale AS available,
    held / scale AS held,
    held_output / scale AS held_output,
    used / scale AS used,
    used > held AS overshoot,
    simulated,
    spent / scale AS spent,
    coalesce(estimated, FALSE) AS estimated,
    coalesce(tenant, CASE WHEN scope = 'tenant' THEN account END) AS tenant,
    task, period, coalesce(limit_is_default, FALSE) AS limit_is_default, run_started_ns
FROM (
    SELECT *, CAST(CASE WHEN unit = 'nanousd' THEN 1000000000 ELSE 1 END AS DOUBLE) AS scale
    FROM _spans
    WHERE kind = 'spend'
) AS events

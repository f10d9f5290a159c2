-- One row for each hold on a run's or a tenant's budget, including refused ones. Amounts are in `unit`: tokens, or US dollars.
-- `spent` is the account's total after this charge. An `estimated` charge is the whole hold, because no usage was reported.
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
    coalesce(estimated, FALSE) AS estimated
FROM (
    SELECT *, CAST(CASE WHEN unit = 'nanousd' THEN 1000000000 ELSE 1 END AS DOUBLE) AS scale
    FROM _spans
    WHERE kind = 'spend'
) AS holds

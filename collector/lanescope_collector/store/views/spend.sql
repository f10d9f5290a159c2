-- One row for each hold on a run's or a tenant's budget, including refused ones. Amounts are in `unit`: tokens, or US dollars.
-- `spent` is the account's total for its `period` after this charge. An `estimated` charge lacks some of the provider's counts.
-- A run is `stopped` where another budget refused its call. `run_started_ns` tells apart two runs with one id.
SELECT * FROM _budget_events WHERE outcome IS DISTINCT FROM 'limit_changed'

-- The drops for one lane and reason in one allocation that was final and live. Exact even where the detail was lost.
SELECT * FROM _drop_totals WHERE NOT superseded AND NOT shadow

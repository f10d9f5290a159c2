-- The total dropped for each lane and reason in an allocation that was neither superseded nor shadow. It is exact even where the detail was lost.
SELECT * FROM _drop_totals WHERE NOT superseded AND NOT shadow

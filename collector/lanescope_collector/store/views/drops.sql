-- One row for each dropped candidate, except in superseded and shadow allocations. It has fewer columns than `decisions`, so it is faster.
SELECT * FROM _drops WHERE NOT superseded AND NOT shadow

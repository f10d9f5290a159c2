-- A candidate that a final, live allocation dropped. It has fewer columns than `decisions`, and is faster for that.
SELECT * FROM _drops WHERE NOT superseded AND NOT shadow

-- Those of some threads that have a call after a time.
SELECT DISTINCT thread FROM _calls WHERE thread IN ($threads) AND time > $after

-- One row for each lane in a successful allocation that was neither superseded nor shadow.
SELECT * FROM _lane_usage WHERE NOT superseded AND NOT shadow

-- A lane in one successful allocation that was final and live.
SELECT * FROM _lane_usage WHERE NOT superseded AND NOT shadow

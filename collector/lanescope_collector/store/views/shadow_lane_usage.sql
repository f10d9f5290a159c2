-- What a policy in shadow mode would have done with each lane.
SELECT * FROM _lane_usage WHERE NOT superseded AND shadow

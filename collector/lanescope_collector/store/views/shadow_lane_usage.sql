-- What a policy in shadow would have done with a lane.
SELECT * FROM _lane_usage WHERE NOT superseded AND shadow

-- Reads only rows near its range.
-- Every request of a conversation, with a row for each lane that it used. One that failed has a row with no lane.
SELECT a.allocation_id AS id, a.time, a.start_ns, a.error, u.lane, u.offered_tokens, u.selected_tokens
FROM (SELECT * FROM allocations WHERE $requests AND conversation = $conversation) AS a
LEFT JOIN (SELECT * FROM _lane_usage WHERE $requests AND offered_tokens > 0) AS u ON u.allocation_id = a.allocation_id
ORDER BY a.start_ns, a.allocation_id, u.lane

-- Reads only rows near its range.
-- How much more the lane would have needed, in the requests where it fell short.
SELECT
    max(max_tokens) AS max_tokens,
    avg(offered_tokens) AS mean_offered,
    stddev_pop(offered_tokens) AS offered_spread,
    max(offered_tokens) AS most_offered,
    avg(selected_tokens) AS mean_selected,
    avg(stranded_tokens) AS mean_stranded,
    avg(remaining_tokens) AS mean_remaining,
    stddev_pop(remaining_tokens) AS remaining_spread,
    avg(repeated_tokens) AS mean_repeated,
    max(input_capacity) AS input_capacity
FROM _lane_usage
WHERE $requests AND $condition
HAVING count(*) > 0

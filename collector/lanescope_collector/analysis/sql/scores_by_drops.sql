SELECT s.name, u.lane, u.selected_tokens < u.offered_tokens AS with_drops, count(*) AS n,
    sum(s.score) AS a, sum(s.score * s.score) AS aa
FROM (SELECT * FROM scores WHERE $calls) AS s
JOIN lane_usage AS u ON u.allocation_id = s.allocation_id
WHERE u.offered_tokens > 0
GROUP BY 1, 2, 3

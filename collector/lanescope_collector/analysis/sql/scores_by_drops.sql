-- The sums of release_figures.sql, for the scores of requests with and without drops.
SELECT name, lane, with_drops, count(*) AS n, sum(a) AS a, sum(b) AS b, sum(a * a) AS aa, sum(a * b) AS ab, sum(b * b) AS bb
FROM (
    SELECT
        s.name, u.lane, u.selected_tokens < u.offered_tokens AS with_drops,
        sum(s.score) AS a, CAST(count(*) AS DOUBLE) AS b
    FROM (SELECT * FROM scores WHERE $calls) AS s
    JOIN lane_usage AS u ON u.allocation_id = s.allocation_id
    JOIN allocations AS a ON a.allocation_id = s.allocation_id
    WHERE u.offered_tokens > 0
    GROUP BY 1, 2, 3, s.service, coalesce(a.conversation, s.call_id)
) AS by_conversation
GROUP BY 1, 2, 3

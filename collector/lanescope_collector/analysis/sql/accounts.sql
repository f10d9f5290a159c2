-- Each budget as its latest hold left it.
SELECT
    scope, account, unit,
    max_by(budget, start_ns) AS budget,
    max_by(budget - available + coalesce(used, 0), start_ns) AS committed,
    count(*) FILTER (WHERE outcome = 'settled') AS holds,
    count(*) FILTER (WHERE outcome = 'refused') AS refused,
    max(time) AS last_seen
FROM spend
WHERE $calls AND scope = $scope AND outcome <> 'unmetered'
GROUP BY scope, account, unit
ORDER BY refused DESC, last_seen DESC, account
LIMIT 200

-- Reads only rows near its range.
-- Each budget as its latest hold left it. Where a span has no `spent`, the balance also counts holds that were still open.
SELECT *, count(*) OVER () AS found
FROM (
    SELECT
        scope, account, unit,
        max_by(outcome, start_ns) = 'refused' AS blocked,
        max_by(budget, start_ns) AS budget,
        coalesce(
            max_by(spent, start_ns),
            least(max_by(budget - available + coalesce(used, 0), start_ns), coalesce(sum(used), 0))
        ) AS spent,
        count(*) AS holds,
        count(*) FILTER (WHERE outcome = 'refused') AS refused,
        count(*) FILTER (WHERE estimated) AS estimated,
        max(time) AS last_seen
    FROM spend
    WHERE $calls AND scope = $scope AND outcome <> 'unmetered' AND strpos(lower(account), $search) > 0
    GROUP BY scope, account, unit
) AS a
ORDER BY lower(account) = $search DESC, blocked DESC, last_seen DESC, account
LIMIT 500

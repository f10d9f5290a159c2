-- Each budget as its latest hold left it, under any limit that has been set since.
WITH holds AS (
    SELECT
        *,
        coalesce(run_started_ns, 0) AS run,
        -- Calls that end together are recorded in any order, so the last few seconds count as one moment.
        start_ns > max(start_ns) OVER account - 5e9
            AND unit = max_by(unit, start_ns) OVER account
            AND coalesce(period, '') = max_by(coalesce(period, ''), start_ns) OVER account AS is_latest
    FROM spend
    WHERE $calls AND scope = $scope AND outcome <> 'unmetered' AND strpos(lower(account), $search) > 0
    WINDOW account AS (PARTITION BY account, run_started_ns)
),
accounts AS (
    SELECT
        account, run,
        max_by(unit, start_ns) AS unit,
        max_by(budget, start_ns) AS budget,
        max_by(coalesce(period, 'total'), start_ns) AS period,
        max_by(limit_is_default, start_ns) AS limit_is_default,
        max_by(outcome, start_ns) AS last_outcome,
        max_by(coalesce(held, 0), start_ns) AS last_needed,
        -- Where a span has no `spent`, the balance also counts holds that were still open.
        coalesce(
            max(spent) FILTER (WHERE is_latest),
            least(max_by(budget - available + coalesce(used, 0), start_ns), coalesce(sum(used), 0))
        ) AS spent,
        count(*) AS holds,
        count(*) FILTER (WHERE outcome IN ('refused', 'stopped')) AS refused,
        count(*) FILTER (WHERE estimated) AS estimated,
        max_by(service, start_ns) AS service,
        max(time) AS last_seen,
        max(start_ns) AS last_ns
    FROM holds
    GROUP BY account, run
),
changes AS (
    SELECT * FROM (
        SELECT *, row_number() OVER (PARTITION BY account ORDER BY start_ns DESC) AS age
        FROM _budget_events
        WHERE $scope = 'tenant' AND outcome = 'limit_changed' AND time <= $now
    ) AS events
    WHERE age = 1
),
-- A tenant's own change applies, unless it takes the default limit and that has changed later.
changed AS (
    SELECT
        a.*,
        CASE
            WHEN if(own.account IS NULL, a.limit_is_default, own.limit_is_default OR own.budget IS NULL)
                AND fallback.start_ns > coalesce(own.start_ns, a.last_ns) THEN '*'
            ELSE own.account
        END AS changed_by,
        coalesce(own.spent, a.spent) AS known_spent,
        coalesce(own.unit || own.period, a.unit || a.period) AS known_account
    FROM accounts AS a
    LEFT JOIN changes AS own ON own.account = a.account AND own.start_ns > a.last_ns
    LEFT JOIN changes AS fallback ON fallback.account = '*'
),
balances AS (
    SELECT
        a.account, a.run, a.service, a.holds, a.refused, a.estimated, a.last_seen, a.last_outcome,
        coalesce(c.unit, a.unit) AS unit,
        coalesce(c.period, a.period) AS period,
        CASE WHEN c.account IS NULL THEN a.budget ELSE c.budget END AS budget,
        -- A limit in another unit or period begins a new account.
        CASE WHEN c.unit || c.period <> a.known_account THEN 0 ELSE a.known_spent END AS spent,
        CASE WHEN a.last_outcome = 'refused' AND coalesce(c.unit, a.unit) = a.unit THEN a.last_needed ELSE 0 END AS needed
    FROM changed AS a
    LEFT JOIN changes AS c ON c.account = a.changed_by
),
states AS (
    SELECT
        *,
        CASE
            WHEN budget IS NULL THEN 'no limit'
            WHEN period <> 'total' AND NOT starts_with($today, period) THEN 'period over'
            WHEN spent >= budget OR spent + needed > budget THEN 'out of budget'
            WHEN last_outcome = 'stopped' THEN 'stopped'
            WHEN spent > $near_limit * budget THEN 'near limit'
            ELSE 'ok'
        END AS state
    FROM balances
)
SELECT *, state IN ('out of budget', 'stopped') AS blocked, count(*) OVER () AS found
FROM states
ORDER BY lower(account) = $search DESC, blocked DESC, state = 'near limit' DESC, last_seen DESC, account
LIMIT 500

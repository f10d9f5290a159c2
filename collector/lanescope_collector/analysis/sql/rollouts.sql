-- Each rollout of each service, the latest first. It has ended if its service has had a request outside it since.
SELECT
    r.*,
    s.last_ns > r.last_ns AS has_ended,
    s.last_ns > r.last_ns AND NOT s.last_was_shadow AND s.last_release = r.candidate_release AS was_promoted
FROM (
    SELECT
        service, rollout_id, max(candidate_release) AS candidate_release,
        max(CASE WHEN arm = 'live' AND NOT shadow THEN policy_release END) AS live_release,
        max_by(arm_share, start_ns) AS share, max(arm_share) AS largest_share,
        min(start_ns) AS first_ns, max(start_ns) AS last_ns, bool_or(simulated) AS simulated
    FROM allocations
    WHERE $any_requests AND rollout_id IS NOT NULL
    GROUP BY 1, 2
) AS r
JOIN (
    SELECT
        service, max(start_ns) AS last_ns,
        max_by(policy_release, start_ns) AS last_release, max_by(shadow, start_ns) AS last_was_shadow
    FROM allocations
    WHERE NOT beside_live
    GROUP BY 1
) AS s ON s.service = r.service
ORDER BY r.last_ns DESC

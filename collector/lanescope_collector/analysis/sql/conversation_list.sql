-- Whole conversations with their subagents, of those that have a call in the scope.
SELECT *, count(*) OVER () AS found, sum(cost_usd) OVER () AS found_usd
FROM (
    SELECT
        coalesce(session, v.conversation) AS conversation, v.service, min(v.time) AS time, max(last_time) AS last_time,
        min_by(task, v.time) AS task, min_by(model, v.time) AS model,
        max(agent) FILTER (WHERE session IS NULL) AS agent, count(session) AS subagents,
        CAST(sum(calls) AS BIGINT) AS calls, CAST(sum(priced_calls) AS BIGINT) AS priced_calls,
        CAST(sum(compactions) AS BIGINT) AS compactions, max(peak_input_tokens) AS peak_input_tokens,
        CAST(sum(input_tokens) AS BIGINT) AS input_tokens, sum(cost_usd) AS cost_usd, sum(lost_usd) AS lost_usd,
        bool_or(simulated) AS simulated
    FROM conversations AS v
    LEFT JOIN _sessions ON session_service = v.service AND subagent = v.conversation
    LEFT JOIN (SELECT DISTINCT service, conversation FROM calls WHERE $calls) AS c
        ON c.service = v.service AND c.conversation = v.conversation
    WHERE v.service IN ($services)
    GROUP BY 1, 2
    HAVING count(c.conversation) > 0
) AS sessions
WHERE strpos(lower(conversation || ' ' || coalesce(task, '')), lower($search)) > 0
ORDER BY cost_usd DESC NULLS LAST, input_tokens DESC NULLS LAST, conversation, service
LIMIT $limit OFFSET $offset

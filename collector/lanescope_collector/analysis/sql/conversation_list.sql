-- Whole conversations, of those that have a call in the scope.
SELECT v.*, count(*) OVER () AS found, sum(v.cost_usd) OVER () AS found_usd
FROM conversations AS v
JOIN (SELECT DISTINCT service, conversation FROM calls WHERE $calls) AS c
    ON c.service = v.service AND c.conversation = v.conversation
WHERE strpos(lower(v.conversation || ' ' || coalesce(v.task, '')), lower($search)) > 0
ORDER BY v.cost_usd DESC NULLS LAST, v.input_tokens DESC NULLS LAST, v.conversation, v.service
LIMIT $limit OFFSET $offset

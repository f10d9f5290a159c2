-- From a conversation's first request or call to its last, with those of its subagents.
SELECT min(time) AS "first", max(time) AS "last"
FROM (
    SELECT time FROM _spans WHERE kind = 'allocation' AND service = $service AND conversation = $conversation
    UNION ALL
    SELECT time FROM _current_calls
    WHERE service = $service
        AND (conversation = $conversation OR parent_conversation = $conversation OR inferred_conversation = $conversation)
) AS moments

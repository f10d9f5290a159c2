-- For each subagent, the conversation that began the work, through up to three levels.
WITH parents AS (
    SELECT service, conversation, max(parent_conversation) AS parent
    FROM _current_calls
    WHERE parent_conversation IS NOT NULL AND conversation IS NOT NULL
    GROUP BY service, conversation
)
SELECT
    child.service AS session_service, child.conversation AS subagent,
    coalesce(topmost.parent, above.parent, child.parent) AS session
FROM parents AS child
LEFT JOIN parents AS above ON above.service = child.service AND above.conversation = child.parent
LEFT JOIN parents AS topmost ON topmost.service = child.service AND topmost.conversation = above.parent

-- A conversation and its subagents.
SELECT * FROM conversations
WHERE service = $service AND (
    conversation = $conversation OR parent_conversation = $conversation
    OR conversation IN (SELECT subagent FROM _sessions WHERE session = $conversation)
)
ORDER BY time, conversation

-- A conversation and its subagents.
SELECT * FROM conversations
WHERE service = $service AND (conversation = $conversation OR parent_conversation = $conversation)
ORDER BY time, conversation

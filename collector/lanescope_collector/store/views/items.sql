-- One row for each item in a conversation, and one row of kind `unseen` for the input that no item accounts for.
-- The item was first sent at `time`, and `calls` calls carried it. `cost_usd` is its tokens on each of those, at the price that
-- they paid there. Over a whole conversation, `sent_tokens` and `cost_usd` add up to the calls' input and input cost.
-- Items with one `target` are about the same file, or have the same arguments.
SELECT
    conversation, service, first_time AS time, last_time, kind, tool, tool_call_id, digest, target,
    tokens, calls, sent_tokens, cost_usd, simulated
FROM _items
UNION ALL
SELECT
    known_conversation, service, min(time), max(time), 'unseen', NULL, NULL, NULL, NULL,
    max(coalesce(unseen_tokens, billed_input_tokens)), count(*), CAST(sum(coalesce(unseen_tokens, input_tokens)) AS BIGINT),
    sum(greatest(0, input_cost_usd - coalesce(items_cost_usd, 0))) FILTER (WHERE input_cost_usd IS NOT NULL),
    bool_or(simulated)
FROM _priced_calls
WHERE billed_input_tokens IS NOT NULL
GROUP BY known_conversation, service

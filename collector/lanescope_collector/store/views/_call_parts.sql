-- A call's input by kind and tool, with a part for what is unseen and one for its output.
SELECT
    call_id, allocation_id, trace_id, time, start_ns, service, policy_release, model, known_conversation AS conversation, simulated,
    tenant, task,
    unnest(list_concat(coalesce(part_kind, CAST([] AS VARCHAR[])), ['unseen', 'output'])) AS kind,
    unnest(list_concat(coalesce(part_tool, CAST([] AS VARCHAR[])), CAST([NULL, NULL] AS VARCHAR[]))) AS tool,
    unnest(list_concat(
        coalesce(part_tokens, CAST([] AS BIGINT[])), [coalesce(unseen_tokens, billed_input_tokens), billed_output_tokens]
    )) AS tokens,
    unnest(list_concat(
        coalesce(part_cost_usd, CAST([] AS DOUBLE[])),
        [input_cost_usd - coalesce(items_cost_usd, 0), cost_usd - input_cost_usd]
    )) AS cost_usd
FROM _priced_calls
WHERE billed_input_tokens IS NOT NULL

-- The conversations whose items are known, with their calls in the scope, in the order that they began.
SELECT thread, count(*) AS calls, min(began_ns) AS first_ns, max(ended_ns) AS last_ns
FROM (SELECT thread FROM _current_calls WHERE $calls AND $condition AND prompt_node IS NOT NULL AND input_tokens IS NOT NULL) AS c
JOIN (
    SELECT thread, min(start_ns) AS began_ns, max(start_ns) AS ended_ns
    FROM _calls
    WHERE thread IS NOT NULL AND service IN ($services)
    GROUP BY thread
) AS whole USING (thread)
GROUP BY thread
ORDER BY 3, 1

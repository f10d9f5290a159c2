SELECT call_id, thread, time, compacted, prompt_node
FROM _calls
WHERE thread IN (SELECT thread FROM _calls WHERE time = $at AND call_id = $id) AND start_ns <= $start_ns
ORDER BY start_ns, call_id

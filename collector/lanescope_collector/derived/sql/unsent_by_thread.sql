-- The threads that threads.sql has calls of, and whether any of those calls has a prompt that was not sent.
SELECT thread, bool_or(given_node IS NOT NULL OR shadow_node IS NOT NULL) AS has_unsent
FROM _calls
WHERE thread IN ($threads) AND time NOT BETWEEN $skip_first AND $skip_last
GROUP BY thread

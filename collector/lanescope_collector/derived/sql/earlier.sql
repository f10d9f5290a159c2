-- The calls that a chunk's own may share a prefix with.
SELECT $columns FROM _calls
WHERE thread IS NOT NULL AND time >= $first AND time < $last
ORDER BY start_ns DESC, call_id DESC
LIMIT $calls

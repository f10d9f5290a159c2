-- The last call of the threads whose first calls have been pruned.
SELECT max(epoch_ms(time)) AS last_ms FROM _items WHERE began_ns < $oldest_ns

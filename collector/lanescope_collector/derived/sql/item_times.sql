-- Where the items of some threads are kept.
SELECT DISTINCT epoch_ms(time) AS time_ms FROM _items WHERE thread IN ($threads) ORDER BY 1

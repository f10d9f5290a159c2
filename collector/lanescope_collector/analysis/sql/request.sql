SELECT * FROM allocations WHERE $condition

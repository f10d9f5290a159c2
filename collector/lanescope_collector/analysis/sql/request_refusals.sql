-- Reads only rows near its range.
SELECT scope FROM spend WHERE time BETWEEN $first AND $last AND allocation_id = $id AND outcome = 'refused'

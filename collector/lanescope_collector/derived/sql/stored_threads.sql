SELECT DISTINCT thread FROM _calls WHERE thread IS NOT NULL AND time BETWEEN $first AND $last

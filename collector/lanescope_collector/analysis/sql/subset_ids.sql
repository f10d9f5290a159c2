SELECT coalesce(allocation_id, $fallback_id) FROM $view WHERE $within AND $condition

SELECT coalesce(allocation_id, $fallback_id) AS id FROM $view WHERE $within AND $condition

SELECT count(*) AS found FROM $view WHERE $within AND $condition

SELECT
    span_id, candidate_id AS ids, candidate_reason AS reasons, candidate_form AS forms, candidate_lane AS lanes,
    candidate_stable AS stable, candidate_required AS required, candidate_tokens AS tokens,
    list_transform(candidate_content, lambda content: CAST(hash(content) >> 1 AS BIGINT)) AS digests
FROM _spans
WHERE kind = 'allocation' AND policy IS NOT NULL AND NOT coalesce(shadow, FALSE)
    AND time BETWEEN $first AND $last AND span_id IN $ids

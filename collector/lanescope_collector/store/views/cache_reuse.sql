-- A call whose candidates are known, with what the cache could have served and what it lost.
-- It is derived from the spans, and `serve` and `ingest` keep it current.
SELECT
    c.call_id, c.allocation_id, c.trace_id, c.time, c.start_ns, c.service, c.policy_release, c.provider, c.model,
    c.input_tokens, c.cache_read_tokens, c.reusable_tokens, c.lost_tokens,
    c.lost_tokens * coalesce(p.input - p.cache_read, c.saving_per_million) / 1e6 AS lost_usd,
    c.cause, c.candidate_id, c.candidate_role, c.shortfall, c.gap_seconds, c.provider_reason, c.simulated
FROM _cache_calls AS c
LEFT JOIN _prices AS p ON p.model = c.model

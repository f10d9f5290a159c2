-- One row for each call that was cold or lost tokens. `candidate_id`, `item_kind` and `tool` name the item to blame, and `candidate_role`
-- says whether it is `stable`, `history` or `variable`. `shortfall` is how far the input was under the provider's minimum.
SELECT * FROM cache_reuse WHERE cause IS NOT NULL

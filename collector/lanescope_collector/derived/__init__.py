"""Tables that are worked out from the spans, and can always be made again: calls, items, cache causes and rollups."""

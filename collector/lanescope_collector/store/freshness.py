"""How far the derived tables are behind the spans."""

from datetime import timedelta

from lanescope.models.rules import Models
from lanescope.selection.digests import digest
from lanescope_collector.store.store import Store

RULES_RELEASE = 3  # Raise it when what is derived changes, and every store derives its tables again.
# A smaller store is quick to read as it is. A larger one has rollups, and its pages may be a little behind.
LARGE_SPANS = 100_000


def rules_number(models: Models) -> int:
    return int(digest([RULES_RELEASE, models.cache, models.prices])[:15], 16)


def is_large(store: Store) -> bool:
    """As of the last look at the spans."""
    return sum(file.rows for file in store.spans.snapshot(refresh=False)[1]) >= LARGE_SPANS


def lag(store: Store, patience: timedelta = timedelta(0)) -> str | None:
    """What is not derived yet, in words. A large store may leave spans younger than `patience` to their writer."""
    with store.storage_errors():
        version, files = store.spans.snapshot()
        if not files:
            return None
        if (calls := store.tables.get("calls")) is None:
            return "This store is of an older format, so its items are not worked out."
        calls.snapshot()
        done = calls.marker("spans")
        if done is not None and calls.marker("rules") != rules_number(store.models()):
            return "Prices or rules have changed since items and cache causes were worked out."
        if done is not None and store.spans.added_since(done, version) == []:
            return None
        if done is not None and patience and is_large(store):
            age = store.spans.age_of(done + 1)
            if age is not None and age < patience:
                return None
    return "The newest calls' items and cache causes are not worked out yet, so their input shows as unseen."

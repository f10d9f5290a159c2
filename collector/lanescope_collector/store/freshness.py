"""How far the derived tables are behind the spans."""

from datetime import timedelta

from lanescope.models.rules import Models
from lanescope.selection.digests import digest
from lanescope_collector.store.schema import FORMAT
from lanescope_collector.store.store import Store

RULES_RELEASE = 6  # Raise it when what is derived changes, and every store derives its tables again.
# A smaller store is quick to read as it is. A larger one has rollups, and its pages may be a little behind.
LARGE_SPANS = 100_000


def rules_number(models: Models) -> int:
    """Return a hash of all the rules and prices that the derived tables depend on."""
    return int(digest([RULES_RELEASE, models.cache, models.prices])[:15], 16)


def is_large(store: Store) -> bool:
    """Return whether the store was large at the last snapshot of its spans."""
    _, files = store.spans.snapshot(refresh=False)
    return sum(file.rows for file in files) >= LARGE_SPANS


def lag(store: Store, patience: timedelta = timedelta(0)) -> str | None:
    """Return a sentence that says what is not derived yet, or None if the tables are current.

    On a large store, spans younger than `patience` do not count, since their writer is about to derive them.
    """
    with store.storage_errors():
        version, files = store.spans.snapshot()
        if not files:
            return None
        if store.format < FORMAT:
            return "This store is of an older format, and reading does not upgrade it. Its items may be missing or out of date."
        calls = store.tables["calls"]
        calls.snapshot()
        derived_version = calls.marker("spans")
        if derived_version is not None and calls.marker("rules") != rules_number(store.models()):
            return "Prices or rules have changed since items and cache causes were derived."
        if derived_version is not None and store.spans.added_since(derived_version, version) == []:
            return None
        if derived_version is not None and patience and is_large(store):
            age = store.spans.age_of(derived_version + 1)
            if age is not None and age < patience:
                return None
    return "The newest calls' items and cache causes are not derived yet, so their input shows as unseen."

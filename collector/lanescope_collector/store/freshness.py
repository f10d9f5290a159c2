"""Whether the derived tables were made under today's rules, and from all the spans."""

from lanescope.models.rules import Models
from lanescope.selection.digests import digest
from lanescope_collector.store.store import Store

RULES_RELEASE = 2  # Raise it when what is derived changes, and every store derives its tables again.


def rules_number(models: Models) -> int:
    return int(digest([RULES_RELEASE, models.cache, models.prices])[:15], 16)


def lag(store: Store) -> str | None:
    """Why items and cache causes are not current, in words, if they are not."""
    with store.reaching():
        version, files = store.spans.snapshot()
        if not files:
            return None
        if (calls := store.tables.get("calls")) is None:
            return "This store is of an older format, so its items are not worked out. Run `lanescope store rebuild`."
        calls.snapshot()
        done = calls.marker("spans")
        if done is not None and calls.marker("rules") != rules_number(store.models()):
            why = "Prices or rules have changed since items and cache causes were worked out."
        elif done is None or store.spans.added_since(done, version) != []:
            why = "The newest calls' items and cache causes are not worked out yet, so their input shows as unseen."
        else:
            return None
    return (
        f"{why} A running `serve` or `watch` catches up by itself; otherwise run `lanescope store rebuild`."
    )

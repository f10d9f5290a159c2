"""Adds the names that the logs hold to tables that have only ids. Where a log has no name, the id stands."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from lanescope_collector.ingest.logs.following import usual_folders
from lanescope_collector.ingest.logs.lookup import Names

# Each title takes a pass over its log, so only this many of a table's first rows get one.
MAX_TITLED_ROWS = 100


def local_names(logs: Sequence[Path]) -> Names:
    """Return the names in these logs or, with none, in the agents' usual folders."""
    return Names(logs or usual_folders())


def with_titles(rows: pd.DataFrame, names: Names) -> pd.DataFrame:
    """Add `title` and `branch` to rows that have a `conversation`."""
    conversations = rows["conversation"].head(MAX_TITLED_ROWS).dropna()
    sessions = {index: names.session(conversation) for index, conversation in conversations.items()}
    return rows.assign(
        title=pd.Series({index: session.title for index, session in sessions.items()}, dtype=object),
        branch=pd.Series({index: session.branch for index, session in sessions.items()}, dtype=object),
    )


def tool_call_names(rows: pd.DataFrame, names: Names) -> list[str | None]:
    """Return the file or command of each row that has a `conversation` and a `tool_call_id`, or else that id."""
    found: list[str | None] = []
    for conversation, call_id in zip(rows["conversation"], rows["tool_call_id"], strict=True):
        found.append(None if pd.isna(call_id) else names.tool_call(conversation, call_id) or call_id)
    return found


def named_files(rows: pd.DataFrame, names: Names) -> pd.DataFrame:
    """Return the rows of `costs.most_expensive_files`, each with its file in place of its ids."""
    named = rows.drop(columns=["conversation", "tool_call_id"])
    named.insert(0, "file", pd.Series(tool_call_names(rows, names), dtype=object))
    return named

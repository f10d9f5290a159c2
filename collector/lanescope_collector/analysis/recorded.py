"""A stored allocation, turned back into the policy and candidates that made it."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec
import pyarrow as pa
from msgspec import Struct
from msgspec.structs import replace

from lanescope.errors import LanescopeError
from lanescope.selection.candidate import Candidate
from lanescope.selection.policy import Policy
from lanescope.telemetry.detail import Columns, Extras, restore
from lanescope_collector.analysis.queries import render
from lanescope_collector.analysis.traffic import Traffic

_LISTS = [f"candidate_{name}" for name in Columns.__struct_fields__]
_extras = lru_cache(maxsize=64)(msgspec.json.Decoder(Extras).decode)


class RecordedAllocation(Struct, gc=False):
    facts: dict[str, Any]  # The other columns of recorded.sql.
    policy: Policy | None  # None if the detail was lost.
    candidates: list[Candidate]
    extras: Extras
    columns: Columns | None
    history_tokens: int = 0  # All that the conversation lane was offered.


@lru_cache(maxsize=256)
def parse_policy(text: str) -> Policy:
    """The policy as it applied. One that `fit` recorded without `keep_first_user` ran with that off."""
    policy = msgspec.json.decode(text, type=Policy)
    return replace(policy, keep_first_user=bool(policy.keep_first_user))


def read_recorded(rows: pa.Table | pa.RecordBatch) -> Iterator[RecordedAllocation]:
    lists = zip(*(rows[name].to_pylist() for name in _LISTS), strict=True)
    for facts, values in zip(rows.drop_columns(_LISTS).to_pylist(), lists, strict=True):
        if facts["policy"] is not None:
            columns = Columns(*values)
            extras = _extras(facts["extras"])
            try:
                candidates = restore(columns, extras)
                history = sum([each.token_count.tokens for each in candidates if each.lane == "conversation"])
                yield RecordedAllocation(
                    facts, parse_policy(facts["policy"]), candidates, extras, columns, history
                )
                continue
            except (LanescopeError, IndexError):
                pass  # Not written by our allocator. It counts as not replayable.
        yield RecordedAllocation(facts, None, [], Extras([]), None)


def latest_policy(traffic: Traffic) -> Policy | None:
    """As the application loaded it, with its profiles."""
    if "allocation" not in set(traffic.inventory["kind"]):
        return None
    if not (rows := traffic.latest(lambda scope: render("latest_policy", scope))):
        return None
    (row,) = rows
    loaded = msgspec.json.decode(_extras(row["extras"]).source or row["policy"], type=Policy)
    if row["adapter_release"] and not parse_policy(row["policy"]).keep_first_user:
        loaded = replace(loaded, keep_first_user=False)  # Left out, it would now mean the opposite.
    return replace(loaded, learned=None)

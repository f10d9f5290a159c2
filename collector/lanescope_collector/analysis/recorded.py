"""This module turns a stored allocation back into the policy and candidates that made it."""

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

_CANDIDATE_COLUMNS = [f"candidate_{name}" for name in Columns.__struct_fields__]
_decode_extras = lru_cache(maxsize=64)(msgspec.json.Decoder(Extras).decode)


class RecordedAllocation(Struct, gc=False):
    """A recorded allocation holds what is needed to run the allocator again on one request."""

    facts: dict[str, Any]  # The other columns of recorded.sql.
    policy: Policy | None  # None if the detail was lost.
    candidates: list[Candidate]
    extras: Extras
    columns: Columns | None
    history_tokens: int = 0  # The tokens that the conversation lane was offered.


@lru_cache(maxsize=256)
def parse_policy(text: str) -> Policy:
    """Return a recorded policy as it was applied.

    A policy that was recorded without `keep_first_user` ran with that setting off.
    """
    policy = msgspec.json.decode(text, type=Policy)
    return replace(policy, keep_first_user=bool(policy.keep_first_user))


def read_recorded(rows: pa.Table | pa.RecordBatch) -> Iterator[RecordedAllocation]:
    """Yield an allocation for each row of recorded.sql."""
    candidate_lists = zip(*(rows[name].to_pylist() for name in _CANDIDATE_COLUMNS), strict=True)
    for facts, values in zip(rows.drop_columns(_CANDIDATE_COLUMNS).to_pylist(), candidate_lists, strict=True):
        if facts["policy"] is not None:
            columns = Columns(*values)
            extras = _decode_extras(facts["extras"])
            try:
                candidates = restore(columns, extras)
                history_tokens = sum(
                    [
                        candidate.token_count.tokens
                        for candidate in candidates
                        if candidate.lane == "conversation"
                    ]
                )
                yield RecordedAllocation(
                    facts=facts,
                    policy=parse_policy(facts["policy"]),
                    candidates=candidates,
                    extras=extras,
                    columns=columns,
                    history_tokens=history_tokens,
                )
                continue
            except (LanescopeError, IndexError):
                # lanescope's allocator did not write this detail, so it counts as not replayable.
                pass
        yield RecordedAllocation(facts=facts, policy=None, candidates=[], extras=Extras([]), columns=None)


def latest_policy(traffic: Traffic) -> Policy | None:
    """Return the most recent policy as the application loaded it, with its profiles."""
    if "allocation" not in set(traffic.inventory["kind"]):
        return None
    rows = traffic.latest(lambda scope: render("latest_policy", scope))
    if not rows:
        return None
    (row,) = rows
    policy_json = _decode_extras(row["extras"]).source or row["policy"]
    loaded = msgspec.json.decode(policy_json, type=Policy)
    if row["adapter_release"] and not parse_policy(row["policy"]).keep_first_user:
        # The request ran with this setting off, but `fit` turns it on if a policy leaves it out.
        loaded = replace(loaded, keep_first_user=False)
    return replace(loaded, learned=None)

"""A table's Delta log, read as plain files: for when deltalake cannot read it, or would not notice what it lacks."""

import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Struct

from lanescope_collector.store.location import Location


class Head(Struct, frozen=True):
    """The latest commit, noted outside the log, so that its loss shows."""

    table_id: str
    version: int
    fingerprint: int


def read_head(location: Location, table: str) -> Head | None:
    """Return the table's recorded head, or None if there is none or it fails its checksum."""
    if not location.local:
        return None
    content = location.read(f"{table}.head") or b""
    text, _, checksum = content.rpartition(b" ")
    if not text or checksum != b"%d" % zlib.crc32(text):
        return None
    table_id, version, fingerprint = text.decode().split()
    return Head(table_id, int(version), int(fingerprint))


def write_head(location: Location, table: str, head: Head) -> None:
    if location.local:
        text = f"{head.table_id} {head.version} {head.fingerprint}".encode()
        with suppress(OSError):  # The commit stands without it.
            location.replace(f"{table}.head", text + b" %d" % zlib.crc32(text), durable=False)


def faults(location: Location, table: str) -> list[str]:
    """Describe the log entries and checkpoints that are empty, torn or missing."""
    folder = f"{table}/_delta_log"
    names = sorted(entry.base_name for entry in location.listing(folder))
    versions = [int(name[:20]) for name in names if name[:20].isdecimal() and name[20:] == ".json"]
    if not versions:
        return [f"{location.uri}/{folder} is missing or empty"]
    gaps = sorted(set(range(versions[0], versions[-1])) - set(versions))
    found = [f"{location.uri}/{folder}/{version:020}.json is missing" for version in gaps[:10]]
    for name in names:
        if not name.endswith((".json", ".parquet")):
            continue
        data = location.read(f"{folder}/{name}")
        if data is not None and not _is_whole(name, data):
            found.append(f"{location.uri}/{folder}/{name} is empty or torn")
    return found


def _is_whole(name: str, data: bytes) -> bool:
    """Return whether a checkpoint or a log entry parses, and holds at least one action."""
    try:
        if name.endswith(".parquet"):
            return bool(pq.read_table(pa.BufferReader(data)).num_rows)
        parsed_lines = [json.loads(line) for line in data.splitlines()]
        return bool(parsed_lines)
    except (OSError, pa.ArrowException, ValueError):
        return False


def actions(location: Location, table: str, kind: str) -> Iterator[dict[str, Any]]:
    """Yield every action of one kind, `add` or `remove`, that can still be read."""
    for entry in location.listing(f"{table}/_delta_log"):
        data = location.read(f"{table}/_delta_log/{entry.base_name}") or b""
        rows = []
        if entry.base_name.endswith(".parquet"):
            with suppress(OSError, pa.ArrowException, ValueError):
                rows = pq.read_table(pa.BufferReader(data), columns=[kind]).to_pylist()
        elif entry.base_name.endswith(".json"):
            for line in data.splitlines():
                with suppress(ValueError):
                    rows.append(json.loads(line))
        for row in rows:
            if not isinstance(row, dict):
                continue
            action = row.get(kind)
            if isinstance(action, dict) and isinstance(action.get("path"), str):
                yield action

"""A data file, and whether it is as it was written. Its name holds its checksum, so it can be judged without the log."""

import re
import uuid
import zlib
from collections.abc import Iterable
from hashlib import blake2b
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs
import pyarrow.parquet as pq
from msgspec import Struct

from lanescope.errors import LanescopeError
from lanescope_collector.store.schema import FORMAT

_match_name = re.compile(
    r"[0-9a-f]{16}-(?P<first_ms>\d+)-(?P<last_ms>\d+)-(?P<rows>\d+)-(?P<crc>[0-9a-f]{8})"
    r"(-f\d+)?\.parquet"
).fullmatch


class DataFile(Struct, frozen=True):
    name: str
    size: int
    rows: int
    first_ms: int
    last_ms: int

    def overlaps(self, first_ms: int, last_ms: int) -> bool:
        """Return whether its times reach into this range, which includes both its ends."""
        return self.first_ms <= last_ms and self.last_ms >= first_ms


class Damaged(LanescopeError):
    def __init__(self, problem: str) -> None:
        super().__init__(
            "store_damaged", f"{problem}. Restore it from a backup, or run `lanescope store repair`."
        )
        self.problem = problem


def checksum(stream: IO[bytes]) -> int:
    value = 0
    while block := stream.read(2**22):
        value = zlib.crc32(block, value)
    return value


def new_name(rows: int, first_ms: int, last_ms: int, crc: int) -> str:
    return f"{uuid.uuid4().hex[:16]}-{first_ms}-{last_ms}-{rows}-{crc:08x}-f{FORMAT}.parquet"


def is_of_older_format(file: DataFile) -> bool:
    """Return whether the file may lack columns. Names have held the format since format 3."""
    return not file.name.endswith(f"-f{FORMAT}.parquet")


def from_name(name: str, size: int) -> DataFile | None:
    """Describe a file from its name. Return None for a file of format 1, whose name holds no facts."""
    match = _match_name(name)
    if not match:
        return None
    return DataFile(
        name=name,
        size=size,
        rows=int(match["rows"]),
        first_ms=int(match["first_ms"]),
        last_ms=int(match["last_ms"]),
    )


def from_content(filesystem: pyarrow.fs.FileSystem, path: str, size: int) -> DataFile | None:
    """Describe a file by reading all of it. Return None if it cannot be read, or a page fails its checksum."""
    rows = 0
    times = []
    try:
        with pq.ParquetFile(path, filesystem=filesystem, page_checksum_verification=True) as parquet:
            for batch in parquet.iter_batches(8192):
                rows += batch.num_rows
                times += pc.min_max(batch["time"].cast(pa.int64())).as_py().values()
        name = path.rpartition("/")[2]
        return DataFile(
            name=name, size=size, rows=rows, first_ms=min(times) // 1000, last_ms=max(times) // 1000
        )
    except (OSError, pa.ArrowException, KeyError, TypeError, ValueError):
        return None


def is_intact(filesystem: pyarrow.fs.FileSystem, path: str, file: DataFile) -> bool:
    match = _match_name(file.name)
    if not match:
        return from_content(filesystem, path, file.size) == file
    with filesystem.open_input_stream(path) as stream:
        return checksum(stream) == int(match["crc"], 16)


def fingerprint(files: Iterable[DataFile]) -> int:
    """Return a hash of a set of files. XOR with a file's own fingerprint adds that file, or removes it."""
    value = 0
    for file in files:
        facts = f"{file.name} {file.size} {file.rows} {file.first_ms} {file.last_ms}"
        value ^= int.from_bytes(blake2b(facts.encode(), digest_size=7).digest())
    return value

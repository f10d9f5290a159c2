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

_NAME = re.compile(r"[0-9a-f]{16}-(\d+)-(\d+)-(\d+)-([0-9a-f]{8})\.parquet").fullmatch


class DataFile(Struct, frozen=True):
    name: str
    size: int
    rows: int
    first_ms: int
    last_ms: int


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
    return f"{uuid.uuid4().hex[:16]}-{first_ms}-{last_ms}-{rows}-{crc:08x}.parquet"


def is_of_format_1(file: DataFile) -> bool:
    return not _NAME(file.name)


def from_name(name: str, size: int) -> DataFile | None:
    """None for a file of format 1, whose name says nothing."""
    return (
        DataFile(name, size, int(found[3]), int(found[1]), int(found[2])) if (found := _NAME(name)) else None
    )


def from_content(filesystem: pyarrow.fs.FileSystem, path: str, size: int) -> DataFile | None:
    """Reads every page against its own checksum. None if that fails."""
    rows = 0
    times = []
    try:
        with pq.ParquetFile(path, filesystem=filesystem, page_checksum_verification=True) as parquet:
            for batch in parquet.iter_batches(8192):
                rows += batch.num_rows
                times += pc.min_max(batch["time"].cast(pa.int64())).as_py().values()
        return DataFile(path.rpartition("/")[2], size, rows, min(times) // 1000, max(times) // 1000)
    except (OSError, pa.ArrowException, KeyError, TypeError, ValueError):
        return None


def is_intact(filesystem: pyarrow.fs.FileSystem, path: str, file: DataFile) -> bool:
    if not (found := _NAME(file.name)):
        return from_content(filesystem, path, file.size) == file
    with filesystem.open_input_stream(path) as stream:
        return checksum(stream) == int(found[4], 16)


def fingerprint(files: Iterable[DataFile]) -> int:
    """Of a set of files. That of two sets together is their exclusive or."""
    value = 0
    for file in files:
        facts = f"{file.name} {file.size} {file.rows} {file.first_ms} {file.last_ms}"
        value ^= int.from_bytes(blake2b(facts.encode(), digest_size=7).digest())
    return value

"""Reads whole logs on several cores, ahead of the process that stores them."""

from collections.abc import Generator, Sequence
from contextlib import closing
from itertools import takewhile
from pathlib import Path

from lanescope.prompts.digests import Digester
from lanescope.prompts.tree import Node, upwards
from lanescope_collector import workers
from lanescope_collector.ingest.files import FileContent
from lanescope_collector.ingest.logs.lines import Log, LogProgress, recognise

PARALLEL_FROM_BYTES = 32 * 2**20  # Less is read before the processes have started.
MAX_PROCESSES = 4  # More would only wait for the one that stores.
FILES_AHEAD = 64  # Enough to keep them busy during a commit.


def read_ahead(sizes: dict[Path, int]) -> Generator[LogProgress | None, None, None]:
    """For each file in turn, its reading, or None if the caller must look at it itself."""
    processes = min(MAX_PROCESSES, workers.cores(), len(sizes))
    if processes < 2 or sum(sizes.values()) < PARALLEL_FROM_BYTES:
        yield from [None] * len(sizes)
        return
    with closing(workers.in_order(_read, zip(sizes), processes, FILES_AHEAD)) as results:
        yield from (reading for _, reading in results)


def _read(path: Path) -> tuple[Sequence[Node], LogProgress | None]:
    """Its nodes go first, parents before children, or pickle would recurse as deep as a prompt is long."""
    try:
        if not path.is_file():  # A pipe can be read only once.
            return (), None
        with path.open("rb") as file:
            if (log_format := recognise((content := FileContent(file)).head)) is None:
                return (), None
            reading = Log(log_format, Digester.from_environment()).read(content.buffered())
    except OSError:
        return (), None
    nodes: dict[Node, None] = {}

    def is_new(node: Node) -> bool:
        return node not in nodes

    for call in reading.calls:
        nodes |= dict.fromkeys([*takewhile(is_new, upwards(call.tip))][::-1])
    return list(nodes), reading

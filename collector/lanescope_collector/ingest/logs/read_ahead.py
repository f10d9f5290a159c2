"""Reads whole logs on several cores, ahead of the process that stores them."""

from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

from lanescope.prompts.digests import Digester
from lanescope.prompts.tree import Node, upwards
from lanescope_collector import workers
from lanescope_collector.ingest.files import FileContent
from lanescope_collector.ingest.logs.lines import Log, LogProgress, recognise

PARALLEL_FROM_BYTES = 32 * 2**20  # One process reads less than this faster than others can start.
MAX_PROCESSES = 4  # More readers would only wait for the process that stores.
FILES_AHEAD = 64  # This is enough to keep the readers busy during a commit.


def read_ahead(sizes: dict[Path, int]) -> Generator[LogProgress | None, None, None]:
    """Yield each file's reading in order, or None for a file that the caller must read itself."""
    processes = min(MAX_PROCESSES, workers.cores(), len(sizes))
    if processes < 2 or sum(sizes.values()) < PARALLEL_FROM_BYTES:
        for _ in sizes:
            yield None
        return
    jobs = [(path,) for path in sizes]
    with closing(workers.in_order(_read, jobs, processes, FILES_AHEAD)) as results:
        for _nodes, reading in results:
            yield reading


def _read(path: Path) -> tuple[Sequence[Node], LogProgress | None]:
    """Read one log in a worker process.

    The nodes are returned only so that they are pickled first, parents before children. Otherwise pickle would
    recurse once for each item of a prompt.
    """
    try:
        if not path.is_file():  # A pipe can be read only once.
            return (), None
        with path.open("rb") as file:
            content = FileContent(file)
            log_format = recognise(content.head)
            if log_format is None:
                return (), None
            reading = Log(log_format, Digester.from_environment(), path).read(content.buffered())
    except OSError:
        return (), None
    return _nodes_parents_first(reading), reading


def _nodes_parents_first(reading: LogProgress) -> list[Node]:
    nodes: list[Node] = []
    seen: set[Node] = set()
    for call in reading.calls:
        new_nodes = []
        for node in upwards(call.tip):
            if node in seen:
                break
            new_nodes.append(node)
        seen.update(new_nodes)
        nodes.extend(reversed(new_nodes))
    return nodes

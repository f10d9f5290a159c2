"""The tree of prefixes on disk: each item is kept once, however many calls carried it."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

from lanescope.prompts.items import Item
from lanescope.prompts.tree import Node
from lanescope_collector.store import rewrite
from lanescope_collector.store.datafiles import DataFile
from lanescope_collector.store.schema import NODES
from lanescope_collector.store.table import Conflict, Table

Ids = NDArray[np.int64]
_ITEM = list(Item.__struct_fields__)
_NO_NODES = pa.Table.from_batches([], NODES)


class _Group(Struct, frozen=True, eq=False):
    """A row group, and the nodes in it. This is all that stays in memory: 8 bytes a node."""

    file: DataFile
    index: int
    ids: Ids  # Sorted.


class _Links:
    """Finds rows by their node, and follows them towards the root."""

    def __init__(self, rows: pa.Table) -> None:
        self.rows = rows
        ids = rows["node"].to_numpy()
        self._order = np.argsort(ids)
        self._sorted = ids[self._order]
        self._parents = self._find(rows["parent"].fill_null(0).to_numpy())

    def _find(self, ids: Ids) -> Ids:
        """Row numbers, or -1."""
        places = np.minimum(np.searchsorted(self._sorted, ids), len(self._sorted) - 1)
        return np.where(self._sorted[places] == ids, self._order[places], -1)

    def with_ancestors(self, ids: Ids) -> NDArray[np.bool_]:
        reached = np.zeros(len(self._order), bool)
        for row in self._find(ids).tolist():
            while row >= 0 and not reached[row]:
                reached[row] = True
                row = self._parents[row]
        return reached


class Nodes:
    def __init__(self, table: Table) -> None:
        self._table = table
        self._index: dict[DataFile, list[_Group]] = {}
        self._links = lru_cache(maxsize=4)(self._read_links)

    def add(self, rows: pa.Table) -> int:
        """Store those of the nodes that are new, and return their number."""
        ids, places = np.unique(rows["node"].to_numpy(), return_index=True)
        with self._table.locked():
            while True:
                for group in self._groups():
                    unknown = ~_among(ids, group.ids)
                    ids = ids[unknown]
                    places = places[unknown]
                if not len(ids):
                    self._table.sync_log()
                    return 0
                if self._commit(rows.take(np.sort(places))):
                    return len(ids)

    def load(self, ids: Iterable[int]) -> dict[int, Node]:
        """These nodes and their ancestors. One whose chain is broken is left out."""
        rows: dict[int, tuple[int | None, Item]] = {}
        wanted = set(ids)
        groups = self._groups()[::-1]
        while wanted:
            before = len(rows)
            for group in groups:
                asked = np.fromiter(wanted, np.int64, len(wanted))
                if _among(asked, group.ids).any():
                    links = self._links(group)
                    chosen = links.rows.filter(links.with_ancestors(asked)).select(["node", "parent", *_ITEM])
                    for node_id, parent, *item in zip(*chosen.to_pydict().values(), strict=True):
                        rows[node_id] = (parent, Item(*item))
                        wanted.add(parent)
                    wanted = {each for each in wanted if each is not None and each not in rows}
            if len(rows) == before:
                break
        return _linked(rows)

    def sweep(self, spans: Table) -> None:
        """Remove the nodes that no span leads to."""
        spans.snapshot()
        if spans.log_fault() or spans.file_faults():
            return  # The spans that a repair brings back will need theirs.
        while files := self._table.sound_files():
            links = _Links(_columns(self._table, files, ["node", "parent"]))
            version, tips = _prompt_nodes(spans)
            dead = links.rows["node"].filter(~links.with_ancestors(tips))
            if not len(dead):
                return
            old = [
                file for file in files if any(_among(dead.to_numpy(), g.ids).any() for g in self._of(file))
            ]
            kept = (
                rows.filter(pc.invert(pc.is_in(rows["node"], dead)))
                for rows in rewrite.read_rows(self._table, old)
            )
            if rewrite.swap(self._table, old, self._table.write(rewrite.row_groups(kept)), data_change=True):
                if spans.snapshot()[0] != version:  # Only on S3, where no lock keeps other writers out.
                    live = links.rows["node"].filter(links.with_ancestors(_prompt_nodes(spans)[1]))
                    self._restore(old, live.filter(pc.is_in(live, dead)))
                return

    def _restore(self, files: Sequence[DataFile], ids: pa.ChunkedArray) -> None:
        if len(ids):
            rows = [
                each.filter(pc.is_in(each["node"], ids)) for each in rewrite.read_rows(self._table, files)
            ]
            with self._table.locked():
                while self._table.snapshot() and not self._commit(pa.concat_tables(rows)):
                    continue

    def _commit(self, rows: pa.Table) -> bool:
        file = self._table.write([rows])
        try:
            self._table.commit([file] if file else [])
        except Conflict:
            return False
        return True

    def _groups(self) -> list[_Group]:
        self._index = index = {file: self._of(file) for file in self._table.sound_files()}
        return [group for groups in index.values() for group in groups]

    def _of(self, file: DataFile) -> list[_Group]:
        if known := self._index.get(file):
            return known
        with self._table.open(file) as parquet:
            columns = [parquet.read_row_group(index, ["node"]) for index in range(parquet.num_row_groups)]
        return [_Group(file, index, np.sort(rows["node"].to_numpy())) for index, rows in enumerate(columns)]

    def _read_links(self, group: _Group) -> _Links:
        with self._table.open(group.file) as parquet:
            return _Links(parquet.read_row_group(group.index, use_threads=False))


def node_rows(prompts: Iterable[tuple[Node, int]]) -> pa.Table:
    """Every node of these prompts, once. Each prompt comes with its time in milliseconds."""
    found: dict[int, Node] = {}
    times: list[int] = []
    for tip, time_ms in prompts:
        node: Node | None = tip
        while node and node.id not in found:
            found[node.id] = node
            node = node.parent
        times += [time_ms * 1000] * (len(found) - len(times))
    if not found:
        return _NO_NODES
    items = [astuple(node.item) for node in found.values()]
    parents = [node.parent.id if node.parent else None for node in found.values()]
    columns = dict(zip(_ITEM, zip(*items, strict=True), strict=True))
    return pa.table({**columns, "node": list(found), "parent": parents, "time": times}, NODES)


def _columns(table: Table, files: Iterable[DataFile], names: list[str]) -> pa.Table:
    parts = [table.schema.empty_table().select(names)]
    for file in files:
        with table.open(file) as parquet:
            if names[0] in parquet.schema_arrow.names:
                parts.append(parquet.read(names))
    return pa.concat_tables(parts)


def _prompt_nodes(spans: Table) -> tuple[int, Ids]:
    version, files = spans.snapshot()
    return version, _columns(spans, files, ["prompt_node"])["prompt_node"].drop_null().to_numpy()


def _among(ids: Ids, ordered: Ids) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = ordered[np.minimum(np.searchsorted(ordered, ids), len(ordered) - 1)] == ids
    return found


def _linked(rows: dict[int, tuple[int | None, Item]]) -> dict[int, Node]:
    children: dict[int | None, list[int]] = {}
    for node_id, (parent, _) in rows.items():
        children.setdefault(parent, []).append(node_id)
    nodes: dict[int, Node] = {}
    waiting: list[Node | None] = [None]
    while waiting:
        above = waiting.pop()
        for node_id in children.get(above.id if above else None, ()):
            nodes[node_id] = Node(above, rows[node_id][1], node_id)
            waiting.append(nodes[node_id])
    return nodes

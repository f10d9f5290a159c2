"""The tree of prefixes on disk: each item is kept once, however many calls carried it."""

from collections.abc import Container, Iterable, Mapping, Sequence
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
from lanescope_collector.store.schema import NODES, PROMPT_NODES
from lanescope_collector.store.table import Conflict, Table

Ids = NDArray[np.int64]
_ITEM_FIELDS = list(Item.__struct_fields__)
_NO_NODES = pa.Table.from_batches([], NODES)
_NO_ROW = -1


class _Group(Struct, frozen=True, eq=False):
    """A row group, and the nodes in it. This is all that stays in memory: 8 bytes a node."""

    file: DataFile
    index: int
    ids: Ids  # Sorted.


class _Links:
    """Finds rows by their node, and follows them towards the root."""

    def __init__(self, rows: pa.Table) -> None:
        self.rows = rows
        self._ids = rows["node"].to_numpy()
        self._order = np.argsort(self._ids)
        self._sorted = self._ids[self._order]
        self._parents = self._find(rows["parent"].fill_null(0).to_numpy())

    def _find(self, ids: Ids) -> Ids:
        """Return the row number of each node, or _NO_ROW where it is absent."""
        places = np.minimum(np.searchsorted(self._sorted, ids), len(self._sorted) - 1)
        return np.where(self._sorted[places] == ids, self._order[places], _NO_ROW)

    def with_ancestors(self, ids: Ids, known: Container[int] = ()) -> NDArray[np.bool_]:
        """Return a mask of the rows that hold these nodes or their ancestors, short of any that is `known`."""
        reached = np.zeros(len(self._order), bool)
        for row in self._find(ids).tolist():
            while row != _NO_ROW and not reached[row] and self._ids.item(row) not in known:
                reached[row] = True
                row = self._parents.item(row)
        return reached


class Nodes:
    """Adds, loads and removes the nodes of prompts. Its index stays valid because a data file never changes."""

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
                    unknown = ~_is_in_sorted(ids, group.ids)
                    ids = ids[unknown]
                    places = places[unknown]
                if not len(ids):
                    self._table.sync_log()
                    return 0
                if self._commit(rows.take(np.sort(places))):
                    return len(ids)

    def load(self, ids: Iterable[int], known: Mapping[int, Node] = {}) -> dict[int, Node]:
        """Return these nodes and their ancestors by id, without any node that has a missing ancestor.

        Nodes that are already `known` are linked to, and are neither read nor returned.
        """
        rows: dict[int, tuple[int | None, Item]] = {}
        wanted = {node_id for node_id in ids if node_id not in known}
        groups = self._groups()[::-1] if wanted else []
        while wanted:
            before = len(rows)
            for group in groups:
                asked = np.fromiter(wanted, np.int64, len(wanted))
                if not _is_in_sorted(asked, group.ids).any():
                    continue
                links = self._links(group)
                chosen = links.rows.filter(links.with_ancestors(asked, known))
                columns = chosen.select(["node", "parent", *_ITEM_FIELDS]).to_pydict()
                for node_id, parent, *item_fields in zip(*columns.values(), strict=True):
                    rows[node_id] = (parent, Item(*item_fields))
                    if parent is not None and parent not in known:
                        wanted.add(parent)
                wanted = {node_id for node_id in wanted if node_id not in rows}
            if len(rows) == before:
                break
        return _build_tree(rows, known)

    def sweep(self, spans: Table) -> None:
        """Remove the nodes that no span leads to."""
        spans.snapshot()
        if spans.log_fault() or spans.file_faults():
            return  # The spans that a repair brings back will need their nodes.
        while files := self._table.undamaged_files():
            links = _Links(_read_columns(self._table, files, ["node", "parent"]))
            version, tips = _prompt_nodes(spans)
            dead = links.rows["node"].filter(~links.with_ancestors(tips))
            if not len(dead):
                return
            old = self._files_holding(dead.to_numpy(), files)
            kept = (
                rows.filter(pc.invert(pc.is_in(rows["node"], dead)))
                for rows in rewrite.read_rows(self._table, old)
            )
            new = self._table.write(rewrite.row_groups(kept))
            if not rewrite.swap(self._table, old, new, data_change=True):
                continue
            # S3 has no lock, so there another writer may have added spans that need some of the removed nodes.
            newest_version, _ = spans.snapshot()
            if newest_version != version:
                _, tips = _prompt_nodes(spans)
                live = links.rows["node"].filter(links.with_ancestors(tips))
                self._restore(old, live.filter(pc.is_in(live, dead)))
            return

    def _files_holding(self, ids: Ids, files: Iterable[DataFile]) -> list[DataFile]:
        holding = []
        for file in files:
            if any(_is_in_sorted(ids, group.ids).any() for group in self._groups_of(file)):
                holding.append(file)
        return holding

    def _restore(self, files: Sequence[DataFile], ids: pa.ChunkedArray) -> None:
        """Store these nodes again, from the replaced files that held them."""
        if not len(ids):
            return
        parts = [rows.filter(pc.is_in(rows["node"], ids)) for rows in rewrite.read_rows(self._table, files)]
        with self._table.locked():
            while True:
                self._table.snapshot()
                if self._commit(pa.concat_tables(parts)):
                    return

    def _commit(self, rows: pa.Table) -> bool:
        """Write and commit the rows. Return False if another writer committed first."""
        file = self._table.write([rows])
        try:
            self._table.commit([file] if file else [])
        except Conflict:
            return False
        return True

    def _groups(self) -> list[_Group]:
        """Bring the index up to date, and return the row groups of all undamaged files."""
        index = {file: self._groups_of(file) for file in self._table.undamaged_files()}
        self._index = index
        return [group for groups in index.values() for group in groups]

    def _groups_of(self, file: DataFile) -> list[_Group]:
        if known := self._index.get(file):
            return known
        with self._table.open(file) as parquet:
            columns = [parquet.read_row_group(index, ["node"]) for index in range(parquet.num_row_groups)]
        return [_Group(file, index, np.sort(rows["node"].to_numpy())) for index, rows in enumerate(columns)]

    def _read_links(self, group: _Group) -> _Links:
        with self._table.open(group.file) as parquet:
            return _Links(parquet.read_row_group(group.index, use_threads=False))


def node_rows(prompts: Iterable[tuple[Node, int]]) -> pa.Table:
    """Return one row for each distinct node of these prompts. Each prompt comes with its time in milliseconds."""
    found: dict[int, Node] = {}
    times: list[int] = []
    for tip, time_ms in prompts:
        node: Node | None = tip
        while node and node.id not in found:
            found[node.id] = node
            node = node.parent
        new_nodes = len(found) - len(times)
        times += [time_ms * 1000] * new_nodes
    if not found:
        return _NO_NODES
    items = [astuple(node.item) for node in found.values()]
    parents = [node.parent.id if node.parent else None for node in found.values()]
    columns = dict(zip(_ITEM_FIELDS, zip(*items, strict=True), strict=True))
    return pa.table({**columns, "node": list(found), "parent": parents, "time": times}, NODES)


def _read_columns(table: Table, files: Iterable[DataFile], names: list[str]) -> pa.Table:
    parts = [table.schema.empty_table().select(names)]
    for file in files:
        with table.open(file) as parquet:
            if names[0] in parquet.schema_arrow.names:
                parts.append(parquet.read(names))
    return pa.concat_tables(parts)


def _prompt_nodes(spans: Table) -> tuple[int, Ids]:
    """Return the version of the spans, and the last node of every prompt in them."""
    version, files = spans.snapshot()
    tips = [_read_columns(spans, files, [name])[name].drop_null().to_numpy() for name in PROMPT_NODES]
    return version, np.concatenate(tips)


def _is_in_sorted(ids: Ids, sorted_ids: Ids) -> NDArray[np.bool_]:
    places = np.minimum(np.searchsorted(sorted_ids, ids), len(sorted_ids) - 1)
    found: NDArray[np.bool_] = sorted_ids[places] == ids
    return found


def _build_tree(rows: dict[int, tuple[int | None, Item]], known: Mapping[int, Node]) -> dict[int, Node]:
    """Link rows of (parent id, item) into nodes, from the roots and the known nodes down."""
    children: dict[int | None, list[int]] = {}
    for node_id, (parent, _) in rows.items():
        children.setdefault(parent, []).append(node_id)
    nodes: dict[int, Node] = {}
    waiting: list[Node | None] = [None]
    waiting += [known[parent] for parent in children if parent is not None and parent in known]
    while waiting:
        parent_node = waiting.pop()
        parent_id = parent_node.id if parent_node else None
        for node_id in children.get(parent_id, ()):
            _, item = rows[node_id]
            nodes[node_id] = Node(parent_node, item, node_id)
            waiting.append(nodes[node_id])
    return nodes

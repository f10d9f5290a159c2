"""The same views and queries on Trino. sqlglot translates them, so each figure keeps one definition."""

import itertools
import os
from collections.abc import Iterator
from datetime import UTC
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa
import sqlglot
import trino
from sqlglot import exp

from lanescope.errors import LanescopeError
from lanescope_collector.store import freshness, health, views
from lanescope_collector.store.datafiles import Damaged
from lanescope_collector.store.reader import Reader, timed_out
from lanescope_collector.store.store import Store

_TYPES = {
    "boolean": pa.bool_(),
    "integer": pa.int32(),
    "bigint": pa.int64(),
    "double": pa.float64(),
    "varchar": pa.string(),
    "timestamp": pa.timestamp("us", "UTC"),
}


def translate(sql: str) -> str:
    try:
        tree = sqlglot.parse_one(sql, read="duckdb")
    except sqlglot.errors.SqlglotError as error:
        raise LanescopeError("invalid_query", str(error).splitlines()[0]) from None
    for select in list(tree.find_all(exp.Select)):
        _zip_unnests(select)
    for literal in list(tree.find_all(exp.Literal)):
        if literal.is_number and "." in literal.name and "e" not in literal.name.lower():
            literal.set("this", literal.name + "e0")  # Trino would compute in decimals, and round.
    return tree.sql("trino", comments=False)


def _zip_unnests(select: exp.Select) -> None:
    """Move the unnests of a select list into a join, which is how Trino unnests lists side by side."""
    unnests = [column.this for column in select.expressions if isinstance(column.this, exp.Explode)]
    if unnests:
        names = [f"_item{index}" for index in range(len(unnests))]
        alias = exp.TableAlias(this=exp.to_identifier("_items"), columns=list(map(exp.to_identifier, names)))
        joined = exp.Unnest(expressions=[unnest.this.copy() for unnest in unnests], alias=alias)
        for unnest, name in zip(unnests, names, strict=True):
            unnest.replace(exp.column(name))
        select.append("joins", exp.Join(this=joined, kind="CROSS"))


class TrinoReader(Reader):
    """Runs queries on Trino. With TRINO_PASSWORD set, it connects over HTTPS."""

    def __init__(self, store: Store, address: str) -> None:
        self.store = store
        parts = urlsplit(address)
        names = parts.path.strip("/").split("/")
        try:
            if parts.scheme != "trino" or not parts.hostname or len(names) != 2 or parts.password:
                raise ValueError
            self._where = f"{parts.hostname}:{parts.port or 8080}"
        except ValueError:
            message = "an engine's address is trino://[user@]host:port/catalog/schema. A password goes in TRINO_PASSWORD."
            raise LanescopeError("engine_unavailable", message) from None
        user = parts.username or "lanescope"
        password = os.environ.get("TRINO_PASSWORD")
        self._options: dict[str, Any] = {
            "host": parts.hostname,
            "port": parts.port or 8080,
            "user": user,
            "catalog": names[0],
            "schema": names[1],
            "timezone": "UTC",
            "max_attempts": 1,
        }
        if password:
            self._options |= {"http_scheme": "https", "auth": trino.auth.BasicAuthentication(user, password)}
        if [names[0].lower()] not in self._run("SHOW CATALOGS").fetchall():
            raise LanescopeError("engine_unavailable", f"Trino at {self._where} has no catalog {names[0]!r}.")
        self.refresh()

    def refresh(self) -> object:
        with self.store.storage_errors():
            self.store.follow_upgrade()
            self.damage = health.quick_check(self.store)
            self.lag = None if self.damage.faults else freshness.lag(self.store)
            return self.damage.versions, self.damage.faults

    def register(self) -> None:
        """Make the tables and views. Run it again after changing prices or upgrading lanescope."""
        self.store.upgrade()
        schema = self._options["schema"]
        root = self.store.location.uri
        root = f"file://{root}" if self.store.location.local else root
        quoted_schema = exp.to_identifier(schema, quoted=True).sql("trino")
        self._run(f"CREATE SCHEMA IF NOT EXISTS {quoted_schema}").fetchall()
        known = {name for (name,) in self._run("SHOW TABLES").fetchall()}
        for table in self.store.tables:
            trino_name = f"_{table}"
            if trino_name in known:
                arguments = views.literal((schema, trino_name))
                self._run(f"CALL system.unregister_table({arguments})").fetchall()
            arguments = views.literal((schema, trino_name, f"{root}/{table}"))
            self._run(f"CALL system.register_table({arguments})").fetchall()
        # A view here cannot know which spans are still to be derived, so calls trail ingest as cache causes do.
        for name, query in views.definitions(self.store.models(), from_spans=False).items():
            self._run(f"CREATE OR REPLACE VIEW {name} AS {translate(query)}").fetchall()

    def batches(self, sql: str, size: int = 8192, seconds: float | None = None) -> Iterator[pa.RecordBatch]:
        for faults in self.damage.faults.values():
            raise Damaged(faults[0])
        cursor = self._run(translate(sql), seconds)
        try:
            for number in itertools.count():
                rows = cursor.fetchmany(size)
                if number and not rows:
                    return
                names = [column.name for column in cursor.description]
                arrays = []
                for index, column in enumerate(cursor.description):
                    # A type such as "timestamp(3) with time zone" is known by its first word.
                    kind = column.type_code.partition("(")[0].partition(" ")[0]
                    arrays.append(_array([row[index] for row in rows], kind))
                yield pa.RecordBatch.from_arrays(arrays, names)
        except (trino.exceptions.Error, trino.exceptions.HttpError, OSError) as error:
            raise self._explain(error, seconds) from None
        finally:
            cursor.close()

    def _run(self, sql: str, seconds: float | None = None) -> Any:
        limits = {"query_max_execution_time": f"{seconds}s"} if seconds else {}
        try:
            return trino.dbapi.connect(**self._options, session_properties=limits).cursor().execute(sql)
        except (trino.exceptions.Error, trino.exceptions.HttpError, OSError) as error:
            raise self._explain(error, seconds) from None

    def _explain(self, error: Any, seconds: float | None) -> LanescopeError:
        if not isinstance(error, trino.exceptions.TrinoQueryError):
            message = f"Trino at {self._where} cannot be reached ({type(error).__name__}). Check --engine and the login."
            return LanescopeError("engine_unavailable", message)
        if error.error_name == "EXCEEDED_TIME_LIMIT" and seconds:
            return timed_out(seconds)
        message = error.message
        if error.error_name in ("TABLE_NOT_FOUND", "SCHEMA_NOT_FOUND", "VIEW_IS_STALE"):
            message += ". Has `lanescope store register` been run?"
        return LanescopeError("invalid_query", message)


def _array(values: list[Any], kind: str) -> pa.Array:
    if kind == "timestamp":
        values = [value and value.replace(tzinfo=value.tzinfo or UTC).astimezone(UTC) for value in values]
    return pa.array(values, _TYPES.get(kind))

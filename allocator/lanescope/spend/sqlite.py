"""The embedded ledger: one SQLite file, shared by the processes of one host."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lanescope.errors import LanescopeError
from lanescope.spend.backend import FORMAT, Limit, check_format

APPLICATION_ID = 0x4C414E45
BUSY_SECONDS = 10
_SCHEMA = (
    "CREATE TABLE limits (tenant TEXT PRIMARY KEY, unit TEXT, units INTEGER, period TEXT) WITHOUT ROWID",
    "CREATE TABLE accounts (account TEXT PRIMARY KEY, spent INTEGER NOT NULL) WITHOUT ROWID",
    "CREATE TABLE holds (account TEXT, hold TEXT, units INTEGER, expires REAL, PRIMARY KEY (account, hold))"
    " WITHOUT ROWID",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_TOTALS = """SELECT (SELECT coalesce(sum(units), 0) FROM holds WHERE account = :account AND expires > :now),
                    coalesce((SELECT spent FROM accounts WHERE account = :account), 0)"""


class SqliteBackend:
    def __init__(self, path: str) -> None:
        self._path = path
        self._lock = threading.Lock()
        self._connections: dict[
            int, sqlite3.Connection
        ] = {}  # By process: one must not be used after a fork.

    @contextmanager
    def _database(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                database = self._connections.get(os.getpid()) or self._connect()
                if write:
                    database.execute("BEGIN IMMEDIATE")
                with database:
                    yield database
        except sqlite3.OperationalError as error:
            message = (
                f"the ledger {self._path} is unavailable: {error}. Check its folder, permissions and disk."
            )
            raise LanescopeError("ledger_unavailable", message) from error
        except sqlite3.DatabaseError as error:
            message = f"the ledger {self._path} is damaged: {error}. Restore it from a backup, or name another file."
            raise LanescopeError("ledger_damaged", message) from error

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(
            self._path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            with database:
                database.execute("BEGIN IMMEDIATE")
                if not database.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
                    for statement in _SCHEMA:
                        database.execute(statement)
                if database.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                    raise sqlite3.DatabaseError("it is another program's database")
                check_format(database.execute("PRAGMA user_version").fetchone()[0], self._path)
            _enable_wal(database)
            database.execute("PRAGMA synchronous = FULL")
        except BaseException:
            database.close()
            raise
        self._connections[os.getpid()] = database
        return database

    def set_limit(self, tenant: str, limit: Limit) -> None:
        with self._database(write=True) as database:
            database.execute(
                "REPLACE INTO limits VALUES (?, ?, ?, ?)", (tenant, limit.unit, limit.units, limit.period)
            )

    def limit(self, tenant: str) -> Limit | None:
        with self._database() as database:
            row = database.execute(
                "SELECT unit, units, period FROM limits WHERE tenant = ?", (tenant,)
            ).fetchone()
        return Limit(*row) if row else None

    def tenants(self) -> list[str]:
        with self._database() as database:
            return [tenant for (tenant,) in database.execute("SELECT tenant FROM limits")]

    def totals(self, account: str, now: float) -> tuple[int, int]:
        with self._database() as database:
            held, spent = database.execute(_TOTALS, {"account": account, "now": now}).fetchone()
        return held, spent

    def reserve(
        self, account: str, hold: str, units: int, limit: int, now: float, expires: float
    ) -> tuple[int, int]:
        with self._database(write=True) as database:
            held, spent = database.execute(_TOTALS, {"account": account, "now": now}).fetchone()
            if held + spent + units <= limit:
                database.execute("INSERT INTO holds VALUES (?, ?, ?, ?)", (account, hold, units, expires))
        return held, spent

    def settle(self, account: str, hold: str, units: int) -> None:
        with self._database(write=True) as database:
            if database.execute("DELETE FROM holds WHERE account = ? AND hold = ?", (account, hold)).rowcount:
                upsert = "INSERT INTO accounts VALUES (?, ?) ON CONFLICT DO UPDATE SET spent = spent + excluded.spent"
                database.execute(upsert, (account, units))

    def close(self) -> None:
        with self._lock:
            if database := self._connections.pop(os.getpid(), None):
                database.close()


def _enable_wal(database: sqlite3.Connection) -> None:
    # This pragma ignores the busy timeout, so processes that open a new file together must retry it.
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            database.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)

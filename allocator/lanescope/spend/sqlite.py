"""The embedded ledger: one SQLite file, shared by the processes of one host."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from lanescope.errors import LanescopeError
from lanescope.host import forks
from lanescope.spend.backend import FORMAT, Limit, check_format

APPLICATION_ID = 0x4C414E45
BUSY_SECONDS = 10
ATTEMPT_SECONDS = 0.05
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
        # SQLite keeps its own account of a file's locks, so no connection may be open in a fork.
        self._open: list[sqlite3.Connection] = []
        self._lock = forks.QuietLock(partial(_close, [] if path == ":memory:" else self._open))

    @contextmanager
    def _database(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        deadline = time.monotonic() + BUSY_SECONDS
        try:
            while True:
                with self._lock:  # Given up between attempts, so that a busy ledger does not hold up a fork.
                    try:
                        database = self._open[0] if self._open else self._connect()
                        database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                        database.execute("PRAGMA user_version")
                    except sqlite3.OperationalError as error:
                        if self._open:
                            self._open[0].rollback()
                        if (
                            error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY
                            or time.monotonic() > deadline
                        ):
                            raise
                    else:
                        with database:
                            yield database
                        return
                time.sleep(0.002)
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
            self._path, timeout=ATTEMPT_SECONDS, isolation_level=None, check_same_thread=False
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
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = FULL")
        except BaseException:
            database.close()
            raise
        self._open.append(database)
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

    def settle(self, account: str, hold: str, units: int) -> int:
        with self._database(write=True) as database:
            if database.execute("DELETE FROM holds WHERE account = ? AND hold = ?", (account, hold)).rowcount:
                upsert = "INSERT INTO accounts VALUES (?, ?) ON CONFLICT DO UPDATE SET spent = spent + excluded.spent"
                database.execute(upsert, (account, units))
            return int(
                database.execute(
                    "SELECT total(spent) FROM accounts WHERE account = ?", (account,)
                ).fetchone()[0]
            )

    def now(self) -> None:
        return None

    def close(self) -> None:
        with self._lock:
            _close(self._open)


def _close(connections: list[sqlite3.Connection]) -> None:
    while connections:
        connections.pop().close()

"""The embedded ledger: one SQLite file, shared by the processes of one host."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from lanescope.errors import LanescopeError
from lanescope.host import forks
from lanescope.spend.backend import FORMAT, HoldSize, Limit, Totals, check_format

# This is "LANE" in ASCII. It marks the file as a ledger.
APPLICATION_ID = 0x4C414E45
# A transaction waits for a busy file in short attempts, with a pause between them.
ATTEMPT_SECONDS = 0.05
PAUSE_SECONDS = 0.002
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
_SPENT = "SELECT total(spent) FROM accounts WHERE account = ?"
_CHARGE = "INSERT INTO accounts VALUES (?, ?) ON CONFLICT DO UPDATE SET spent = spent + excluded.spent"


class SqliteBackend:
    """A `Backend` in one SQLite file. It has at most one connection, which is used only under `_lock`."""

    def __init__(self, path: str, timeout: float) -> None:
        self._path = path
        self._timeout = timeout
        # This list holds the connection while one is open. The lock shares the list and not `self`, so that no
        # reference cycle keeps the file open.
        self._connections: list[sqlite3.Connection] = []
        if path == ":memory:":
            self._lock = forks.ForkBlockingLock()
        else:
            # SQLite tracks a file's locks in the process, so the connection is closed before every fork.
            self._lock = forks.ForkBlockingLock(partial(_close_all, self._connections))

    @contextmanager
    def _transaction(self, *, write: bool = False) -> Iterator[sqlite3.Connection]:
        """Run the block in one transaction, waiting for the file if another process is using it."""
        deadline = time.monotonic() + self._timeout
        with self._ledger_errors():
            while True:
                # The lock is released between attempts, so that a busy ledger does not delay a fork.
                with self._lock:
                    database = self._try_to_begin(deadline, write=write)
                    if database is not None:
                        with database:
                            yield database
                        return
                time.sleep(PAUSE_SECONDS)

    def _try_to_begin(self, deadline: float, *, write: bool) -> sqlite3.Connection | None:
        """Begin a transaction, or return None if the file is busy and there is still time to try again."""
        try:
            database = self._connections[0] if self._connections else self._connect()
            database.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            # A plain BEGIN takes no lock until the first read, so read now to learn whether the file is busy.
            database.execute("PRAGMA user_version")
        except sqlite3.OperationalError as error:
            if self._connections:
                self._connections[0].rollback()
            if _is_busy(error) and time.monotonic() <= deadline:
                return None
            raise
        return database

    @contextmanager
    def _ledger_errors(self) -> Iterator[None]:
        """Turn SQLite's errors into lanescope's."""
        try:
            yield
        except sqlite3.OperationalError as error:
            message = (
                f"the ledger {self._path} is unavailable: {error}. Check its folder, permissions and disk."
            )
            raise LanescopeError("ledger_unavailable", message) from error
        except sqlite3.DatabaseError as error:
            message = f"the ledger {self._path} is damaged: {error}. Restore it from a backup, or name another file."
            raise LanescopeError("ledger_damaged", message) from error

    def _connect(self) -> sqlite3.Connection:
        """Open the file, create the tables if it is empty, and check that it is a ledger of this format."""
        if self._path != ":memory:":
            # SQLite would let every user read a new file. If this fails, connecting says why.
            with suppress(OSError):
                Path(self._path).touch(mode=0o600, exist_ok=False)
        database = sqlite3.connect(
            self._path, timeout=ATTEMPT_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            with database:
                database.execute("BEGIN IMMEDIATE")
                if _read_integer(database, "SELECT count(*) FROM sqlite_master") == 0:
                    for statement in _SCHEMA:
                        database.execute(statement)
                if _read_integer(database, "PRAGMA application_id") != APPLICATION_ID:
                    raise sqlite3.DatabaseError("it is another program's database")
                check_format(_read_integer(database, "PRAGMA user_version"), self._path)
            database.execute("PRAGMA journal_mode = WAL")
            database.execute("PRAGMA synchronous = FULL")
        except BaseException:
            database.close()
            raise
        self._connections.append(database)
        return database

    def set_limit(self, tenant: str, limit: Limit) -> None:
        with self._transaction(write=True) as database:
            database.execute(
                "REPLACE INTO limits VALUES (?, ?, ?, ?)", (tenant, limit.unit, limit.units, limit.period)
            )

    def remove_limit(self, tenant: str) -> bool:
        with self._transaction(write=True) as database:
            return database.execute("DELETE FROM limits WHERE tenant = ?", (tenant,)).rowcount > 0

    def limit(self, tenant: str) -> Limit | None:
        with self._transaction() as database:
            row = database.execute(
                "SELECT unit, units, period FROM limits WHERE tenant = ?", (tenant,)
            ).fetchone()
        return Limit(*row) if row else None

    def tenants(self) -> list[str]:
        with self._transaction() as database:
            return [tenant for (tenant,) in database.execute("SELECT tenant FROM limits")]

    def has_limits(self) -> bool:
        with self._transaction() as database:
            return bool(_read_integer(database, "SELECT EXISTS (SELECT * FROM limits)"))

    def accounts(self, prefix: str) -> list[str]:
        with self._transaction() as database:
            rows = database.execute("SELECT account FROM accounts WHERE instr(account, ?) = 1", (prefix,))
            return [account for (account,) in rows]

    def totals(self, account: str, now: float) -> Totals:
        with self._transaction() as database:
            held, spent = database.execute(_TOTALS, {"account": account, "now": now}).fetchone()
        return Totals(held, spent)

    def reserve(
        self, account: str, hold_id: str, *, size: HoldSize, limit: int, now: float, expires: float
    ) -> Totals:
        with self._transaction(write=True) as database:
            held, spent = database.execute(_TOTALS, {"account": account, "now": now}).fetchone()
            if held + spent + size.needed <= limit:
                database.execute(
                    "INSERT INTO holds VALUES (?, ?, ?, ?)", (account, hold_id, size.held, expires)
                )
        return Totals(held, spent)

    def settle(self, account: str, hold_id: str, units: int) -> int:
        with self._transaction(write=True) as database:
            deleted = database.execute("DELETE FROM holds WHERE account = ? AND hold = ?", (account, hold_id))
            # A hold that is no longer there has been charged already.
            if deleted.rowcount:
                database.execute(_CHARGE, (account, units))
            return _read_integer(database, _SPENT, account)

    def charge(self, account: str, hold_id: str, units: int) -> int:
        # A transaction that fails writes nothing, so there is no hold, and no earlier attempt was charged.
        with self._transaction(write=True) as database:
            database.execute(_CHARGE, (account, units))
            return _read_integer(database, _SPENT, account)

    def now(self) -> None:
        return None

    def close(self) -> None:
        with self._lock:
            _close_all(self._connections)


def _read_integer(database: sqlite3.Connection, query: str, *parameters: str) -> int:
    (value,) = database.execute(query, parameters).fetchone()
    return int(value)


def _is_busy(error: sqlite3.OperationalError) -> bool:
    # The low byte of an extended error code is its primary code.
    primary_code = error.sqlite_errorcode & 0xFF
    return primary_code == sqlite3.SQLITE_BUSY


def _close_all(connections: list[sqlite3.Connection]) -> None:
    while connections:
        connections.pop().close()

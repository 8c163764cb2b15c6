"""Connections to PostgreSQL. libpq's non-blocking calls run on the event loop, so a statement needs no thread.

Every statement is a transaction of its own, so a node that freezes holds no lock. Every one can safely run twice,
because a lost connection does not say whether it ran.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, Final

import trio

from clawtrio.errors import ConfigError, StorageError
from clawtrio.jsontext import well_formed

try:
    import psycopg
    from psycopg import pq
    from psycopg.conninfo import conninfo_to_dict
except ImportError as error:
    raise ConfigError(
        "A database is configured, but its driver is missing. Install clawtrio with its `postgres` extra."
    ) from error

log = logging.getLogger("clawtrio.storage")

BlockingConnection = psycopg.Connection[Any]
DriverError = psycopg.Error
Value = str | bytes | int | float | None
Rows = list[tuple[Any, ...]]

POOL_SIZE: Final = 8
PATIENCE_S: Final = 10
_DEFAULTS: Final = {
    "connect_timeout": 5,
    "keepalives_idle": 20,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
    "target_session_attrs": "read-write",  # Of several hosts, libpq would take a standby as well.
}
_ROWS_AT_ONCE: Final = 2000
_MAX_CONNECTING: Final = 4 * POOL_SIZE  # Attempts that have been given up run on until their own timeout.
_SESSION: Final = """
SELECT set_config('search_path', 'clawtrio', false), set_config('client_min_messages', 'error', false),
    set_config('default_transaction_isolation', 'read committed', false), set_config('jit', 'off', false),
    set_config('enable_seqscan', 'off', false),
    set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), false)
"""  # Plans are kept, and one made while a table was empty would otherwise read all of it for ever.
_PASSING_STATES: Final = (b"08", b"25006", b"40", b"53", b"57")  # Connection, standby, deadlock, resources, shutdown.
_FENCED_STATE: Final = b"CT001"


class Away(StorageError):
    """The database cannot be reached. A statement that was under way may or may not have had its effect."""


class Fenced(StorageError):
    """The database no longer counts this node as the holder of its leases."""


def _integer(data: bytes) -> int:
    return int.from_bytes(data, signed=True)


_BY_TYPE_OID: Final[dict[int, Callable[[bytes], Any]]] = {
    16: lambda data: data == b"\1",
    20: _integer,
    23: _integer,
    25: bytes.decode,
}


class Connection:
    def __init__(self, opened: BlockingConnection) -> None:
        self._opened, self._pq, self._socket = opened, opened.pgconn, opened.pgconn.socket
        self._prepared: dict[str, bytes] = {}

    @property
    def is_open(self) -> bool:
        return not self._opened.closed

    def close(self) -> None:
        self._opened.close()

    def interrupt(self) -> None:
        """Have the statement that is waiting for the server raise `Away`."""
        trio.lowlevel.notify_closing(self._socket)

    async def run(self, statement: str, *values: Value) -> Rows:
        """If this is cancelled or raises `Away`, the connection is closed."""
        try:
            if (name := self._prepared.get(statement)) is None:
                self._pq.send_prepare(name := b"s%d" % len(self._prepared), statement.encode())
                await self._result()
                self._prepared[statement] = name
            sent = [value if value is None or isinstance(value, bytes) else _as_text(value) for value in values]
            formats = [int(isinstance(value, bytes)) for value in values]
            self._pq.send_query_prepared(name, sent, formats, pq.Format.BINARY)
            return await _rows(await self._result())
        except BaseException as error:
            if isinstance(error, Away) or not isinstance(error, StorageError):
                self.close()
            if isinstance(error, psycopg.Error):
                raise _away(error) from None
            if isinstance(error, trio.ClosedResourceError):
                raise _away("the connection was lost") from None
            raise

    async def notices(self) -> Iterator[str]:
        """Wait for what has been sent to the channels that this connection listens to."""
        try:
            while (first := self._pq.notifies()) is None:
                await trio.lowlevel.wait_readable(self._socket)
                self._pq.consume_input()
            return (notice.extra.decode() for notice in [first, *iter(self._pq.notifies, None)] if notice)
        except psycopg.Error as error:
            raise _away(error) from None

    async def _result(self) -> pq.abc.PGresult:
        while self._pq.flush():
            await trio.lowlevel.wait_writable(self._socket)
        results = []
        while True:
            while self._pq.is_busy():
                await trio.lowlevel.wait_readable(self._socket)
                self._pq.consume_input()
            if (result := self._pq.get_result()) is None:
                break
            results.append(result)
        for result in results:
            if result.status == pq.ExecStatus.FATAL_ERROR:
                raise _refusal(result)
        return results[0]


class Database:
    def __init__(self, url: str) -> None:
        self.name = f"clawtrio {os.urandom(8).hex()}"
        """What the server knows this process's connections by."""
        self.statements = 0
        self._settings = {**_DEFAULTS, **_parse(url), "application_name": self.name, "client_encoding": "UTF8"}
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._places = trio.Semaphore(POOL_SIZE)
        # Not the default limiter: the threads that read transcripts can fill it while they wait for a connection.
        self._connecting = trio.CapacityLimiter(_MAX_CONNECTING)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def hang_up(self) -> None:
        """After a failover the old connections can stay silent, and each would be waited for in its turn."""
        self.close()
        for connection in self._busy:
            connection.interrupt()

    def connect_plain(self) -> BlockingConnection:
        """Blocks. The connection has the server's own settings."""
        try:
            return psycopg.connect(autocommit=True, **self._settings)
        except psycopg.Error as error:
            raise _away(error) from None

    def connect_blocking(self) -> BlockingConnection:
        opened = self.connect_plain()
        try:
            opened.execute(_SESSION)
        except psycopg.Error as error:
            opened.close()
            raise _away(error) from None
        return opened

    async def connect(self) -> Connection:
        opened = await trio.to_thread.run_sync(self.connect_blocking, abandon_on_cancel=True, limiter=self._connecting)
        return Connection(opened)

    async def ask(self, statement: str, *values: Value) -> Rows:
        """Run a statement to its end, cancelled or not. Raises `StorageError`."""
        with trio.move_on_after(PATIENCE_S, shield=True):
            return await self.run(statement, *values)
        raise Away(f"The database has not answered for {PATIENCE_S} seconds.")

    async def run(self, statement: str, *values: Value) -> Rows:
        """As `ask`, for callers that bring their own deadline."""
        self.statements += 1
        try:
            self._places.acquire_nowait()
        except trio.WouldBlock:
            await self._places.acquire()
        try:
            if self._idle:
                try:
                    return await self._run_on(self._idle.pop(), statement, values)
                except Away:
                    self.close()  # The server may be back already, and then the other idle ones are as dead.
            return await self._run_on(await self.connect(), statement, values)
        finally:
            self._places.release()

    async def _run_on(self, connection: Connection, statement: str, values: tuple[Value, ...]) -> Rows:
        self._busy.add(connection)
        try:
            return await connection.run(statement, *values)
        finally:
            self._busy.remove(connection)
            if connection.is_open:
                self._idle.append(connection)


def _parse(url: str) -> dict[str, Any]:
    """libpq quotes what it cannot parse, and takes a part of a password with a bare @ or / for a host or a name."""
    try:
        settings = conninfo_to_dict(url)
        if not any("@" in str(settings.get(name, "")) for name in ("host", "port", "dbname")):
            return settings
    except (psycopg.Error, UnicodeError):
        pass
    raise ConfigError(
        "The database URL must look like postgresql://user:password@host/name, "
        "with any @, /, % or space in the password percent-encoded, and no parameter that libpq does not know."
    )


def _as_text(value: str | float) -> bytes:
    """PostgreSQL's text cannot hold NUL, and libpq would end the value there."""
    return well_formed(str(value)).replace("\0", "\ufffd").encode()


async def _rows(result: pq.abc.PGresult) -> Rows:
    readers = list(enumerate(_BY_TYPE_OID.get(result.ftype(column), bytes) for column in range(result.nfields)))
    rows = []
    for row in range(result.ntuples):
        if row and not row % _ROWS_AT_ONCE:
            await trio.lowlevel.checkpoint()
        rows.append(
            tuple(None if (data := result.get_value(row, column)) is None else read(data) for column, read in readers)
        )
    return rows


def _away(cause: object) -> Away:
    return Away(f"The database cannot be used now: {str(cause).strip().partition(chr(10))[0]}")


def _refusal(result: pq.abc.PGresult) -> StorageError:
    state = result.error_field(pq.DiagnosticField.SQLSTATE)
    words = (result.error_field(pq.DiagnosticField.MESSAGE_PRIMARY) or result.error_message).decode(errors="replace")
    if state is None or state.startswith(_PASSING_STATES):
        return _away(words)
    if state == _FENCED_STATE:
        return Fenced(words)
    log.error("The database refused a statement: %s", words)
    return StorageError(f"The database refused a statement: {words}")

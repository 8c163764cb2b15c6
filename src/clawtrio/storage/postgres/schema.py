"""Sets up the database's `clawtrio` schema, or checks that it is one that this version knows."""

from __future__ import annotations

import os
from importlib.resources import files
from typing import Final

from clawtrio.errors import ConfigError, StorageError
from clawtrio.storage.postgres.database import BlockingConnection, Database, DriverError

STEPS: Final = ("schema_1.sql", "schema_2.sql")
"""The schema's version is the number of these that have been applied. One that has been released never changes."""
OLDEST_SERVER: Final = 13
_NOTICE_PATIENCE_S: Final = 3


def prepare(database: Database) -> str:
    """Blocks. Nodes that start at once take turns. Returns the name of the channel on which they announce things."""
    try:
        _check_server(database)
        with database.connect_blocking() as connection, connection.transaction():
            connection.execute("SET LOCAL idle_in_transaction_session_timeout = '10s'")
            connection.execute("SELECT pg_advisory_xact_lock(hashtext('clawtrio'), 0)")
            _upgrade(connection)
            [(channel,)] = connection.execute("SELECT channel FROM version")
            return str(channel)
    except DriverError as error:
        raise StorageError(f"The database cannot be set up: {error.diag.message_primary or error}") from None


def _check_server(database: Database) -> None:
    """Behind a pooler that shares connections, nodes would not hear each other, and no statement would say so."""
    with database.connect_plain() as listener, database.connect_plain() as speaker:
        if listener.info.server_version < OLDEST_SERVER * 10_000:
            raise ConfigError(f"The database must be PostgreSQL {OLDEST_SERVER} or later.")
        if listener.info.parameter_status("server_encoding") != "UTF8":
            raise ConfigError("The database must have the encoding UTF8.")
        if listener.execute("SELECT WHERE pg_is_in_recovery()").rowcount:  # A standby was asked for, to read from.
            return
        channel = f"probe_{os.urandom(8).hex()}"
        listener.execute(f"LISTEN {channel}")
        speaker.execute(f"NOTIFY {channel}")
        heard = list(listener.notifies(timeout=_NOTICE_PATIENCE_S, stop_after=1))
        listener.execute(f"UNLISTEN {channel}")
    if not heard:
        raise ConfigError(
            "The database's notifications do not arrive. Connect to it directly, or through a pooler in session mode."
        )


def _upgrade(connection: BlockingConnection) -> None:
    version = 0
    if connection.execute("SELECT WHERE to_regclass('clawtrio.version') IS NOT NULL").rowcount:
        [(version,)] = connection.execute("SELECT number FROM version")
    elif connection.execute("SELECT WHERE to_regnamespace('clawtrio') IS NULL").rowcount:
        connection.execute("CREATE SCHEMA clawtrio")  # IF NOT EXISTS would need the right to create one all the same.
    if version > len(STEPS):
        raise StorageError(
            f"The database is from a newer clawtrio (schema {version}, not {len(STEPS)}). Upgrade this one."
        )
    if version < len(STEPS):
        for step in (*STEPS[version:], "functions.sql"):
            connection.execute(files(__package__).joinpath(step).read_bytes())
        connection.execute("UPDATE version SET number = %s", (len(STEPS),))

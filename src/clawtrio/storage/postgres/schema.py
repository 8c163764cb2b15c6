"""Sets up the database's `clawtrio` schema, or checks that it is one that this version knows."""

from __future__ import annotations

from importlib.resources import files
from typing import Final

from clawtrio.errors import ConfigError, StorageError
from clawtrio.storage.postgres.database import Database, DriverError

STEPS: Final = ("schema_1.sql",)
"""The schema's version is the number of these that have been applied. One that has been released never changes."""


def prepare(database: Database) -> None:
    """Blocks. Nodes that start at once take turns."""
    try:
        with database.connect_blocking() as connection, connection.transaction():
            if connection.info.parameter_status("server_encoding") != "UTF8":
                raise ConfigError("The database must have the encoding UTF8.")
            connection.execute("SET LOCAL idle_in_transaction_session_timeout = '10s'")
            connection.execute("SELECT pg_advisory_xact_lock(hashtext('clawtrio'), 0)")
            version = 0
            if connection.execute("SELECT WHERE to_regclass('clawtrio.version') IS NOT NULL").rowcount:
                [(version,)] = connection.execute("SELECT number FROM version")
            if version > len(STEPS):
                raise StorageError(
                    f"The database is from a newer clawtrio (schema {version}, not {len(STEPS)}). Upgrade this one."
                )
            for number, step in enumerate(STEPS[version:], version + 1):
                connection.execute(files(__package__).joinpath(step).read_bytes())
                connection.execute("UPDATE version SET number = %s", (number,))
    except DriverError as error:
        raise StorageError(f"The database cannot be set up: {error.diag.message_primary or error}") from None

"""Reads the jobs that OpenClaw keeps in a state directory, and changes none of its files. It all blocks."""

from __future__ import annotations

import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from clawtrio.config.files import parse_json5
from clawtrio.errors import ConfigError, StorageError
from clawtrio.jsontext import decode_json

_decoder = msgspec.json.Decoder(dict[str, Any])


def read_jobs(database: Path, old_file: Path) -> list[dict[str, Any]]:
    """From its database, or else from the file of older versions."""
    try:
        return (_from_database(database) if database.exists() else []) or _from_file(old_file)
    except (OSError, sqlite3.Error, ValueError, TypeError, ConfigError) as error:
        raise StorageError(f"OpenClaw's cron jobs in {database} or {old_file} cannot be read: {error}") from None


def _from_database(database: Path) -> list[dict[str, Any]]:
    # SQLite writes beside a database in WAL mode even to read it, so it is given a copy.
    with tempfile.TemporaryDirectory() as folder:
        for source in (database, database.with_name(f"{database.name}-wal")):
            if source.exists():
                shutil.copyfile(source, Path(folder, source.name))
        with closing(sqlite3.connect(Path(folder, database.name))) as db:
            if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'cron_jobs'").fetchone():
                return []
            query = "SELECT job_json, enabled, next_run_at_ms, last_run_at_ms FROM cron_jobs ORDER BY sort_order"
            rows = db.execute(query).fetchall()
    return [
        decode_json(job.encode(), _decoder)
        | {"enabled": bool(enabled), "state": {"nextRunAtMs": next_ms, "lastRunAtMs": last_ms}}
        for job, enabled, next_ms, last_ms in rows
    ]


def _from_file(path: Path) -> list[dict[str, Any]]:
    if not path.exists() or not (text := path.read_text(encoding="utf-8-sig")).strip():
        return []
    store = parse_json5(path, text)
    return [job for job in (store.get("jobs", []) if isinstance(store, dict) else store) if isinstance(job, dict)]

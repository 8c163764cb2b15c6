"""Whether a state directory is ours to use."""

from __future__ import annotations

import fcntl
import hashlib
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from clawtrio.config.resolved import Config
from clawtrio.errors import ConfigError, StateLocked
from clawtrio.storage.local import disk


class _OpenClawLock(msgspec.Struct, rename="camel"):
    pid: int
    start_time: int | None = None


def lock_state(config: Config) -> int:
    """Take the directory until the returned descriptor is closed, or the process ends."""
    if pid := next(_live_openclaws(config), None):
        raise StateLocked(f"OpenClaw (pid {pid}) is running on {config.state_dir}. Stop it first.")
    disk.make_folder(config.own_dir)
    fd = disk.open_private(config.own_dir / "lock", os.O_RDWR)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        holder = os.pread(fd, 16, 0).decode(errors="replace").strip() or "unknown"
        os.close(fd)
        raise StateLocked(f"Another clawtrio (pid {holder}) is using {config.state_dir}. Stop it first.") from None
    with suppress(OSError):  # The pid is only for that message, and a full disk must not keep us out.
        (config.own_dir / "port").unlink(missing_ok=True)  # An earlier gateway's, whose pid may be ours now.
        os.pwrite(fd, b"%-15d\n" % os.getpid(), 0)
    return fd


def _live_openclaws(config: Config) -> Iterator[int]:
    folder = f"openclaw-{os.getuid()}"
    name = f"gateway.{hashlib.sha256(bytes(config.path.absolute())).hexdigest()[:8]}.lock"
    temporary = {config.environ.get(variable) or "/tmp" for variable in ("TMPDIR", "TMP", "TEMP")} | {"/tmp"}
    locks = [Path(root, folder, name) for root in temporary]
    for path in [*locks, *(config.state_dir / "tmp" / folder).glob("gateway.*.lock")]:
        with suppress(OSError, OverflowError, msgspec.DecodeError):
            lock = msgspec.json.decode(path.read_bytes(), type=_OpenClawLock)
            if lock.pid > 0 and lock.pid != os.getpid() and _is_alive(lock):
                yield lock.pid


def _is_alive(lock: _OpenClawLock) -> bool:
    """False or `OSError` if the process has ended, even if another now has its pid."""
    if not Path("/proc/self").exists():
        os.kill(lock.pid, 0)
        return True
    state, *fields = Path(f"/proc/{lock.pid}/stat").read_bytes().rpartition(b")")[2].split()
    if lock.start_time is None:
        return b"openclaw" in Path(f"/proc/{lock.pid}/cmdline").read_bytes().lower()
    return state != b"Z" and int(fields[18]) == lock.start_time


def refuse_newer_layout(config: Config) -> None:
    """Starting on OpenClaw 2026.9's SQLite sessions would look as if every conversation had been forgotten."""
    for agent in map(config.agent, config.agent_ids):
        path = agent.agent_dir / "openclaw-agent.sqlite"
        if not agent.store_path.exists() and path.is_file() and _has_sessions(path):
            raise ConfigError(
                f"The sessions of agent {agent.id!r} are in {path}, as OpenClaw 2026.9 keeps them. "
                "Run `clawtrio import` to convert them first."
            )


def _has_sessions(path: Path) -> bool:
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
        return db.execute("SELECT 1 FROM session_nodes").fetchone() is not None
    return False

"""Every call by which storage changes the disk. They block, so they belong in a worker thread.

Call them as `disk.write(...)`: with all of them behind one module, a fault can be put in the place of any.
"""

from __future__ import annotations

import fcntl
import os
import sqlite3
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Final

from clawtrio.clock import iso_time
from clawtrio.errors import StorageError

# A file system may make one file's sync wait for another's data, so a big file never has much of it outstanding.
_MAX_UNSYNCED_BYTES: Final = 512 * 1024


def open_private(path: Path, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def write(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]


def open_to_append(path: Path) -> int:
    """Each write then syncs its own bytes. Syncing the file would wait for all of a big one that was just copied."""
    return open_private(path, os.O_RDWR | os.O_APPEND | os.O_DSYNC)


def append(fd: int, data: bytes) -> None:
    """Durable when it returns. `fd` is from `open_to_append`."""
    write(fd, data)
    if sys.platform == "darwin":
        sync(fd)


def truncate(fd: int, size: int) -> None:
    os.ftruncate(fd, size)


def sync(fd: int, with_times: bool = False) -> None:
    if sys.platform == "darwin":
        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # Its fsync stops at the drive's cache.
    elif with_times:
        os.fsync(fd)
    else:
        os.fdatasync(fd)


def sync_folder(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def rename(source: Path, target: Path) -> None:
    source.replace(target)


def remove(path: Path) -> None:
    path.unlink(missing_ok=True)


def commit(db: sqlite3.Connection) -> None:
    db.execute("COMMIT")


# What follows is made of the calls above.


def make_folder(path: Path) -> None:
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(0o700, exist_ok=True)
        try:
            sync_folder(path.parent)
        except OSError:
            with suppress(OSError):
                path.rmdir()  # Or the next call would take it for synced.
            raise


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    fd = open_private(path, flags)
    try:
        yield fd
    finally:
        os.close(fd)


def overwrite(path: Path, start: int, data: bytes) -> None:
    with opened(path, os.O_WRONLY) as fd:
        os.lseek(fd, start, os.SEEK_SET)
        write(fd, data)
        sync(fd)


def write_draft(path: Path, pieces: Iterable[bytes]) -> Path:
    """Write and sync the next content of `path` under another name, for `put_in_place`."""
    draft = path.with_name(f"{path.name}.clawtrio.tmp")
    make_folder(path.parent)
    remove(draft)
    try:
        with opened(draft, os.O_WRONLY | os.O_EXCL) as fd:
            unsynced = 0
            for piece in pieces:
                if unsynced > _MAX_UNSYNCED_BYTES:
                    sync(fd)
                    unsynced = 0
                write(fd, piece)
                unsynced += len(piece)
            # File times move in steps of some milliseconds. Set back, ours differs from that of any later edit.
            written = os.fstat(fd)
            os.utime(fd, ns=(written.st_atime_ns, written.st_mtime_ns - 20_000_000))
            sync(fd, True)
    except Exception:
        with suppress(OSError):
            remove(draft)
        raise
    return draft


def put_in_place(draft: Path, path: Path) -> None:
    rename(draft, path)
    sync_folder(path.parent)


def archive_name(path: Path, reason: str, now: int) -> Path:
    """A free name of the form `x.jsonl.reset.2026-07-01T04-00-00.123Z`."""
    while os.path.lexists(name := path.with_name(f"{path.name}.{reason}.{iso_time(now).replace(':', '-')}")):
        now += 1
    return name


def archive(path: Path, reason: str, now: int) -> Path:
    target = archive_name(path, reason, now)
    put_in_place(path, target)
    return target


def back_up(path: Path, target: Path) -> None:
    with path.open("rb") as file:
        put_in_place(write_draft(target, iter(lambda: file.read(_MAX_UNSYNCED_BYTES), b"")), target)


def refusal(error: OSError | sqlite3.Error) -> StorageError:
    return StorageError(f"The state directory cannot be read or written: {error}")

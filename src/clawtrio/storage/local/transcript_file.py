"""One transcript on disk. Everything here runs in a worker thread, and no file stays open."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from clawtrio.clock import iso_time
from clawtrio.storage.local import disk
from clawtrio.storage.local.paths import locate
from clawtrio.storage.rows import SessionRow
from clawtrio.transcript.branch import Branch, read_branch
from clawtrio.transcript.decoding import epoch_ms
from clawtrio.transcript.entries import Header
from clawtrio.transcript.file import encode_entries, ends_cleanly, read_header, upgrade
from clawtrio.transcript.source import BytesSource, FileSource, Source

log = logging.getLogger("clawtrio.storage")

_Version = tuple[int, int, int] | None


@contextmanager
def reading(path: Path | None) -> Iterator[Source]:
    """A transcript that is not there reads as an empty one."""
    try:
        fd = None if path is None else os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    except FileNotFoundError:
        fd = None
    try:
        yield BytesSource(b"") if fd is None else FileSource(fd)
    finally:
        if fd is not None:
            os.close(fd)


class TranscriptFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.branch = Branch()
        self.started_at: int | None = None
        """From the header."""
        self.in_step = True
        """False once somebody else is known to have changed the file, so that `branch` no longer says what it holds."""
        self.verified_at = float("-inf")
        self._version: _Version = None
        self._failed_write: tuple[int, int] | None = None

    @classmethod
    def open(cls, folder: Path, row: SessionRow, cwd: Path, now: int) -> TranscriptFile:
        if (path := locate(folder, row)) is None:
            path = folder.resolve() / f"{row.session_id}.jsonl"
            log.warning("%s is no file of this folder. It was renamed to %s.", path, disk.archive(path, "bak", now))
        with reading(path) as source:
            if pieces := upgrade(source, row.session_id, str(cwd), iso_time(row.session_started_at or now)):
                disk.back_up(path, backup := disk.archive_name(path, "bak", now))
                disk.put_in_place(disk.write_draft(path, pieces), path)
                log.info("%s was rewritten in the current format. The original is %s.", path, backup)
        file = cls(path)
        file.read()
        return file

    @property
    def size_bytes(self) -> int:
        return self._version[1] if self._version else 0

    def read(self) -> None:
        self._version = self._version_on_disk()
        with reading(self.path) as source:
            header = read_header(source)
            self.started_at = epoch_ms(header.timestamp) if header else None
            self.branch, self.in_step = read_branch(source), True

    def is_unchanged(self) -> bool:
        with suppress(OSError):
            return self._version == self._version_on_disk()
        return False

    def _version_on_disk(self) -> _Version:
        try:
            return _version(self.path.lstat())
        except FileNotFoundError:
            return None

    def append(self, header: Callable[[], Header], lines: Callable[[Source], bytes]) -> None:
        """Add lines durably. After a failure none of them is left, at the latest when the next call begins."""
        if self._version is None or not self.path.exists():
            disk.make_folder(self.path.parent)
        with disk.opened(self.path, os.O_RDWR | os.O_APPEND) as fd:
            self._take_back(fd)
            found, source = os.fstat(fd), FileSource(fd)
            if self._version != _version(found) and (self._version or found.st_size):
                self.in_step = False
            data = lines(source)
            if not source.size:
                data = encode_entries([first := header()]) + data
                self.started_at = epoch_ms(first.timestamp)
            elif not ends_cleanly(source):
                data = b"\n" + data
            try:
                disk.write(fd, data)
                disk.sync(fd)
                if not source.size:
                    disk.sync_folder(self.path.parent)
            except OSError:
                # After a failed sync the kernel may never write these bytes, though reads show them.
                self._failed_write = (found.st_ino, source.size)
                with suppress(OSError):
                    self._take_back(fd)
                raise
            self._version = _version(os.fstat(fd))

    def _take_back(self, fd: int) -> None:
        if self._failed_write is not None:
            inode, size = self._failed_write
            if (found := os.fstat(fd)).st_ino == inode and found.st_size > size:
                disk.truncate(fd, size)
            self._failed_write = None


def _version(found: os.stat_result) -> _Version:
    return found.st_ino, found.st_size, found.st_mtime_ns

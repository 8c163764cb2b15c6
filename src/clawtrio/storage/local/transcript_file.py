"""One transcript on disk. Everything here but `close` runs in a worker thread."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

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


class _Version(NamedTuple):
    inode: int
    size: int
    mtime_ns: int | None
    """None from an append until the file is closed, which saves each append a system call."""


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
        self._version: _Version | None = None
        self._failed_write: tuple[int, int] | None = None
        self._fd: int | None = None
        self._ends_cleanly = True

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
        if pieces and file.branch.cursor is None:
            log.warning("%s has no entry that can be read. A transcript is one JSON object a line.", backup)
        if count := file.branch.damaged_lines:
            log.warning("Damaged lines of %s are left out of the context: %d. See `clawtrio doctor`.", path, count)
        return file

    @property
    def size_bytes(self) -> int:
        return self._version[1] if self._version else 0

    def read(self) -> None:
        self._version = self._version_on_disk()
        with reading(self.path) as source:
            header = read_header(source)
            self.started_at = epoch_ms(header.timestamp) if header else None
            self.branch, self.in_step, self._ends_cleanly = read_branch(source), True, ends_cleanly(source)

    def is_unchanged(self) -> bool:
        try:
            return self._expects(self._version_on_disk())
        except OSError:
            return False

    def _expects(self, found: _Version | None) -> bool:
        return self._version == found or (found is not None and self._version == (found.inode, found.size, None))

    def _version_on_disk(self) -> _Version | None:
        try:
            return _version(self.path.lstat())
        except FileNotFoundError:
            return None

    def append(self, lines: bytes, header: Callable[[], Header]) -> None:
        """Add lines durably. After a failure none of them is left, at the latest when the next call begins."""
        fd = self._fd
        if fd is None or self._version is None or not self.is_unchanged():
            fd = self._reopen()
        assert self._version is not None
        inode, size, _ = self._version
        if not size:
            lines = encode_entries([first := header()]) + lines
            self.started_at = epoch_ms(first.timestamp)
        elif not self._ends_cleanly:
            lines = b"\n" + lines
        try:
            if not size:  # First, so that a file with anything in it has a name that lasts, however this ends.
                disk.sync_folder(self.path.parent)
            disk.append(fd, lines)
        except OSError:
            # After a failed sync the kernel may never write these bytes, though reads show them.
            self._failed_write = (inode, size)
            with suppress(OSError):
                self._take_back(fd)
            self.close()
            raise
        self._version, self._ends_cleanly = _Version(inode, size + len(lines), None), True

    def _reopen(self) -> int:
        self.close()
        try:
            fd = disk.open_to_append(self.path)
        except FileNotFoundError:
            disk.make_folder(self.path.parent)
            fd = disk.open_to_append(self.path)
        try:
            self._take_back(fd)
            found = os.fstat(fd)
            if not self._expects(_version(found)) and (self._version or found.st_size):
                self.in_step, self._ends_cleanly = False, ends_cleanly(FileSource(fd))
        except BaseException:
            os.close(fd)
            raise
        self._fd, self._version = fd, _version(found)
        return fd

    def _take_back(self, fd: int) -> None:
        if self._failed_write is not None:
            inode, size = self._failed_write
            if (found := os.fstat(fd)).st_ino == inode and found.st_size > size:
                disk.truncate(fd, size)
            self._failed_write = None

    def close(self) -> None:
        """Everything is synced by now, so this does not wait for the disk."""
        fd, self._fd = self._fd, None
        if fd is not None:
            with suppress(OSError):
                if self._expects(found := _version(os.fstat(fd))):
                    self._version = found
            with suppress(OSError):
                os.close(fd)


def _version(found: os.stat_result) -> _Version:
    return _Version(found.st_ino, found.st_size, found.st_mtime_ns)

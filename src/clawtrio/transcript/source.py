"""Where a transcript's bytes come from."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from clawtrio.errors import TranscriptError

_PIECE_BYTES = 256 * 1024


class Source(Protocol):
    @property
    def size(self) -> int: ...

    def read(self, offset: int, length: int) -> bytes:
        """All the bytes asked for, which lie below `size`."""


class BytesSource:
    def __init__(self, data: bytes) -> None:
        self._data, self.size = data, len(data)

    def read(self, offset: int, length: int) -> bytes:
        return self._data[offset : offset + length]


class FileSource:
    """An open file, as long as it was when this was made. The descriptor stays the caller's, and is not moved."""

    def __init__(self, fd: int) -> None:
        self._fd, self.size = fd, os.fstat(fd).st_size

    def read(self, offset: int, length: int) -> bytes:
        data = os.pread(self._fd, length, offset)
        if len(data) < length:
            raise TranscriptError("The transcript was cut short while it was being read.")
        return data


def read_pieces(source: Source, start: int, end: int) -> Iterator[bytes]:
    for offset in range(start, end, _PIECE_BYTES):
        yield source.read(offset, min(_PIECE_BYTES, end - offset))


@contextmanager
def open_source(path: str | os.PathLike[str]) -> Iterator[FileSource]:
    """Open a file to read. Raises `TranscriptError` if it is missing or cannot be read."""
    with explain_os_errors(path):
        if not stat.S_ISREG(Path(path).stat().st_mode):
            raise TranscriptError(f"{path} is not a file.")
        file = Path(path).open("rb", buffering=0)  # noqa: SIM115 (the caller's own errors must not be renamed)
    with file:
        yield FileSource(file.fileno())


@contextmanager
def explain_os_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TranscriptError(f"Cannot read {error.filename or path}: {error.strerror}.") from error

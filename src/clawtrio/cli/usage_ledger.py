"""The totals of each transcript, kept in one file, so that an unchanged transcript is not even opened."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

import msgspec
from msgspec import Struct

from clawtrio.errors import TranscriptError
from clawtrio.storage.local import disk
from clawtrio.transcript.usage import Totals, UsageTotals, find_transcripts, read_usage

WORTH_A_CHECKPOINT_BYTES: Final = 2**20


class FileUsage(Struct, array_like=True, gc=False):
    name: str
    stamp: tuple[int, int, int]
    cells: list[tuple[str, str, Totals]]
    """A day, a model and their totals."""


class _Ledger(Struct, tag="usage-ledger-1"):
    zone: str
    """Days are local ones."""
    files: dict[str, FileUsage] = {}


def read_ledger(folders: Sequence[Path], cache_dir: Path, on_progress: Callable[[int, int], None]) -> list[FileUsage]:
    path, ledger = cache_dir / "usage-ledger", _Ledger(f"{time.tzname} {time.timezone} {time.altzone}")
    known: dict[str, FileUsage] = {}
    with suppress(OSError, ValueError, msgspec.DecodeError):
        saved = msgspec.msgpack.decode(path.read_bytes(), type=_Ledger)
        known = saved.files if saved.zone == ledger.zone else {}
    entries = [entry for folder in folders for entry in find_transcripts(folder)]
    for done, entry in enumerate(entries):
        try:
            status, usage = entry.stat(), known.get(entry.path)
            stamp = status.st_ino, status.st_size, status.st_ctime_ns
            if usage is None or usage.stamp != stamp:
                on_progress(done, len(entries))
                usage = _read(entry, stamp, cache_dir if status.st_size >= WORTH_A_CHECKPOINT_BYTES else None)
            ledger.files[entry.path] = usage
        except (OSError, TranscriptError):
            if Path(entry).exists():  # A session can be reset at any moment.
                raise
    if ledger.files != known:
        with suppress(OSError, OverflowError, UnicodeError):  # That only makes the next run slower.
            disk.put_in_place(disk.write_draft(path, [msgspec.msgpack.encode(ledger)]), path)
    return list(ledger.files.values())


def _read(entry: os.DirEntry[str], stamp: tuple[int, int, int], cache_dir: Path | None) -> FileUsage:
    return FileUsage(entry.name, stamp, cells_of(read_usage(entry, cache_dir=cache_dir)))


def cells_of(usage: UsageTotals) -> list[tuple[str, str, Totals]]:
    return [(day, model, totals) for day, models in usage.by_day.items() for model, totals in models.items()]

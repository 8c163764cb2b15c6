"""The totals of each transcript, kept in one file, so that an unchanged transcript is not even opened."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Final

import msgspec
from msgspec import Struct

from clawtrio.config.resolved import Config
from clawtrio.errors import TranscriptError
from clawtrio.storage.local import disk
from clawtrio.storage.local.paths import session_folders
from clawtrio.transcript.tally import Cells, cells_of, sum_cells
from clawtrio.transcript.usage import UsageTotals, find_transcripts, read_usage

CACHE: Final = "cache/usage"
Progress = Callable[[int, int], None]


class _File(Struct, array_like=True, gc=False):
    stamp: tuple[int, int, int]
    cells: Cells


class _Ledger(Struct, tag="usage-ledger-2"):
    zone: str
    """Days are local ones."""
    files: dict[str, _File] = {}


def by_file(config: Config, on_progress: Progress) -> dict[str, Cells]:
    """Of all transcripts and archives, by path. `on_progress` is told the files done and the files in all."""
    path, ledger = config.own_dir / "cache/usage-ledger", _Ledger(f"{time.tzname} {time.timezone} {time.altzone}")
    known: dict[str, _File] = {}
    with suppress(OSError, ValueError, msgspec.DecodeError):
        saved = msgspec.msgpack.decode(path.read_bytes(), type=_Ledger)
        known = saved.files if saved.zone == ledger.zone else {}
    entries = [entry for folder in session_folders(config) for entry in find_transcripts(folder)]
    cache_dir = config.own_dir / CACHE
    for done, entry in enumerate(entries):
        try:
            status, file = entry.stat(), known.get(entry.path)
            stamp = status.st_ino, status.st_size, status.st_ctime_ns
            if file is None or file.stamp != stamp:
                on_progress(done, len(entries))
                file = _File(stamp, cells_of(read_usage(entry, cache_dir=cache_dir)))
            ledger.files[entry.path] = file
        except (OSError, TranscriptError):
            if Path(entry).exists():  # A session can be reset at any moment.
                raise
    if ledger.files != known:
        with suppress(OSError, OverflowError, UnicodeError):  # That only makes the next run slower.
            disk.put_in_place(disk.write_draft(path, [msgspec.msgpack.encode(ledger)]), path)
    return {name: file.cells for name, file in ledger.files.items()}


def by_agent(config: Config, on_progress: Progress) -> dict[str, UsageTotals]:
    files = by_file(config, on_progress)

    def under(folder: str) -> UsageTotals:
        return sum_cells(cell for path, cells in files.items() if path.startswith(folder) for cell in cells)

    return {agent: under(f"{folder}/") for folder, agent in session_folders(config).items()}

"""Room set aside for the outcomes that a full disk keeps out of the journal.

Without it, a restart before there is room would run their messages again, even those that were aborted. The file is
written over in place, which takes no new space: one outcome a line, amid zeros and the remains of earlier lines.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

import trio

from clawtrio.envelope import Outcome
from clawtrio.errors import StorageError
from clawtrio.storage.local import disk, turns
from clawtrio.storage.local.journal import Journal
from clawtrio.storage.local.threads import on_disk

RESERVE_BYTES: Final = 256 * 1024


class Reserve:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._kept: set[str] = set()
        self._used = 0

    async def empty_into(self, journal: Journal) -> None:
        """For a start, before any message is resumed. If the journal still has no room for them, the start fails."""
        content = await on_disk(turns.read_reserve, self._path)
        if content != bytes(RESERVE_BYTES):
            await journal.write(lambda db: turns.settle(db, turns.only_in_reserve(db, content), ()))
            with suppress(StorageError):  # The disk may still be full, and what is left in the file does no harm.
                await on_disk(self._make)

    async def keep(self, outcomes: Sequence[Outcome]) -> None:
        """As many as fit, if the disk lets them be written. Their senders are told either way."""
        lines, run_ids, start = b"\n", set(), self._used
        for outcome in outcomes:
            line = b"" if outcome.run_id in self._kept else turns.encode(outcome) + b"\n"
            if line and start + len(lines) + len(line) <= RESERVE_BYTES:
                lines += line
                run_ids.add(outcome.run_id)
        if not run_ids:
            return
        self._kept |= run_ids
        self._used += len(lines)
        with trio.CancelScope(shield=True), suppress(StorageError):
            await on_disk(disk.overwrite, self._path, start, lines)

    def release(self, outcomes: Sequence[Outcome]) -> None:
        """They are in the journal now."""
        self._kept.difference_update(outcome.run_id for outcome in outcomes)
        if not self._kept:
            self._used = 0

    def _make(self) -> None:
        disk.put_in_place(disk.write_draft(self._path, [bytes(RESERVE_BYTES)]), self._path)

"""Keeps one `sessions.json` and the journal's rows alike, whichever of them changes."""

from __future__ import annotations

import logging
import sqlite3
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Final, Literal

import msgspec
import trio

from clawtrio.clock import Clock
from clawtrio.storage.local import disk, edits
from clawtrio.storage.local.edits import Edit, Merged
from clawtrio.storage.local.journal import Journal, Work
from clawtrio.storage.local.paths import StorePlace, signature_of
from clawtrio.storage.local.table import Table, Touched
from clawtrio.storage.local.threads import on_disk

log = logging.getLogger("clawtrio.storage")

_ROWS_PER_WRITE: Final = 200
_COPIES_REMEMBERED: Final = 1000
_EXPORT_BYTES_PER_S: Final = 8_000_000
_OUTDATED: Final = -1
"""The stamp of a copy that must be written again whatever else happens."""


class Look(msgspec.Struct, frozen=True):
    state: Literal["current", "behind", "edited", "deleted"]
    signature: str | None


class StoreFile:
    def __init__(self, place: StorePlace, clock: Clock) -> None:
        self.place, self.table = place, Table(place)
        self._path, self._clock = place.path, clock
        self._unsettled: Look | None = None
        self._export_after = float("-inf")

    def load(self, db: sqlite3.Connection) -> None:
        """Take in what happened to the file while no gateway ran, in one transaction."""
        self.table.register(db)
        look = self.look(db)
        if look.state == "deleted":
            edit = self._read_deletion(db)
        elif look.state == "edited":
            try:
                edit = self._read_edit(db, while_stopped=True)
            except edits.Unreadable:
                self._salvage(db)  # The file itself is left for `keep_up`, which sets it aside.
                return
        else:
            return
        merge = _Merge(self, edit, look)
        for step in merge.steps():
            merge.note(step(db))

    def _salvage(self, db: sqlite3.Connection) -> None:
        if not self._was_placed(db):  # Otherwise the journal has the last good copy.
            edit = edits.compare(db, self.table, edits.salvage(self._path.read_bytes()), while_stopped=True)
            edits.take_rows(db, self.table, edit.differing, edit.seen, self._clock())

    async def keep_up(self, journal: Journal, on_edit: Callable[[Touched], None], *, is_last: bool = False) -> None:
        """Merge an edit, or write out our changes. A file that is gone or broken gets until the next call to settle."""
        look = await journal.read(self.look, slow=True)
        is_settled = is_last or look == self._unsettled
        self._unsettled = look
        if look.state in ("edited", "deleted"):
            await self._merge(journal, look, on_edit, is_settled)
            look = await journal.read(self.look, slow=True)
        if look.state == "behind" and (is_last or trio.current_time() >= self._export_after):
            with trio.CancelScope(shield=True):
                await self._export(journal, look)

    def look(self, db: sqlite3.Connection) -> Look:
        if (signature := signature_of(self._path)) is None:
            if self._was_placed(db):
                return Look("deleted", None)
            return Look("behind" if self.table.has_rows(db) else "current", None)
        query = "SELECT stamp FROM copies WHERE store = ? AND signature = ? ORDER BY seq DESC LIMIT 1"
        if not (copy := db.execute(query, (self.place.id, signature)).fetchone()):
            return Look("edited", signature)
        return Look("current" if copy[0] == self.table.stamp(db) else "behind", signature)

    def _was_placed(self, db: sqlite3.Connection) -> bool:
        return bool(db.execute("SELECT placed FROM stores WHERE id = ?", (self.place.id,)).fetchone()[0])

    # From the file

    async def _merge(self, journal: Journal, look: Look, on_edit: Callable[[Touched], None], is_settled: bool) -> None:
        if look.state == "deleted" and not is_settled:
            return
        try:
            edit = await journal.read(self._read_deletion if look.state == "deleted" else self._read_edit, slow=True)
        except edits.Unreadable as fault:
            if is_settled:
                await self._set_aside(journal, look, fault)
            return
        merge = _Merge(self, edit, look)
        for step in merge.steps():
            merge.note(await journal.write(step, lambda merged: on_edit(merged.touched)))

    def _read_edit(self, db: sqlite3.Connection, *, while_stopped: bool = False) -> Edit:
        edit = edits.compare(db, self.table, edits.split(db, self._path.read_bytes()), while_stopped=while_stopped)
        stamps = self._copy_stamps(db)
        newest = max(stamps, default=0)
        if not edit.size or edit.seen > newest:  # Whoever empties the file means all of it.
            edit.seen = newest
        elif len(stamps) < _COPIES_REMEMBERED or any(0 <= stamp <= edit.seen for stamp in stamps):
            edit.seen = min((stamp for stamp in stamps if stamp >= edit.seen), default=0)  # It saw a whole copy.
        return edit

    def _read_deletion(self, db: sqlite3.Connection) -> Edit:
        kept = disk.archive_name(self._path, "deleted", self._clock())
        disk.put_in_place(disk.write_draft(kept, self.table.pieces(db)), kept)
        log.warning("%s was deleted, so its sessions begin anew. To get them back, copy %s over it.", self._path, kept)
        edit = edits.compare(db, self.table, (), while_stopped=False)
        edit.seen = max(self._copy_stamps(db), default=0)
        return edit

    def _copy_stamps(self, db: sqlite3.Connection) -> list[int]:
        return [stamp for (stamp,) in db.execute("SELECT stamp FROM copies WHERE store = ?", (self.place.id,))]

    async def _set_aside(self, journal: Journal, look: Look, fault: edits.Unreadable) -> None:
        kept = await on_disk(disk.archive_name, self._path, "broken", self._clock())
        await on_disk(disk.back_up, self._path, kept)
        await journal.write(lambda db: self.note_copy(db, look.signature, _OUTDATED, placed=True))
        log.error("%s cannot be read (%s). It is kept as %s, and written again.", self._path, fault, kept)

    # To the file

    async def _export(self, journal: Journal, look: Look) -> None:
        draft, target, stamp, signature, size = await journal.read(self._write_draft, slow=True)
        try:
            # In the journal first, or after a crash our own copy would be taken for an edit.
            await journal.write(lambda db: self.note_copy(db, signature, stamp, placed=look.signature is not None))
            if await on_disk(self._put_in_place, draft, target, look.signature) and look.signature is None:
                await journal.write(lambda db: self._note_placed(db, True))
        finally:
            await on_disk(disk.remove, draft)
        self._export_after = trio.current_time() + size / _EXPORT_BYTES_PER_S

    def _write_draft(self, db: sqlite3.Connection) -> tuple[Path, Path, int, str | None, int]:
        target = self._path.resolve()  # A store that is a link stays one.
        stamp, draft = self.table.stamp(db), disk.write_draft(target, self.table.pieces(db))
        return draft, target, stamp, signature_of(draft), draft.stat().st_size

    def _put_in_place(self, draft: Path, target: Path, expected: str | None) -> bool:
        if is_unedited := signature_of(self._path) == expected:
            disk.put_in_place(draft, target)
        return is_unedited

    def note_copy(self, db: sqlite3.Connection, signature: str | None, stamp: int, *, placed: bool) -> None:
        store = self.place.id
        if signature is not None:
            db.execute("INSERT INTO copies (store, stamp, signature) VALUES (?, ?, ?)", (store, stamp, signature))
        db.execute(
            "DELETE FROM copies WHERE seq IN"
            " (SELECT seq FROM copies WHERE store = ? ORDER BY seq DESC LIMIT -1 OFFSET ?)",
            (store, _COPIES_REMEMBERED),
        )
        self._note_placed(db, placed)

    def _note_placed(self, db: sqlite3.Connection, placed: bool) -> None:
        db.execute("UPDATE stores SET placed = ? WHERE id = ?", (placed, self.place.id))

    def now(self) -> int:
        return self._clock()


class _Merge:
    """An edit in steps that are short enough for turns to get in between. Until the last, it can be begun again."""

    def __init__(self, file: StoreFile, edit: Edit, look: Look) -> None:
        self._file, self._edit, self._signature = file, edit, look.signature
        self._overruled: list[str] = []

    def note(self, merged: Merged) -> None:
        self._overruled += merged.overruled

    def steps(self) -> Iterator[Work[Merged]]:
        edit, table = self._edit, self._file.table
        for at in range(0, len(edit.missing), _ROWS_PER_WRITE):
            yield partial(edits.drop_rows, table=table, missing=edit.missing[at : at + _ROWS_PER_WRITE], seen=edit.seen)
        kept = list(self._overruled)
        for at in range(0, len(edit.differing), _ROWS_PER_WRITE):
            rows = edit.differing[at : at + _ROWS_PER_WRITE]
            yield partial(edits.take_rows, table=table, rows=rows, seen=edit.seen, now=self._file.now())
        yield partial(self._finish, kept=kept)
        if kept:
            log.warning(
                "%s lacks %d sessions that began after its editor read it, such as %s. They are kept: "
                "to remove them, open the file again.",
                self._file.place.path,
                len(kept),
                kept[0],
            )

    def _finish(self, db: sqlite3.Connection, kept: list[str]) -> Merged:
        stamp = _OUTDATED if self._overruled else self._edit.stamp
        self._file.note_copy(db, self._signature, stamp, placed=self._signature is not None)
        return Merged(edits.show_kept_rows(db, self._file.table, kept, self._edit.witness) if kept else {})

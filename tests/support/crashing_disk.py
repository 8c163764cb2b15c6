"""Crashes and faults at every step by which storage changes the disk.

`CrashingDisk` lets the work run to its end once. Before and after each write, sync, rename and journal commit it notes
what a crash at that moment would leave. Each of those is then put back in the state directory, to be opened and judged:

    acknowledged = []
    with CrashingDisk(state_dir, note=lambda: list(acknowledged)) as disk:
        async with open_engine(state_dir) as engine:
            acknowledged.append(await engine.submit(...))
    for crash in disk.crashes():    # The directory now holds what this crash left.
        ...                         # Everything in `crash.note` must be there.

The journal is taken as of its last commit: that SQLite survives a crash is SQLite's own to prove. A file that is not
written through storage counts as never synced, unless it is there at the start or `sync_everything` is called.
"""

import errno
import fcntl
import math
import os
import shutil
import sqlite3
import tempfile
import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from clawtrio.storage.local import disk
from clawtrio.storage.local.schema import JOURNAL_NAME

STEPS = ("write", "truncate", "sync", "sync_folder", "rename", "remove", "commit")
FOLDER = None
SYNCHRONOUS_FULL = 2


def _append_in_two_steps(fd, data):
    """The kernel makes these two steps of one call, and a power cut or an error can come between them."""
    disk.write(fd, data)
    if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DSYNC:
        disk.sync(fd)


class WatchedDisk:
    """Has `around(step, call, *args)` stand in for each step."""

    def __enter__(self):
        self._patches, lock = ExitStack(), threading.RLock()

        def watch(step, call):
            def watched(*args):
                with lock:
                    return self.around(step, call, *args)

            return watched

        for step in STEPS:
            self._patches.enter_context(mock.patch.object(disk, step, watch(step, getattr(disk, step))))
        self._patches.enter_context(mock.patch.object(disk, "append", _append_in_two_steps))
        return self

    def __exit__(self, *_):
        self._patches.close()


class FailingDisk(WatchedDisk):
    """Fails `count` steps in a row, after letting `after` of them pass. A write that fails is half done."""

    def __init__(self, after=0, count=1):
        self._after, self._count = after, count
        self.steps, self.failed = [], []

    def around(self, step, call, *args):
        self.steps.append(step)
        if not self._after < len(self.steps) <= self._after + self._count:
            return call(*args)
        self.failed.append(step)
        if step == "write":
            call(args[0], args[1][: len(args[1]) // 2])
        if step == "commit":
            raise sqlite3.OperationalError("database or disk is full")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class FullDisk(FailingDisk):
    """Fails every step but the writing over of bytes that are there, which takes no room."""

    def __init__(self):
        super().__init__(count=math.inf)
        self._overwritten = None

    def needs_room(self, step, *args):
        if step == "write":
            fd, data = args
            appends = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_APPEND
            fits = os.lseek(fd, 0, os.SEEK_CUR) + len(data) <= os.fstat(fd).st_size
            self._overwritten = fd if fits and not appends else None
        return step not in ("write", "sync") or args[0] != self._overwritten

    def around(self, step, call, *args):
        return super().around(step, call, *args) if self.needs_room(step, *args) else call(*args)


@dataclass
class Crash:
    moment: str
    damage: str
    """What is left of the unsynced. `power cut`: nothing. `torn`: all names, and half of the bytes. `killed`: all."""
    note: object
    files: dict = field(repr=False)
    journal: bytes = field(repr=False)


class CrashingDisk(WatchedDisk):
    def __init__(self, root, note=lambda: None):
        """`note` is called at each moment, in any thread, and its result is kept with that moment's crashes."""
        self._root, self._note = Path(root), note
        self._root.mkdir(parents=True, exist_ok=True)
        self._journal_path = self._root / "clawtrio" / JOURNAL_NAME
        # A second link to each file keeps its inode, by which storage knows the files that it wrote.
        self._vault = Path(tempfile.mkdtemp(dir=self._root.parent))
        self._synced_bytes, self._synced_names, self._crashes, self._moments = {}, {}, [], 0
        self.sync_everything()

    def sync_everything(self):
        for folder in [self._root, *(path for path in self._root.rglob("*") if path.is_dir())]:
            self._synced_names[folder] = self._names_in(folder)
            self._synced_bytes |= {n: self._content(n) for n in self._synced_names[folder].values() if n is not FOLDER}

    def around(self, step, call, *args):
        self.crash_here(f"before {step}")
        result = call(*args)
        if step == "sync":
            self._list(self._root, self._names_in)
            inode = os.fstat(args[0]).st_ino
            with suppress(FileNotFoundError):  # It is outside the state directory.
                self._synced_bytes[inode] = self._content(inode)
        elif step == "sync_folder":
            self._synced_names[Path(args[0])] = self._names_in(Path(args[0]))
        elif step == "commit":
            assert args[0].execute("PRAGMA synchronous").fetchone() == (SYNCHRONOUS_FULL,)
        self.crash_here(f"after {step}")
        return result

    def crash_here(self, moment):
        """Note the crashes of this moment. Call it right after an acknowledgement, which touches no disk."""
        self._moments += 1
        note = self._note()  # First: what it says was acknowledged must be in what is read after it.
        journal = self._committed_journal()
        present = self._list(self._root, self._names_in)
        synced = self._list(self._root, lambda folder: self._synced_names.get(folder, {}))
        for damage, names, content in (
            ("power cut", synced, lambda inode: self._synced_bytes.get(inode, (b"", 0))),
            ("torn", present, self._torn),
            ("killed", present, self._content),
        ):
            files = {path: inode and (inode, *content(inode)) for path, inode in names.items()}
            if not any((c.files, c.journal, c.note) == (files, journal, note) for c in self._crashes[-6:]):
                self._crashes.append(Crash(f"{self._moments}: {moment}", damage, note, files, journal))

    def crashes(self):
        assert self._crashes
        for crash in self._crashes:
            shutil.rmtree(self._root)
            self._root.mkdir()
            for path, file in crash.files.items():
                if file is FOLDER:
                    path.mkdir(0o700)
                else:
                    inode, data, mtime_ns = file
                    os.link(self._vault / str(inode), path)
                    path.write_bytes(data)
                    os.utime(path, ns=(mtime_ns, mtime_ns))
            if crash.journal and self._journal_path.parent.exists():
                self._journal_path.write_bytes(crash.journal)
            yield crash

    def _names_in(self, folder):
        names = {}
        for path in folder.iterdir():
            with suppress(FileNotFoundError):
                if path.is_dir():
                    names[path] = FOLDER
                elif not path.name.startswith(JOURNAL_NAME):
                    names[path] = inode = path.stat().st_ino
                    with suppress(FileExistsError):
                        os.link(path, self._vault / str(inode))
        return names

    def _list(self, folder, names_in):
        names = dict(names_in(folder))
        for path in [path for path, inode in names.items() if inode is FOLDER]:
            names |= self._list(path, names_in)
        return names

    def _content(self, inode):
        path = self._vault / str(inode)
        return path.read_bytes(), path.stat().st_mtime_ns

    def _torn(self, inode):
        (data, mtime_ns), (synced, _) = self._content(inode), self._synced_bytes.get(inode, (b"", 0))
        return data[: (len(synced) + len(data)) // 2], mtime_ns

    def _committed_journal(self):
        with (
            suppress(sqlite3.Error),
            closing(sqlite3.connect(f"{self._journal_path.as_uri()}?mode=ro", uri=True)) as db,
        ):
            return db.serialize()
        return b""

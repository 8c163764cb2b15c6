"""Finds and ends a child process together with everything that it started."""

from __future__ import annotations

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

import trio

MARKER: Final = "CLAWTRIO_PROCESS"
"""Set in a child's environment. Its descendants inherit it, also those that leave its process group."""

_GRACE_S: Final = 0.7
_KILL_S: Final = 3.0
_PROC: Final = Path("/proc")


class _Status(NamedTuple):
    pid: int
    parent: int
    session: int
    started: int
    zombie: bool


class Family:
    """The leader of a session and process group, and its descendants.

    Linux shows them all in /proc. Elsewhere only the process group is within reach.
    """

    def __init__(self, leader: int | None, marker: str) -> None:
        self._leader = leader
        self._marker = f"{MARKER}={marker}\0".encode()
        self._known: set[tuple[int, int]] = set()

    async def alive(self) -> bool:
        return await trio.to_thread.run_sync(self._signal, 0)

    async def end(self) -> None:
        """Send TERM, and KILL to what ignores it. Returns when all are gone, and cannot be cancelled."""
        with trio.CancelScope(shield=True):
            began, pause_s, signum = trio.current_time(), 0.002, int(signal.SIGTERM)
            while await trio.to_thread.run_sync(self._signal, signum):
                waited_s = trio.current_time() - began
                if waited_s > _GRACE_S + _KILL_S:
                    return  # It is stuck in the kernel, or belongs to another user.
                await trio.sleep(pause_s)
                pause_s = min(pause_s * 2, 0.05)
                signum = signal.SIGKILL if waited_s > _GRACE_S else 0

    def _signal(self, signum: int) -> bool:
        """Signal every member once, and tell whether there was any."""
        if not (_PROC / "self/stat").exists():
            return self._leader is not None and _send(-self._leader, signum)
        members = self._members()
        # A member that forks and exits during the scan is missed by it, but not by a signal to the group.
        if self._leader is not None and signum:
            _send(-self._leader, signum)
        for pid in members:
            with suppress(OSError):
                if os.getpgid(pid) != self._leader:
                    _send(pid, signum)
        return bool(members)

    def _members(self) -> set[int]:
        everyone = [status for name in os.listdir(_PROC) if name.isdigit() and (status := _status(int(name)))]  # noqa: PTH208
        members = {status.pid for status in everyone if self._belongs(status)}
        while children := {status.pid for status in everyone if status.parent in members} - members:
            members |= children
        # They are remembered, since nothing else may tie a process to the family once its parent is gone.
        self._known = {(status.pid, status.started) for status in everyone if status.pid in members}
        return {status.pid for status in everyone if status.pid in members and not status.zombie} - {os.getpid()}

    def _belongs(self, status: _Status) -> bool:
        if status.session == self._leader or (status.pid, status.started) in self._known:
            return True
        return self._marker in _read(status.pid, "environ")


def birth(pid: int) -> str | None:
    """When a process started, in a form that tells it from a later one with the same id. It blocks."""
    if not (_PROC / "self/stat").exists():
        asked = subprocess.run(["/bin/ps", "-o", "lstart=", "-p", str(pid)], capture_output=True, text=True, env={})
        return asked.stdout.strip() or None
    status = _status(pid)
    return status and f"{_read('sys', 'kernel/random/boot_id').decode().strip()}:{status.started}"


def _status(pid: int) -> _Status | None:
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    if not fields:
        return None
    zombie = fields[0] in b"ZX" and int(fields[17]) <= 1  # The first thread can be one while the others run on.
    return _Status(pid, int(fields[1]), int(fields[3]), int(fields[19]), zombie)


def _read(pid: int | str, name: str) -> bytes:
    try:
        with open(f"{_PROC}/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall()
    except OSError:
        return b""


def _send(target: int, signum: int) -> bool:
    try:
        os.kill(target, signum)
    except (ProcessLookupError, PermissionError):
        return False
    return True

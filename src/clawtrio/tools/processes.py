"""The commands that tools have started, from before their first instruction until their last child is gone."""

from __future__ import annotations

import math
import os
import shutil
import subprocess
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Final

import trio
from msgspec import Struct

from clawtrio.errors import StorageError, ToolError
from clawtrio.nursery import open_plain_nursery
from clawtrio.storage.api import Records
from clawtrio.tools.family import MARKER, Family, birth
from clawtrio.tools.output import Output

_MAX_PER_SESSION: Final = 64
_MAX_FINISHED: Final = 256
_DRAIN_S: Final = 0.1
_LINGER_CHECK_S: Final = 2.0

# The shell waits for a line before it runs the command, which leaves time to journal it. If the gateway dies first,
# the pipe closes and nothing runs. A session leader that opens a terminal gets it as its controlling one.
_GATE: Final = 'read -r _ && exec "$0" -c "$1"'
_GATE_TO_TERMINAL: Final = f'{_GATE} 0<>"$2"'


class Command(Struct, frozen=True, kw_only=True):
    text: str
    folder: Path
    env: dict[str, str]
    timeout_s: float
    terminal: bool = False
    takes_input: bool = False


class Job:
    """One command. Its shell may exit long before the processes that it left behind."""

    def __init__(self, command: Command, session_key: str, run_id: str, secrets: Iterable[str]) -> None:
        self.id = os.urandom(4).hex()
        self.command, self.session_key, self.run_id = command, session_key, run_id
        self.output = Output(secrets)
        self.reported = 0
        """How much of the output the model has been given."""
        self.ending: str | None = None
        self.failed = False
        self.started = trio.Event()
        self.finished = trio.Event()
        """Set when the shell has exited, and `ending` says how."""
        self.gone = trio.Event()
        """Set when none of its processes is left."""
        self.gone_at = math.inf
        self.scope = trio.CancelScope()
        self.input: trio.abc.SendStream | None = None

    def finish(self, ending: str, *, failed: bool = True) -> None:
        if self.ending is None:
            self.ending, self.failed = ending, failed
            self.started.set()
            self.finished.set()


class Processes:
    def __init__(self, nursery: trio.Nursery, records: Records, state_dir: Path) -> None:
        self._nursery, self._records = nursery, records
        # Another machine, or the original of a copied state directory, has processes that are not ours to end.
        self._kind = f"process:{os.uname().nodename}:{state_dir.resolve()}"
        self._live: list[Job] = []
        self._listed: dict[str, Job] = {}

    async def journal(self, marker: str, leader: int) -> None:
        """Note a family of processes, for `end_survivors` to find if the gateway dies before `forget`."""
        started = await trio.to_thread.run_sync(birth, leader)
        await self._records.put(self._kind, marker, {"group": leader, "started": started})

    async def forget(self, marker: str) -> None:
        with trio.CancelScope(shield=True), suppress(StorageError):  # A stale record names no process.
            await self._records.put(self._kind, marker, None)

    async def end_survivors(self) -> None:
        """End what was left running by a gateway that crashed."""

        async def end(marker: str, group: int, started: str | None) -> None:
            same = started is not None and await trio.to_thread.run_sync(birth, group) == started
            # This gateway may itself have been started by one of the old one's commands.
            await Family(group if same and group != os.getsid(0) else None, marker).end()
            await self.forget(marker)

        survivors = await self._records.all(self._kind)
        async with trio.open_nursery() as nursery:
            for marker, record in survivors.items():
                nursery.start_soon(end, marker, record["group"], record["started"])

    def start(self, job: Job) -> None:
        if sum(each.session_key == job.session_key for each in self._live) >= _MAX_PER_SESSION:
            raise ToolError(f"This session has {_MAX_PER_SESSION} commands running. End some of them first.")
        self._live.append(job)
        self._nursery.start_soon(self._supervise, job)

    def enlist(self, job: Job) -> None:
        """Keep a job for the `process` tool. Of those that have ended, only the latest are kept."""
        self._listed[job.id] = job
        for old in [each for each in self._listed.values() if each.gone.is_set()][:-_MAX_FINISHED]:
            self.delist(old)

    def delist(self, job: Job) -> None:
        self._listed.pop(job.id, None)

    def listed(self, session_key: str, keep_s: float) -> list[Job]:
        """A session's jobs, but for those that have been gone for `keep_s`."""
        since = trio.current_time() - keep_s
        return [job for job in self._listed.values() if job.session_key == session_key and job.gone_at > since]

    async def stop(self, chosen: Callable[[Job], bool]) -> None:
        """End jobs, and return when their processes are gone. It cannot be cancelled."""
        jobs = [job for job in self._live if chosen(job)]
        for job in jobs:
            job.scope.cancel()
        for job in jobs:
            with trio.CancelScope(shield=True):
                await job.gone.wait()

    async def stop_session(self, session_key: str) -> None:
        await self.stop(lambda job: job.session_key == session_key)
        self._listed = {name: job for name, job in self._listed.items() if job.session_key != session_key}

    async def _supervise(self, job: Job) -> None:
        marker = os.urandom(12).hex()
        try:
            with ExitStack() as descriptors:
                await self._run(job, marker, descriptors)
        except Exception as error:
            job.finish(f"The command could not be started: {error}")
        finally:
            job.finish("Killed.")
            job.gone_at = trio.current_time()
            job.gone.set()
            self._live.remove(job)
            await self.forget(marker)

    async def _run(self, job: Job, marker: str, descriptors: ExitStack) -> None:
        with trio.CancelScope(shield=True):
            shell, printed = await _spawn(job.command, marker, descriptors)
        assert shell.stdin is not None
        family, emptied = Family(shell.pid, marker), False
        try:
            with job.scope:
                await self.journal(marker, shell.pid)
                await _open_gate(job, shell.stdin, printed)
                await _follow(job, shell, printed, family)
                emptied = job.ending is not None
        finally:
            with trio.CancelScope(shield=True):
                if not emptied:
                    await family.end()
                await shell.stdin.aclose()
                with trio.move_on_after(1):
                    await shell.wait()
            job.output.add(b"")
        if not job.scope.cancel_called:
            job.finish(f"Killed after the timeout of {job.command.timeout_s:g} s.")


async def _spawn(command: Command, marker: str, descriptors: ExitStack) -> tuple[trio.Process, trio.lowlevel.FdStream]:
    """Start the shell, held at its gate. The stream has what it prints, errors included."""
    shell = await trio.to_thread.run_sync(shutil.which, "bash") or "/bin/sh"
    ours, theirs = os.openpty() if command.terminal else os.pipe()
    printed = trio.lowlevel.FdStream(ours)
    descriptors.callback(printed.close)
    try:
        arguments = [_GATE, shell, command.text]
        if command.terminal:
            import termios

            termios.tcsetwinsize(theirs, (30, 120))
            arguments = [_GATE_TO_TERMINAL, shell, command.text, os.ttyname(theirs)]
        process = await trio.lowlevel.open_process(
            ["/bin/sh", "-c", *arguments],
            stdin=subprocess.PIPE,
            stdout=theirs,
            stderr=theirs,
            cwd=command.folder,
            env=command.env | {MARKER: marker},
            start_new_session=True,
        )
    finally:
        os.close(theirs)
    return process, printed


async def _open_gate(job: Job, gate: trio.abc.SendStream, printed: trio.lowlevel.FdStream) -> None:
    with suppress(trio.BrokenResourceError):
        await gate.send_all(b"\n")
    if job.command.takes_input and not job.command.terminal:
        job.input = gate
    else:
        job.input = printed if job.command.terminal else None
        await gate.aclose()
    job.started.set()


async def _follow(job: Job, shell: trio.Process, printed: trio.lowlevel.FdStream, family: Family) -> None:
    """Collect the output until the family is gone, or until the timeout if the shell is still there by then."""
    drained = trio.Event()

    async def collect() -> None:
        with suppress(trio.BrokenResourceError):  # This is how a terminal ends.
            async for data in printed:
                job.output.add(bytes(data))
        job.output.add(b"")
        drained.set()

    async with open_plain_nursery() as nursery:
        nursery.start_soon(collect)
        with trio.move_on_after(job.command.timeout_s):
            await shell.wait()
        if (code := shell.returncode) is None:
            return
        with trio.move_on_after(_DRAIN_S):  # A child that was left behind may hold the pipe open.
            await drained.wait()
        job.finish(f"Exit code {code}." if code >= 0 else f"Killed by signal {-code}.", failed=code != 0)
        while await family.alive():  # noqa: ASYNC110  They are not our children, so there is nothing to wait on.
            await trio.sleep(_LINGER_CHECK_S)

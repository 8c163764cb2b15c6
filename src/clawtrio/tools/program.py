"""A child process that is spoken to over its standard streams, and that takes all it started with it when it ends."""

from __future__ import annotations

import os
import subprocess
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Final

import trio

from clawtrio.errors import ClawtrioError
from clawtrio.nursery import open_plain_nursery
from clawtrio.tools.family import MARKER, Family

_MAX_LINE_BYTES: Final = 32 << 20
_EXIT_S: Final = 0.5


class RpcClosed(ClawtrioError):
    """The other side is gone. A request that was under way may or may not have had its effect."""


class Program:
    def __init__(self, process: trio.Process, marker: str, to_write: trio.MemorySendChannel[bytes]) -> None:
        self.process, self.marker = process, marker
        self._to_write = to_write
        self._complaint = b""

    async def send(self, data: bytes) -> None:
        with suppress(trio.BrokenResourceError, trio.ClosedResourceError):  # The reader learns why.
            await self._to_write.send(data)

    def end_input(self) -> None:
        self._to_write.close()

    async def follow(self, on_output: Callable[[bytes], None], linger_s: float = 0.1) -> None:
        """Pass its output on until it has exited or closed that, and `linger_s` more for the other of the two."""
        process, complained = self.process, trio.Event()
        assert process.stdout

        async def keep_complaint() -> None:
            assert process.stderr
            async for data in process.stderr:
                self._complaint = (self._complaint + data)[-2000:]
            complained.set()

        async def await_exit() -> None:
            await process.wait()
            wind_down()  # A child of the program may hold its pipes open.

        def wind_down() -> None:
            scope.deadline = min(scope.deadline, trio.current_time() + linger_s)

        with trio.CancelScope() as scope:
            async with open_plain_nursery() as nursery:
                nursery.start_soon(keep_complaint)
                nursery.start_soon(await_exit)
                async for data in process.stdout:
                    on_output(bytes(data))
                wind_down()
                await process.wait()
                await complained.wait()

    @property
    def ending(self) -> str:
        """How it ended, with its last words."""
        code = self.process.returncode
        ending = "It closed its output." if code is None else f"It exited with code {code}."
        last_words = self._complaint.decode(errors="replace").strip().split("\n")[-3:]
        return " ".join([ending, *last_words]).strip()


def by_line(on_line: Callable[[bytes], None]) -> Callable[[bytes], None]:
    """Turns a taker of lines into a taker of output, which raises `RpcClosed` at an endless line."""
    unfinished = bytearray()

    def feed(data: bytes) -> None:
        nonlocal unfinished
        unfinished += data
        if b"\n" in data:
            *lines, unfinished = unfinished.split(b"\n")
            for line in lines:
                on_line(bytes(line))
        if len(unfinished) > _MAX_LINE_BYTES:
            raise RpcClosed(f"It sent a message of more than {_MAX_LINE_BYTES >> 20} MiB.")

    return feed


@asynccontextmanager
async def open_program(
    argv: Sequence[str],
    *,
    env: Mapping[str, str],
    cwd: Path | None,
    marker: str | None = None,
    grace_s: float = _EXIT_S,
) -> AsyncIterator[Program]:
    """Raises `RpcClosed` if it cannot be started.

    `marker` names its `Family`. On leaving, its input is closed and it has `grace_s` to exit by itself.
    """
    marker, pipe = marker or os.urandom(12).hex(), subprocess.PIPE
    try:
        process = await trio.lowlevel.open_process(
            argv, stdin=pipe, stdout=pipe, stderr=pipe, cwd=cwd, env={**env, MARKER: marker}, start_new_session=True
        )
    except (OSError, ValueError) as error:
        raise RpcClosed(f"It could not be started: {error}") from error
    assert process.stdin
    assert process.stdout
    assert process.stderr
    # One task writes, so that a sender which is cancelled never leaves half a line.
    to_write, unwritten = trio.open_memory_channel[bytes](16)
    try:
        async with open_plain_nursery() as nursery:
            nursery.start_soon(_write, unwritten, process.stdin)
            yield Program(process, marker, to_write)
    finally:
        with trio.CancelScope(shield=True):
            await process.stdin.aclose()
            with trio.move_on_after(grace_s):
                await process.wait()
            await Family(process.pid, marker).end()
            await process.stdout.aclose()
            await process.stderr.aclose()
            with trio.move_on_after(_EXIT_S):
                await process.wait()


async def _write(pieces: trio.MemoryReceiveChannel[bytes], stdin: trio.abc.SendStream) -> None:
    with pieces, suppress(trio.BrokenResourceError):
        async for piece in pieces:
            await stdin.send_all(piece)
        await stdin.aclose()

"""Runs the `clawtrio` command: in this process, in its own, or on a terminal."""

import fcntl
import json
import os
import pty
import struct
import termios
import time
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import pyte
import trio

from clawtrio.nursery import open_plain_nursery
from tests.support.gateway import command_line

PATIENCE_S = 40


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)


def seed(state, name, said, at=None, **row):
    """A session whose messages alternate, with the ids e0, e1 and so on. Returns its transcript."""
    folder, at = state / "agents/main/sessions", at or int(time.time() * 1000)
    folder.mkdir(0o700, parents=True, exist_ok=True)
    reply = {"role": "assistant", "api": "a", "provider": "p", "model": name, "stopReason": "stop"}
    reply["usage"] = {"input": 100, "output": 10, "cacheRead": 0, "cacheWrite": 0, "cost": {"total": 0.5}}
    lines = [{"type": "session", "version": 3, "id": f"id-{name}", "cwd": "."}]
    for number, text in enumerate(said):
        message = {**(reply if number % 2 else {"role": "user"}), "content": [{"type": "text", "text": text}]}
        place = {"id": f"e{number}", "parentId": f"e{number - 1}" if number else None}
        lines.append({"type": "message", **place, "message": {**message, "timestamp": at}})
    path, store = folder / f"id-{name}.jsonl", folder / "sessions.json"
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    rows = json.loads(store.read_text()) if store.exists() else {}
    store.write_text(json.dumps({**rows, f"agent:main:{name}": {"sessionId": f"id-{name}", "updatedAt": at, **row}}))
    return path


async def run_process(state_dir, *arguments, stdin=b""):
    command, options = command_line(state_dir, *arguments)
    done = await trio.run_process(
        command, stdin=stdin, capture_stdout=True, capture_stderr=True, check=False, **options
    )
    return Result(done.returncode, done.stdout.decode(), done.stderr.decode())


class Terminal:
    """What a person would see, and would have seen scroll by."""

    def __init__(self, stream, process, columns, rows):
        self.process, self.received = process, b""
        self._stream, self._screen = stream, pyte.HistoryScreen(columns, rows, history=100_000)
        self._parser = pyte.ByteStream(self._screen)

    @property
    def text(self):
        earlier = ("".join(line[at].data for at in range(self._screen.columns)) for line in self._screen.history.top)
        return "\n".join(line.rstrip() for line in (*earlier, *self._screen.display))

    async def type(self, keys):
        await self._stream.send_all(keys.encode())

    async def shows(self, wanted, times=1):
        with trio.move_on_after(PATIENCE_S):
            while self.text.count(wanted) < times:
                await trio.sleep(0.03)
            return
        raise AssertionError(f"{wanted!r} is not on the screen:\n{self.text}")

    async def exit_code(self):
        with trio.fail_after(PATIENCE_S):
            return await self.process.wait()

    async def read(self):
        with suppress(trio.BrokenResourceError):
            async for data in self._stream:
                self.received += data
                self._parser.feed(data)


@asynccontextmanager
async def open_terminal(state_dir, *arguments, columns=100, rows=30):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
    command, options = command_line(state_dir, *arguments)
    options["env"] |= {"TERM": "xterm", "LANG": "C.UTF-8"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = await trio.lowlevel.open_process(command, **streams, start_new_session=True, **options)
    os.close(theirs)
    try:
        async with trio.lowlevel.FdStream(ours) as stream, open_plain_nursery() as nursery:
            terminal = Terminal(stream, process, columns, rows)
            nursery.start_soon(terminal.read)
            yield terminal
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()

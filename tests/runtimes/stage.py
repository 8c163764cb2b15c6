"""The test's end of `puppet.py`."""

import json
import sys
from pathlib import Path

import trio

from tests.support.world import MAIN
from tests.tools.harness import running

FULL = {"tools": {"exec": {"security": "full"}}}


class Stage:
    def __init__(self, world, listener, folder):
        self.world, self._listener = world, listener
        self.command = folder / "backend"
        puppet, port = Path(__file__).with_name("puppet.py"), listener.socket.getsockname()[1]
        self.command.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "{puppet}" {port} "$@"\n')
        self.command.chmod(0o700)
        self.puppets = []

    async def start(self, model, backend=None, *, fallbacks=(), server=None, defaults=None, **config):
        command = {"command": str(self.command)}
        backends = dict.fromkeys(("mine", "claude-cli"), command | (backend or {}))
        choice = {"primary": model, "fallbacks": list(fallbacks)}
        config = {
            "agents": {"defaults": {"model": choice, "cliBackends": backends, **(defaults or {})}},
            "plugins": {"entries": {"codex": {"config": {"appServer": command | (server or {})}}}},
            "messages": {"queue": {"debounceMs": 0}},
            **config,
        }
        return await self.world.start(config, model=None, providers={"own": self.world.model})

    async def next_start(self):
        with trio.fail_after(20):
            puppet = Puppet(await self._listener.accept())
        self.puppets.append(puppet)
        vars(puppet).update(await puppet.receive())
        return puppet

    async def begin(self, text, **options):
        return await self.world.send(text, **options), await self.next_start()

    async def row(self):
        return (await self.world.engine.sessions.get(MAIN)).stored

    async def stored(self, role):
        messages = [entry.get("message", {}) for entry in await self.world.entries()]
        return [message["content"] for message in messages if message.get("role") == role]


class Puppet:
    def __init__(self, stream):
        self.stream, self._unread = stream, b""

    @property
    def is_gone(self):
        """With the child that it started in a session of its own."""
        return not any(map(running, self.pids))

    def option(self, name):
        return self.args[self.args.index(name) + 1]

    async def receive(self):
        with trio.fail_after(20):
            while b"\n" not in self._unread:
                data = await self.stream.receive_some()
                assert data, "The program has ended."
                self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)

    async def whole_input(self):
        text = ""
        while line := await self.receive():
            text += line
        return text

    async def hear(self):
        return json.loads(await self.receive())

    async def write(self, *pieces):
        for piece in pieces:
            await self._order(1, piece if isinstance(piece, str) else json.dumps(piece) + "\n")

    async def exit(self, *pieces, code=0, stderr=""):
        await self.write(*pieces)
        await self._order(2, stderr)
        await self._order(None, code)

    async def _order(self, *order):
        await self.stream.send_all(json.dumps(order).encode() + b"\n")

"""Add a chat service of your own: here, datagrams of the form `name: text`. It needs no API key.

It prints:

    ada hears: Hello, Ada.
    eve hears: I do not know you yet.
"""

import tempfile
import uuid

import trio

import clawtrio
from clawtrio.testing import ScriptedModel

server, client = trio.socket.socketpair(type=trio.socket.SOCK_DGRAM)


class Datagrams(clawtrio.Channel):
    """A channel only translates. Pairing, sessions, the queue, splitting and retries are done for it."""

    name = "datagrams"
    limit = 500

    async def listen(self):
        self.link.connected()
        while True:
            sender, _, text = (await server.recv(4096)).decode().partition(": ")
            # With the service's own id for a message in place of this one, a redelivery would be ignored.
            await self.link.receive(clawtrio.Incoming(id=uuid.uuid4().hex, chat=sender, sender=sender, text=text))

    async def send(self, route, part, key):
        await server.send(f"{route.to} hears: {part.text}".encode())
        return key


async def main():
    with tempfile.TemporaryDirectory() as state_dir, server, client:
        async with (
            clawtrio.open_engine(state_dir, model=ScriptedModel("Hello, Ada."), paused=True) as engine,
            clawtrio.open_channels(engine, {Datagrams: {"allowFrom": ["ada"]}}),
        ):
            for line in ("ada: Hello!", "eve: Hello!"):
                await client.send(line.encode())
                print((await client.recv(4096)).decode().partition(" Your id")[0])


trio.run(main)

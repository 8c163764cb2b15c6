"""A real gateway on virtual time, between a fake chat service and a scripted model."""

from contextlib import asynccontextmanager

import pytest
import trio

from tests.channels.services import SERVICES
from tests.support.gateway import merged, open_served


def on(*services, having=None):
    """Run a test, which takes `scene`, on these services or else on all that have a feature."""
    chosen = services or [service for service in SERVICES if having is None or getattr(service, having)]
    return pytest.mark.parametrize("service", chosen, ids=lambda service: service.name)


async def until(condition, within_s=600):
    began_s = trio.current_time()
    with trio.fail_after(within_s):
        while not (result := condition()):
            await trio.sleep(0.05 + (trio.current_time() - began_s) / 5)
    return result


class Scene:
    def __init__(self, fake, state):
        self.fake, self.state = fake, state

    @asynccontextmanager
    async def running(self, config=None, *, connected=True, tools=(), environ=None, **settings):
        """By default the owner is in `allowFrom`, and anyone may write in the group."""
        fake = self.fake
        settings = {**fake.settings(), "allowFrom": [fake.users["owner"]], "groupPolicy": "open", **settings}
        usual = {"channels": {fake.name: settings}, "agents": {"list": [{"id": "main", "name": "Claw"}]}}
        async with open_served(self.state, merged(usual, config or {}), tools=tools, environ=environ) as served:
            self.served, self.engine, self.model = served, served.engine, served.model
            self.client = await served.connect()
            fake.gateway = served
            try:
                if connected:
                    await self.status(lambda status: status["connected"])
                yield self
            finally:
                fake.gateway = None
                fake.cut_connections()

    def open_to_all(self):
        return self.running(dmPolicy="open", allowFrom=["*", self.fake.users["owner"]])

    async def status(self, wanted=lambda status: True):
        began_s = trio.current_time()
        with trio.fail_after(600):
            while True:
                status = (await self.client.call("channels.status"))["channelAccounts"][self.fake.name][0]
                if wanted(status):
                    return status
                await trio.sleep(0.1 + (trio.current_time() - began_s) / 5)

    async def next_call(self):
        await until(lambda: self.model.held_calls)
        return await self.model.next_call()

    async def begin(self, who, text, **options):
        self.fake.say(who, text, **options)
        return await self.next_call()

    async def turn(self, who, text, reply="ok", **options):
        """Returns the model's call, once the reply has been sent."""
        call = await self.begin(who, text, **options)
        call.answer(reply)
        await self.settled()
        return call

    async def settled(self):
        await until(lambda: not len(self.engine.turns) and not self.engine.delivery.waiting)

    async def shows(self, chat, *texts):
        with trio.move_on_after(600):
            await until(lambda: self.fake.texts(chat) == list(texts), 601)
        assert self.fake.texts(chat) == list(texts)

"""A `World` with background work, and a chat service that notes what it is given."""

import json

import trio

import clawtrio
from clawtrio.automation.opening import open_automation
from clawtrio.testing import call
from tests.support.world import MAIN, World, ended

CHAT = clawtrio.Route(channel="chat", to="Ab/Cd+E=", thread_id="7")
TO_CHAT = {"channel": "chat", "to": CHAT.to, "threadId": 7}
MINUTE_MS = 60_000


def tool_names(held):
    return {tool.name for tool in held.request.tools}


class BackgroundWorld(World):
    def __init__(self, state, nursery):
        super().__init__(state, nursery)
        self.automation, self.delivered, self._open = None, [], []

    async def _hold(self, config, options, task_status):
        async def deliver(outgoing):
            self.delivered.append((outgoing.route, outgoing.text))

        options = {"model": self.model, "clock": self.clock, **options}
        try:
            async with (
                clawtrio.open_engine(self.state, config=config, paused=True, **options) as engine,
                open_automation(engine) as self.automation,
            ):
                with engine.listen(self.events.append):
                    engine.add_channel("chat", deliver)
                    engine.start()
                    task_status.started(engine)
                    await self._closing.wait()
        finally:
            self._closed.set()

    async def add_job(self, every_ms=MINUTE_MS, text=None, **spec):
        payload = {"text": text} if text else {"message": "report"}
        return await self.automation.jobs.add({"schedule": {"everyMs": every_ms}, "payload": payload, **spec})

    async def statuses(self):
        await trio.sleep(0.1)
        return [(task.kind, task.status) for task in reversed(await self.automation.tasks.page())]

    async def call_of(self, words):
        """The next model call whose news hold these words. Others stay open for a later look."""
        self._open = [held for held in self._open if not held.hung_up.is_set()]
        while not (found := [held for held in self._open if words in held.news]):
            self._open.append(await self.next_call())
        self._open.remove(found[0])
        return found[0]

    async def use(self, tool, key=MAIN, sending=None, **arguments):
        """Have a turn call one tool. Returns the result, decoded if it is JSON."""
        turn = await self.send("use a tool", key, **sending or {})
        (await self.call_of("use a tool")).answer(asked := call(tool, **arguments))
        held = await self.result_of(asked)
        held.answer("NO_REPLY")
        await ended(turn)
        return json.loads(held.news) if held.news[0] in "[{" else held.news

    async def result_of(self, asked):
        def has_it(held):
            return getattr(held.request.messages[-1], "tool_call_id", None) == asked.id

        while not (found := list(filter(has_it, self._open))):
            self._open.append(await self.next_call())
        self._open.remove(found[0])
        return found[0]

"""The real engine on a real state directory, with a scripted model and virtual time."""

import json
from datetime import datetime

import trio

import clawtrio
from clawtrio.messages import Usage
from clawtrio.testing import ScriptedModel

MAIN = "agent:main:main"
GUEST = clawtrio.Sender(id="chat:guest", name="Guest")
NOON_MS = int(datetime(2027, 1, 4, 12).timestamp() * 1000)  # Local time, far from the daily reset.


async def run_inline(function, *arguments, **_):
    """Stands in for `trio.to_thread.run_sync`, because a virtual clock jumps ahead while a thread works."""
    await trio.lowlevel.checkpoint_if_cancelled()
    try:
        return function(*arguments)
    finally:
        await trio.lowlevel.cancel_shielded_checkpoint()


def queue(**options):
    return {"messages": {"queue": options}}


def defaults(**settings):
    return {"agents": {"defaults": settings}}


def used(tokens):
    return Usage(input=tokens, output=7, total_tokens=tokens + 7)


class World:
    def __init__(self, state, nursery):
        self.state, self.workspace = state, state / "workspace"
        self.model = ScriptedModel()
        self.events = []
        self.engine = None
        self.skipped_ms = 0
        self._nursery = nursery
        self._time = trio.lowlevel.current_clock().current_time  # Unlike `trio.current_time`, it works in threads.
        self._began = self._time()

    def clock(self):
        return NOON_MS + self.skipped_ms + round((self._time() - self._began) * 1000)

    async def start(self, config=None, **options):
        self._setup = config, options
        self._closing, self._closed = trio.Event(), trio.Event()
        self.engine = await self._nursery.start(self._hold, config, options)
        return self.engine

    async def stop(self):
        if self.engine:
            self.engine = None
            self._closing.set()
            await self._closed.wait()

    async def restart(self):
        await self.stop()
        self.model = ScriptedModel(otherwise=self.model.otherwise, context_window=self.model.context_window)
        return await self.start(self._setup[0], **self._setup[1])

    async def _hold(self, config, options, task_status):
        options = {"model": self.model, "clock": self.clock, **options}
        try:
            async with clawtrio.open_engine(self.state, config=config, **options) as engine:
                with engine.listen(self.events.append):
                    task_status.started(engine)
                    await self._closing.wait()
        finally:
            self._closed.set()

    async def send(self, text, key=MAIN, **options):
        return await self.engine.submit(key, text, **options)

    async def send_all(self, *texts, **options):
        return [await self.send(text, **options) for text in texts]

    async def next_call(self, within_s=60):
        with trio.fail_after(within_s):
            return await self.model.next_call()

    async def maybe_call(self, within_s=5):
        with trio.move_on_after(within_s):
            return await self.model.next_call()
        return None

    async def begin(self, text, key=MAIN, **options):
        """Send a message and hold its model call open."""
        return await self.send(text, key, **options), await self.next_call()

    async def turn(self, text, reply="ok", key=MAIN, tokens=None, **options):
        """Run a whole turn, and return what the model was asked."""
        turn, call = await self.begin(text, key, **options)
        call.answer(reply, used(tokens) if tokens else None)
        await ended(turn)
        return call

    async def ask(self, text, key=MAIN, **options):
        return await ended(await self.send(text, key, **options))

    async def drain(self):
        """Answer calls until no more come."""
        calls = []
        while call := await self.maybe_call():
            calls.append(call)
            call.answer("ok")
        return calls

    def seen(self, kind, turn=None):
        return [e for e in self.events if isinstance(e, kind) and (turn is None or e.run_id == turn.run_id)]

    async def entries(self, key=MAIN):
        row = await self.engine.sessions.get(key)
        path = self.state / "agents" / key.split(":")[1] / "sessions" / row.session_file
        return [json.loads(line) for line in path.read_bytes().splitlines()]


async def ended(turn, within_s=600):
    with trio.fail_after(within_s):
        return await turn.outcome()

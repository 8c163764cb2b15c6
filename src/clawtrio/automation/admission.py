"""Lets background turns into the engine no faster than they can run, so that no person queues behind a crowd."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from weakref import WeakValueDictionary

import trio

from clawtrio.automation.task import Task
from clawtrio.engine.engine import Engine


def main_lane(engine: Engine) -> tuple[int, int]:
    """The width of the `main` lane, and how many of its places nobody holds or waits for."""
    lane = next(lane for lane in engine.lanes() if lane.name == "main")
    return lane.width, lane.width - lane.running - lane.waiting


class Admission:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._sessions: WeakValueDictionary[tuple[str, str], trio.Lock] = WeakValueDictionary()
        self._share_of_main = trio.Semaphore(max(main_lane(engine)[0] - 1, 1))
        self._entering_nested = trio.Lock()

    @asynccontextmanager
    async def place_for(self, task: Task) -> AsyncIterator[None]:
        """Held from before a task's turn is posted until it has ended."""
        lane = task.options.lane
        async with AsyncExitStack() as held:
            # By lane too, since a turn in one lane may wait for a turn in another.
            await held.enter_async_context(self._sessions.setdefault((task.session_key, lane), trio.Lock()))
            if lane == "main":
                await held.enter_async_context(self._share_of_main)
            elif lane == "cron-nested":
                await held.enter_async_context(self._engine.lane("cron"))
            yield

    @asynccontextmanager
    async def moment_for(self, task: Task) -> AsyncIterator[None]:
        """Held while a turn is posted. One that waited for `nested` inside a session would hold up that session."""
        if task.options.lane == "nested":
            async with self._entering_nested, self._engine.lane("nested"):
                yield
        else:
            yield

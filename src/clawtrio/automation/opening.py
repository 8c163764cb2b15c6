"""Adds background work to an engine."""

from __future__ import annotations

import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Final, Literal, ParamSpec, TypeVar

import trio

from clawtrio.automation.cron.scheduler import Scheduler
from clawtrio.automation.cron.tool import CronTool
from clawtrio.automation.heartbeats import Heartbeats
from clawtrio.automation.routes import Target, home_session, route_to
from clawtrio.automation.subagents import SessionTools
from clawtrio.automation.task import Task, title_from
from clawtrio.automation.tasks import Tasks
from clawtrio.engine.engine import Engine
from clawtrio.envelope import OWNER, Sender
from clawtrio.errors import InvalidRequest
from clawtrio.nursery import open_plain_nursery

P = ParamSpec("P")
T = TypeVar("T")

DUTY: Final = "automation"


class Automation:
    """Made by `open_automation`."""

    def __init__(self, engine: Engine, nursery: trio.Nursery) -> None:
        self.tasks, self.heartbeats = Tasks(engine, nursery), Heartbeats(engine, nursery)
        self.cron = Scheduler(engine, self.tasks, self.heartbeats, nursery)
        self.jobs = self.cron.jobs
        self.tools = (CronTool(engine, self.cron).tool, *SessionTools(engine, self.tasks).tools)
        self._engine = engine

    def share(self, name: str, function: Callable[P, Awaitable[T]]) -> Callable[P, Awaitable[T]]:
        """Among several nodes, only one has the parts. This makes a function that uses them callable on any."""
        return self._engine.nodes.on_duty(DUTY, name, function)

    @asynccontextmanager
    async def running(self, keeps_time: bool) -> AsyncIterator[None]:
        with self._engine.listen(self.tasks.hear), self._engine.listen(self.heartbeats.hear):
            await self.heartbeats.start(keeps_time)
            await self.jobs.load()
            await self.tasks.recover()
            self.cron.start(keeps_time)
            yield

    async def wake(
        self,
        text: str,
        mode: Literal["now", "next-heartbeat"] = "now",
        *,
        sender: Sender = OWNER,
        task_id: str | None = None,
        title: str | None = None,
    ) -> None:
        """Tell the main session of an event, in a turn whose answer goes to that session's last chat."""
        engine, agent_id = self._engine, self._engine.config.default_agent
        if not text.strip():
            raise InvalidRequest("The text is empty.")
        key = home_session(engine.config, agent_id)
        task = Task(
            id=task_id or str(uuid.uuid4()),
            kind="wake",
            title=title or title_from(text),
            created_at=engine.clock(),
            session_key=key,
            text=text,
            sender=sender,
            route=await route_to(engine, Target(), key),
            due_at=(self.heartbeats.next_at(agent_id) if mode == "next-heartbeat" else None) or 0,
        )
        await self.tasks.start(task)


@asynccontextmanager
async def open_automation(
    engine: Engine, *, keeps_time: bool = True, on_open: Callable[[Automation], None] = lambda _: None
) -> AsyncIterator[Automation]:
    """Run cron jobs, heartbeats and subagents for the length of an `async with` block, and offer their tools.

    Open the engine with `paused=True` and start it inside the block, so that resumed turns find the tools.
    Without `keeps_time`, jobs can be read and changed, but neither they nor heartbeats fall due.
    `on_open` is the place to add watchers: among several nodes it is called whenever this one takes the work over.
    """
    if engine.nodes.are_several:
        from clawtrio.automation.shared import SharedAutomation

        shared = SharedAutomation(engine, keeps_time, on_open)
        async with shared.taking_turns():
            yield shared
        return
    async with open_plain_nursery() as nursery:
        automation = Automation(engine, nursery)
        for tool in automation.tools:
            engine.add_tool(tool)
        on_open(automation)
        async with automation.running(keeps_time):
            yield automation

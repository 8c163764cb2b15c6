"""Background work among several nodes: one runs all of it, and the others hand it what they are asked."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import partial
from typing import Any

from msgspec import structs

from clawtrio import keys
from clawtrio.automation.opening import DUTY, Automation
from clawtrio.engine.engine import Engine
from clawtrio.envelope import Inbound
from clawtrio.errors import Unavailable
from clawtrio.nursery import open_plain_nursery
from clawtrio.storage.rows import SessionRow
from clawtrio.tools.api import Content, Tool, ToolContext

Offered = list[tuple[str, tuple[str, ...]]]
"""The names and groups of tools, which is all that rights depend on."""


class SharedAutomation(Automation):
    """Its parts are made anew, from the records, each time that this node gets the duty."""

    def __init__(self, engine: Engine, keeps_time: bool, on_open: Callable[[Automation], None]) -> None:
        self._engine, self._keeps_time, self._on_open = engine, keeps_time, on_open
        self._current: Automation | None = None
        self._run_tool = self.share("tool", self._run_tool_here)

    def __getattr__(self, name: str) -> Any:
        if self._current is None:
            raise Unavailable("Another node runs the background work. Reach it through `automation.share`.")
        return getattr(self._current, name)

    @asynccontextmanager
    async def taking_turns(self) -> AsyncIterator[None]:
        async with open_plain_nursery() as unused:
            for tool in Automation(self._engine, unused).tools:
                self._engine.add_tool(structs.replace(tool, run=partial(self._hand_over, tool.name)))
        async with self._engine.nodes.duty(DUTY, self._serving):
            yield

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        async with open_plain_nursery() as nursery:
            automation = Automation(self._engine, nursery)
            self._on_open(automation)
            async with automation.running(self._keeps_time):
                self._current = automation
                try:
                    yield
                finally:
                    self._current = None

    async def _hand_over(self, name: str, arguments: dict[str, Any], context: ToolContext) -> Content:
        offered = [(tool.name, tool.groups) for tool in context.tools]
        async with context.waiting() if name == "sessions_send" else nullcontext():
            return await self._run_tool(
                name, arguments, structs.replace(context.message, images=()), context.row, offered
            )

    async def _run_tool_here(
        self, name: str, arguments: dict[str, Any], message: Inbound, row: SessionRow, offered: Offered
    ) -> Content:
        tool = next(tool for tool in self.tools if tool.name == name)
        tools = [structs.replace(tool, name=name, groups=groups) for name, groups in offered]
        return await tool.run(arguments, _Caller(self._engine, message, row, tools))


class _Caller:
    """Implements `ToolContext`, for a run that may be on another node."""

    def __init__(self, engine: Engine, message: Inbound, row: SessionRow, tools: list[Tool]) -> None:
        agent = engine.config.agent(keys.agent_of(row.key, engine.config.default_agent))
        self.message, self.row, self.tools = message, row, tools
        self.agent_id, self.workspace = agent.id, agent.workspace

    def progress(self, text: str) -> None:
        """None of these tools shows any."""

    async def approve(self, action: str) -> bool:
        return False

    def waiting(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()  # The run's own node has given its place back.

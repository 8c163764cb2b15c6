"""What a tool can see of its run, and ask of it."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

from clawtrio.engine.core import Core
from clawtrio.engine.pulse import Pulse
from clawtrio.engine.supervision import as_run_in
from clawtrio.envelope import Inbound
from clawtrio.queue.lanes import Slot
from clawtrio.storage.rows import SessionRow
from clawtrio.tools.api import Tool


class CallContext:
    """Implements `ToolContext`."""

    def __init__(
        self,
        core: Core,
        message: Inbound,
        row: SessionRow,
        slot: Slot,
        pulse: Pulse,
        show: Callable[[str], None],
        tools: Sequence[Tool] = (),
    ) -> None:
        agent = core.agent(message.session_key)
        self.message, self.row, self.tools = as_run_in(row, message), row, tools
        self.agent_id: str = agent.id
        self.workspace: Path = agent.workspace
        self._core, self._slot, self._pulse, self._show = core, slot, pulse, show
        self._over = False

    def close(self) -> None:
        """A command in the background, or an abandoned tool, can no longer speak for the run."""
        self._over = True

    def progress(self, text: str) -> None:
        if not self._over:
            self._pulse.beat()
            self._show(text)

    async def approve(self, action: str) -> bool:
        if self._over:
            return False
        # Background work may answer to any chat. Only the session's own is shown what it wants to do.
        route, stored = self.message.route, self.row.stored
        is_own_chat = (route.channel, route.to) == (stored.get("lastChannel"), stored.get("lastTo"))
        async with self.waiting():
            return await self._core.approvals._ask(
                self.message, action, self.message.options.supervised and is_own_chat
            )

    @asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        self._pulse.beat("waiting")
        try:
            async with self._slot.lent():
                yield
        finally:
            if not self._over and not self._slot.is_lent:
                self._pulse.beat("tool")

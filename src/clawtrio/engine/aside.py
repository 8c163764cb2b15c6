"""A slow command, which runs beside its session's turns and is stopped as they are."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import trio

from clawtrio.engine.ledger import Ledger
from clawtrio.engine.run import StopReason
from clawtrio.envelope import Inbound


class Aside:
    def __init__(self, message: Inbound, answer: Callable[[], Awaitable[None]]) -> None:
        """`answer` gives the message its outcome, unless it is cancelled first."""
        self.message = message
        self.ended = trio.Event()
        self.was_stopped = False
        self._answer, self._scope = answer, trio.CancelScope()
        self._reason: StopReason | None = None

    def stop(self, reason: StopReason) -> None:
        self._reason = reason
        self._scope.cancel()

    async def execute(self, ledger: Ledger) -> None:
        try:
            with self._scope:
                await self._answer()
            self.was_stopped = self.message.run_id in ledger.open
            if self.was_stopped:
                with trio.CancelScope(shield=True):
                    await ledger.end([self.message], "aborted", reason=self._reason)
        finally:
            self.ended.set()

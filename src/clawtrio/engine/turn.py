"""A sender's handle on one message."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Literal

import trio

from clawtrio.envelope import Inbound, Outcome
from clawtrio.errors import ClawtrioError
from clawtrio.events import Accepted, Ended, Event


class Turn:
    def __init__(self, message: Inbound, origin: Literal["new", "recovered"] = "new") -> None:
        self.message = message
        self.origin: Literal["new", "recovered", "repeated"] = origin
        """`repeated` when the run id had been accepted before, so that nothing ran again."""
        self.arrived_s = trio.current_time()
        self._events: list[Event] = []
        self._outcome: Outcome | None = None
        self._error: ClawtrioError | None = None
        self._acknowledged = trio.Event()
        self._finished = trio.Event()
        self._news: trio.Event | None = None

    def __repr__(self) -> str:
        return f"<Turn {self.run_id} of {self.session_key}, {self._outcome.status if self._outcome else 'open'}>"

    @property
    def run_id(self) -> str:
        return self.message.run_id

    @property
    def session_key(self) -> str:
        return self.message.session_key

    @property
    def ended(self) -> bool:
        return self._outcome is not None

    @property
    def is_accepted(self) -> bool:
        return self._acknowledged.is_set() and bool(self._events)

    async def accepted(self) -> None:
        """Wait until the message is on disk. If this raises, send it again under the same run id: it runs once."""
        await self._acknowledged.wait()
        if self._error and not self._events:
            raise self._error

    async def outcome(self) -> Outcome:
        """Raises `Unavailable` if the engine closes first. The message then runs when the engine is next opened."""
        await self._finished.wait()
        if self._outcome is None:
            assert self._error
            raise self._error
        return self._outcome

    def events(self) -> AsyncIterator[Event]:
        """Every event of this turn from its beginning, however late this is called. `Ended` is the last."""
        return _Replay(self)

    def _record(self, event: Event) -> None:
        self._events.append(event)
        if isinstance(event, Ended):
            self._outcome = event.outcome
            self._finished.set()
        if isinstance(event, Accepted | Ended):
            self._acknowledged.set()
        self._wake_readers()

    def _abandon(self, error: ClawtrioError) -> None:
        self._error = error
        self._acknowledged.set()
        self._finished.set()
        self._wake_readers()

    def _wake_readers(self) -> None:
        if self._news is not None:
            self._news.set()
            self._news = None


class _Replay:
    """A class and not a generator, so that leaving an `async for` early needs no clean-up."""

    def __init__(self, turn: Turn) -> None:
        self._turn, self._seen = turn, 0

    def __aiter__(self) -> _Replay:
        return self

    async def __anext__(self) -> Event:
        turn = self._turn
        while self._seen == len(turn._events):
            if turn._finished.is_set():
                await turn.outcome()
                raise StopAsyncIteration
            if turn._news is None:
                turn._news = trio.Event()
            await turn._news.wait()
        await trio.lowlevel.checkpoint_if_cancelled()
        self._seen += 1
        return turn._events[self._seen - 1]

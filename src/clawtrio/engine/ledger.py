"""The turns that have no outcome yet, and the one place from which events go out."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Final

import trio

from clawtrio.clock import Clock
from clawtrio.engine.delivery import Delivery
from clawtrio.engine.turn import Turn
from clawtrio.envelope import Inbound, Outcome, Outgoing, Status
from clawtrio.errors import ClawtrioError, StorageError, Unavailable
from clawtrio.events import Ended, Event, Notice
from clawtrio.storage.api import Storage

log = logging.getLogger("clawtrio.engine")

Listener = Callable[[Event], None]

DISK_PATIENCE_S: Final = 10


class Ledger:
    def __init__(self, storage: Storage, delivery: Delivery, clock: Clock) -> None:
        self.open: dict[str, Turn] = {}
        self._storage, self._delivery, self._clock = storage, delivery, clock
        self._listeners: tuple[Listener, ...] = ()
        self.unwritten: dict[str, Outcome] = {}
        """Outcomes that were announced while the disk refused them."""
        self._catching_up = trio.Lock()
        self._ending: dict[str, list[trio.Event]] = {}
        """By session, the calls of `end` that are under way."""

    @contextmanager
    def listening(self, listener: Listener, *, own: bool = False) -> Iterator[None]:
        self._listeners += (listener,)
        try:
            yield
        finally:
            self._listeners = tuple(other for other in self._listeners if other is not listener)

    def publish(self, event: Event) -> None:
        if turn := self.open.get(event.run_id):
            turn._record(event)
            if isinstance(event, Ended):
                del self.open[event.run_id]
        for listener in self._listeners:
            try:
                listener(event)
            except Exception:
                log.exception("A listener failed on %s", type(event).__name__)

    def notify(self, about: Inbound, text: str, even_in_background: bool = False) -> None:
        self.publish(Notice(about.session_key, about.run_id, text))
        if even_in_background or not about.options.background:
            self._delivery.send_notice(about, text)

    def refuse(self, turn: Turn, error: ClawtrioError) -> None:
        if self.open.get(turn.run_id) is turn:
            del self.open[turn.run_id]
            turn._abandon(error)

    async def close(self) -> None:
        """For when the engine's tasks have ended: only then is it known which messages reached the disk."""
        for turn in self.open.values():
            turn._abandon(Unavailable("The engine was closed. A message that was accepted runs at its next start."))
        await self._write_unwritten()  # Taking the lock would let a cancellation skip it.

    def outcome(self, message: Inbound, status: Status, *, text: str = "", reason: str | None = None) -> Outcome:
        return Outcome(
            run_id=message.run_id,
            session_key=message.session_key,
            status=status,
            ended_at=self._clock(),
            text=text,
            reason=reason,
            command=message.command,
        )

    def announce(self, outcomes: Sequence[Outcome], outbox: Sequence[Outgoing]) -> None:
        for outcome in outcomes:
            self.publish(Ended(outcome.session_key, outcome.run_id, outcome))
        self._delivery.take(outbox)

    async def end(
        self, messages: Sequence[Inbound], status: Status, *, text: str = "", reason: str | None = None
    ) -> None:
        """Store and announce one outcome for messages that are in no transcript."""
        if not messages:
            return
        key, done = messages[0].session_key, trio.Event()
        outcomes = [self.outcome(message, status, text=text, reason=reason) for message in messages]
        self._ending.setdefault(key, []).append(done)
        try:
            self.announce(outcomes, await self.store(outcomes))
        finally:
            done.set()
            self._ending[key].remove(done)
            if not self._ending[key]:
                del self._ending[key]

    async def wait_for_ends(self, session_key: str) -> None:
        """Before a run's entries are stored, or a crash could bring back a dropped message to run after a later one."""
        for done in self._ending.get(session_key, [])[:]:
            await done.wait()

    async def store(self, outcomes: Sequence[Outcome]) -> list[Outgoing]:
        """Senders are told even when the disk is full. The write is then tried again by `catch_up`."""
        outbox: list[Outgoing] = []
        try:
            row = await self._storage.row(outcomes[0].session_key)
            outbox = self._delivery.replies([(self.open[o.run_id].message, o) for o in outcomes], row)
            await self._storage.settle(outcomes, outbox)
        except StorageError as error:
            log.error("Could not store the outcome of %s: %s", outcomes[0].run_id, error)
            self.unwritten.update((outcome.run_id, outcome) for outcome in outcomes)
        return outbox

    async def require_stored(self, session_key: str) -> None:
        """A run, a reset or a deletion waits for this, or a crash would bring older turns back after it."""
        for _ in range(DISK_PATIENCE_S):
            await self.catch_up()
            if all(outcome.session_key != session_key for outcome in self.unwritten.values()):
                return
            await trio.sleep(1)
        raise StorageError("The state directory cannot be written. The disk may be full.")

    async def catch_up(self) -> None:
        if self.unwritten:
            async with self._catching_up:  # A second write, if it failed, would hold a place in the reserve for good.
                await self._write_unwritten()

    async def _write_unwritten(self) -> None:
        if outcomes := list(self.unwritten.values()):
            with suppress(StorageError):
                await self._storage.settle(outcomes)
                for outcome in outcomes:
                    self.unwritten.pop(outcome.run_id, None)

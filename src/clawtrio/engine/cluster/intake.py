"""Any node journals a message. The holder of its session's lease collects it from the journal, in order."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Final

import trio

from clawtrio.engine.cluster.ledger import ClusterLedger
from clawtrio.engine.core import Core
from clawtrio.engine.intake import Intake, check_same_session
from clawtrio.engine.session import BusySessions, Session
from clawtrio.engine.sessions import Sessions
from clawtrio.engine.turn import Turn
from clawtrio.envelope import Outcome
from clawtrio.errors import ClawtrioError, InvalidRequest, StorageError, Unavailable
from clawtrio.queue.line import Place
from clawtrio.storage.postgres.leases import Answer
from clawtrio.storage.postgres.node import RETRY_S
from clawtrio.storage.postgres.storage import PostgresStorage

ADOPTED_AT_ONCE: Final = 16
"""Few, so that the nodes share what another has left."""


class LeasedSessions(BusySessions):
    """While a session has an object here, this node keeps its lease if it has it. Its tasks end with the term."""

    def __init__(self, core: Core, storage: PostgresStorage) -> None:
        super().__init__(core)
        self.term, self._leases = storage.node.term, storage.leases

    def wake(self, key: str) -> Session:
        if self.term.is_over and not self.closed:
            raise StorageError("This node has lost touch with the database.")
        is_new = key not in self.by_key
        session = super().wake(key)
        if is_new:
            self._leases.pin(key)
        return session

    def retire(self, key: str) -> None:
        super().retire(key)
        self._leases.unpin(key)


@dataclass(slots=True)
class Collection:
    done: trio.Event = field(default_factory=trio.Event)
    holder: int | None = None
    """The node that has the session's lease."""
    error: StorageError | None = None


class ClusterIntake(Intake):
    def __init__(self, core: Core, busy: LeasedSessions, storage: PostgresStorage, ledger: ClusterLedger) -> None:
        super().__init__(core, busy, Sessions(core, busy))  # A command runs under its session's lease already.
        self._storage, self._node, self._ledger = storage, storage.node, ledger
        self._to_collect: set[str] = set()
        self._look_again, self._is_in_doubt = trio.Event(), False
        self._node.on("mail", self._hear_of_mail)
        self._node.on("nodes", lambda _: self._look_again.set())
        for topic in ("gap", "doubt"):
            self._node.on(topic, lambda _: self._doubt())

    def send_for(self, key: str) -> Collection:
        """Join a session's line to take its lease and its messages.

        That has a task of its own: the journal gives a message once, so no caller may cancel it before all are queued.
        """
        session, collection = self._busy.wake(key), Collection()
        self._to_collect.add(key)
        session.spawn(partial(self._collect, session, session.line.join(), collection))
        return collection

    async def recover(self) -> None:
        """Adopt the sessions that have messages and no node, or a lease here that nothing looks after."""
        is_in_doubt, self._is_in_doubt = self._is_in_doubt, False
        try:
            for key in await self._storage.held_with_messages():
                if is_in_doubt or key not in self._busy.by_key:
                    self.send_for(key)
            tried: set[str] = set()
            while keys := set(await self._storage.unattended(ADOPTED_AT_ONCE)) - tried:
                tried |= keys
                for collection in [self.send_for(key) for key in keys]:
                    await collection.done.wait()
        except Unavailable:
            self._is_in_doubt = True

    async def keep_adopting(self) -> None:
        await self._core.unpaused.wait()  # Until then a session is better off with another node.
        while True:
            self._look_again = trio.Event()
            await self.recover()
            with trio.move_on_after(self._node.tick_s):
                await self._look_again.wait()
            await trio.sleep(RETRY_S)

    def _has_turns(self, key: str) -> bool:
        return super()._has_turns(key) or key in self._ledger.elsewhere

    async def _admit(self, session: Session, turn: Turn, place: Place) -> None:
        async with place:
            try:
                answer = await self._storage.leases.take(session.key, turn.message)
            except ClawtrioError as error:
                if not turn.is_accepted:
                    self._ledger.refuse(turn, error)
                return
            if not turn.is_accepted:  # The holder's word can be quicker than the database's.
                self._acknowledge(turn, answer)
            await self._queue(session, answer)

    def _acknowledge(self, turn: Turn, answer: Answer) -> None:
        try:
            if answer.is_archived:
                raise InvalidRequest(f"The session {turn.session_key} is archived.")
            if isinstance(answer.known, Outcome):
                self._repeat(turn, answer.known)
                return
            if answer.known:
                check_same_session(turn.message, answer.known.session_key)
                turn.message = answer.known
        except InvalidRequest as error:
            self._ledger.refuse(turn, error)
        else:
            self._ledger.follow(turn.message)

    async def _queue(self, session: Session, answer: Answer) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()  # A node that is stopping would fail what another can run.
        turns = [self._ledger.take(message, is_inherited) for message, is_inherited in answer.mail]
        # Ending a command takes a write, during which a run would resume without the messages that had joined it.
        for turn in sorted(
            (turn for turn in turns if turn.origin == "recovered"), key=lambda turn: turn.message.command
        ):
            await self._restore(turn.message)
        for turn in [turn for turn in turns if turn.origin == "new"]:
            try:
                await self._dispatch(session, turn, await self._storage.row(session.key))
            except ClawtrioError as error:
                await self._ledger.end([turn.message], "failed", reason=str(error))

    def _hear_of_mail(self, news: str) -> None:
        holder, _, key = news.partition(" ")
        if int(holder) == self._node.term.node_id and key not in self._to_collect:
            with suppress(Unavailable, InvalidRequest):
                self.send_for(key)

    async def _collect(self, session: Session, place: Place, collection: Collection) -> None:
        try:
            async with place:
                self._to_collect.discard(session.key)
                answer = await self._storage.leases.take(session.key)
                await self._queue(session, answer)
                collection.holder = answer.holder
        except StorageError as error:  # The storage has voiced its doubt.
            collection.error = error
        finally:
            self._to_collect.discard(session.key)
            collection.done.set()

    def _doubt(self) -> None:
        """Word of a message for one of this node's sessions may not have come."""
        self._is_in_doubt = True
        self._look_again.set()

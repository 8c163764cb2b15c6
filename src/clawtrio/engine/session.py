"""A session with work: its waiting messages, its one run, and its housekeeping. An idle session has no object."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Final

import trio

from clawtrio.engine.aside import Aside
from clawtrio.engine.choices import job_for
from clawtrio.engine.core import Core
from clawtrio.engine.flush import Snapshot
from clawtrio.engine.housekeeping import Compacted, Housekeeping, take_snapshot
from clawtrio.engine.resets import fields_after_reset
from clawtrio.engine.run import Run, StopReason
from clawtrio.envelope import OWNER, Inbound, Sender
from clawtrio.errors import Unavailable
from clawtrio.events import Queued, SessionChanged, SessionStopped, Steered
from clawtrio.queue.batch import Batch
from clawtrio.queue.inbox import Inbox
from clawtrio.queue.line import Line
from clawtrio.queue.settings import QueueRules
from clawtrio.storage.api import Claim

log = logging.getLogger("clawtrio.engine")

STOP_PATIENCE_S: Final = 15


class Session:
    def __init__(self, core: Core, key: str, busy: BusySessions) -> None:
        self.key = key
        self.line = Line()
        """Arrivals, aborts and resets take effect in the order in which they were asked for."""
        self.inbox = Inbox()
        self.run: Run | None = None
        self.housekeeping = Housekeeping(core, key, self.spawn)
        self.is_draining = False
        self._core, self._busy = core, busy
        self._users = 0
        self._asides: list[Aside] = []
        self._quiet_window = trio.CancelScope()

    @property
    def has_turns(self) -> bool:
        return bool(self.run or self.inbox)

    @contextmanager
    def in_use(self) -> Iterator[Session]:
        self._users += 1
        try:
            yield self
        finally:
            self._leave()

    def spawn(self, work: Callable[[], Awaitable[None]]) -> None:
        self._busy.nursery.start_soon(self._contain, work, name=self.key)
        self._users += 1

    def run_aside(self, aside: Aside) -> None:
        async def execute() -> None:
            try:
                await aside.execute(self._core.ledger)
            finally:
                self._asides.remove(aside)

        self.spawn(execute)
        self._asides.append(aside)

    async def enqueue(self, message: Inbound, rules: QueueRules) -> None:
        if not self.has_turns:
            self._start(Batch((message,)), was_idle=True)
            return
        run, ledger = self.run, self._core.ledger
        active, steerable = (run.lead, run.is_steerable) if run else (None, False)
        arrival = self.inbox.add(message, rules, trio.current_time(), active, steerable)
        if arrival.action == "refused":
            await ledger.end([message], "dropped", reason="overflow")
            return
        if run and arrival.action == "steered":
            ledger.publish(Steered(self.key, message.run_id, run.lead.run_id))
            if run.conversation:
                run.conversation.steered.set()
        else:
            ledger.publish(Queued(self.key, message.run_id, len(self.inbox)))
        if run and arrival.action == "interrupt":
            run.stop("interrupt")
        self._quiet_window.cancel()
        await ledger.end(
            arrival.displaced, "dropped", reason="interrupt" if arrival.action == "interrupt" else "overflow"
        )

    def restore(self, message: Inbound, rules: QueueRules) -> None:
        """Put back a message from before a restart. It was within the cap then, so it is now."""
        if self.has_turns:
            self.inbox.restore(message, rules)
        else:
            self._start(Batch((message,)), was_idle=True)

    async def abort(self, by: Sender = OWNER, run_id: str | None = None, reason: StopReason = "user") -> list[str]:
        """Stop what `by` may stop, and return its run ids once it has ended."""

        def chosen(message: Inbound) -> bool:
            return run_id in (None, message.run_id) and by.may_abort(message.sender)

        # No `await` comes before the run is stopped, so that its end cannot start a message that is being aborted.
        candidates = self.inbox if run_id is None else self.inbox.find([run_id])
        waiting, stopped, run = list(self.inbox.remove(filter(chosen, candidates))), [], self.run
        if run:
            waiting[:0] = [message for message in filter(chosen, run.messages) if run.withdraw(message)]
            if any(map(chosen, run.messages)) and by.may_abort(run.lead.sender) and run.stop(reason):
                stopped = list(run.messages)
        asides = [aside for aside in self._asides if chosen(aside.message)]
        for aside in asides:
            aside.stop(reason)
        if run_id is None:
            self._core.ledger.publish(SessionStopped(self.key, "", by))
        if run_id is None and (by.admin or stopped):
            self.housekeeping.cancel()
        self._quiet_window.cancel()
        with trio.CancelScope(shield=True):
            await self._core.ledger.end(waiting, "aborted", reason=reason)
        with trio.move_on_after(STOP_PATIENCE_S):
            if run and stopped:
                await run.ended.wait()
            for aside in asides:
                await aside.ended.wait()
            for stored in self._core.stop_notes.copy():
                await stored.wait()
        stopped += (aside.message for aside in asides if aside.was_stopped)
        return [message.run_id for message in (*waiting, *stopped)]

    async def reset(self, keep_choices: bool) -> None:
        async with self._stopped() as claim:
            await claim.restart(fields_after_reset(claim.row, keep_choices))
        self._core.ledger.publish(SessionChanged(self.key, "", "reset"))

    async def delete(self) -> list[Path]:
        async with self._stopped() as claim:
            archives = await claim.delete()
        self._core.ledger.publish(SessionChanged(self.key, "", "delete"))
        return archives

    async def compact(self, focus: str | None) -> Compacted | None:
        async def look() -> Snapshot:
            asker = Inbound(run_id="", session_key=self.key, text="", accepted_at=self._core.clock())
            async with self.transcript() as claim:
                snapshot_job = await job_for(self._core, asker, claim.row)
                return take_snapshot(claim, asker, snapshot_job)

        if await self._core.storage.row(self.key) is None:
            return None
        return await self.housekeeping.compact_now(look, focus)

    @asynccontextmanager
    async def transcript(self) -> AsyncIterator[Claim]:
        """The run's own claim if there is one, so that a look or a side entry does not wait for the run to end."""
        if self.run and self.run.conversation and self.run.is_open:
            yield self.run.conversation.claim
        else:
            async with self._core.storage.claim(self.key) as claim:
                yield claim

    def drain(self) -> None:
        """Make sure that a task is working through the queue."""
        if not self.is_draining:
            self.is_draining = True
            self.spawn(self._drain)

    def _start(self, batch: Batch, was_idle: bool) -> Run:
        self.run = Run(self._core, batch, self.inbox, self.housekeeping, was_idle)
        self.drain()
        return self.run

    async def _drain(self) -> None:
        try:
            while self.has_turns:
                if self.run is None and trio.current_time() < self.inbox.due_s:
                    with trio.CancelScope(deadline=self.inbox.due_s) as self._quiet_window:
                        await trio.sleep_forever()
                else:
                    await self._finish(self.run or self._start(self.inbox.take_turn(), was_idle=False))
        finally:
            self.is_draining = False

    async def _finish(self, run: Run) -> None:
        try:
            conclusion = await run.execute()
        except Exception:
            log.exception("Run %s of %s could not be concluded", run.lead.run_id, self.key)
            conclusion = await run.give_up()
        # The session is free before anyone hears of it, so that an answer to the reply starts at once.
        self.run = None
        self._core.ledger.announce(conclusion.outcomes, conclusion.outbox)
        run.ended.set()

    @asynccontextmanager
    async def _stopped(self) -> AsyncIterator[Claim]:
        await self.abort(reason="reset")
        await self._core.toolbox.stop_session(self.key)
        await self._core.ledger.require_stored(self.key)
        async with self._core.storage.claim(self.key) as claim:
            self.housekeeping.cancel()  # A run that was too far along to be stopped may have started some.
            yield claim
            self.housekeeping.cancel()  # What has come to wait for the claim would make a deleted session anew.

    async def _contain(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Exception:
            log.exception("Unexpected failure in session %s", self.key)
        finally:
            self._leave()

    def _leave(self) -> None:
        self._users -= 1
        if not self._users and not self.has_turns:
            self._busy.retire(self.key)


class BusySessions:
    def __init__(self, core: Core) -> None:
        self._core, self.nursery = core, core.nursery
        self.by_key: dict[str, Session] = {}
        self.closed = False

    def wake(self, key: str) -> Session:
        """Must be followed at once by `spawn`, `restore` or `in_use`, whose end lets the session go idle again."""
        if self.closed:
            raise Unavailable("The engine has been closed.")
        if key not in self.by_key:
            self.by_key[key] = Session(self._core, key, self)
        return self.by_key[key]

    def retire(self, key: str) -> None:
        del self.by_key[key]

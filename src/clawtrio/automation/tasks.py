"""Sees each background task through, across restarts.

A task is stored before anything happens, and removed last. Every step between is safe to repeat: the engine runs a
run id once, and the announcement's id follows from the task's.
"""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Final

import trio
from msgspec import structs

from clawtrio import events
from clawtrio.automation.admission import Admission
from clawtrio.automation.faults import readable, reason_for, tell_each
from clawtrio.automation.task import Task, TaskState, announcement, ended, queued
from clawtrio.automation.waiting import patiently, sleep_until
from clawtrio.engine.engine import Engine
from clawtrio.engine.turn import Turn
from clawtrio.envelope import OWNER, Outcome, Sender, Status
from clawtrio.errors import InvalidRequest, Unavailable
from clawtrio.logs import contained

log = logging.getLogger("clawtrio.automation")

MAX_OPEN: Final = 2000
MAX_ENDED: Final = 500
_OPEN, _ENDED, _UNWANTED = "task", "task-ended", "task-unwanted"


@dataclass(eq=False, slots=True)
class OpenTask:
    task: Task
    state: TaskState
    may_have_acted: bool = False
    """Whether a tool was called, so that running it again could repeat an effect."""
    is_awaited: bool = False
    """Its asker is waiting for the outcome, and needs no announcement."""
    is_unwanted: bool = False
    """Its asker was stopped, and gets no announcement."""
    is_cancelled: bool = False
    outcome: Outcome | None = None
    before_turn: trio.CancelScope = field(default_factory=trio.CancelScope)
    stored: trio.Event = field(default_factory=trio.Event)
    done: trio.Event = field(default_factory=trio.Event)

    def keep_from_starting(self) -> None:
        self.is_cancelled = True
        self.before_turn.cancel()


class Tasks:
    def __init__(self, engine: Engine, nursery: trio.Nursery) -> None:
        self.open: dict[str, OpenTask] = {}
        self.watchers: list[Callable[[TaskState], None]] = []
        """Called whenever a task's status changes."""
        self.concluders: dict[str, Callable[[OpenTask], Awaitable[None]]] = {}
        """By kind, a last step of each task. After a crash it may be repeated."""
        self._engine, self._nursery, self._admission = engine, nursery, Admission(engine)
        self._ended: dict[str, TaskState] | None = None

    async def recover(self) -> None:
        stored = await readable(self._engine, _OPEN, Task)
        # Turns that the engine has resumed get their places back first.
        for task in sorted(stored, key=lambda task: (not self._engine.turns.handle(task.id), task.created_at)):
            if task.stage == "ended" and task.id in self._engine.delivery.waiting_ids(task.route):
                task = structs.replace(task, stage="told")
            self.open[task.id] = OpenTask(task, queued(task), may_have_acted=True)
            self.open[task.id].stored.set()
        await self._finish_stopping()
        self._nursery.start_soon(self._drive_in_order, list(self.open.values()))

    async def _finish_stopping(self) -> None:
        """A crash may have come after a session or a turn was stopped, and before the tasks that it began were."""
        unwanted = await self._engine.records.all(_UNWANTED)
        for entry in sorted(self.open.values(), key=lambda entry: entry.task.created_at):
            asker = None if entry.task.is_announcement else entry.task.asker
            turn = asker and await self._engine.turns.get(asker.run_id)
            if entry.task.id in unwanted or (turn and turn.outcome and _takes_children_along(turn.outcome)):
                entry.is_unwanted = True
                await self._try_to_stop(entry)
        for task_id in unwanted.keys() - self.open.keys():
            await self._engine.records.put(_UNWANTED, task_id, None)

    async def start(self, task: Task) -> OpenTask:
        """Returns once the task is on disk. From then on its turn runs exactly once, unless it is cancelled."""
        while twin := self.open.get(task.id):
            await twin.stored.wait()
            if self.open.get(task.id) is twin or twin.outcome:
                return twin
        if len(self.open) >= MAX_OPEN and not task.is_announcement:
            raise Unavailable(f"{MAX_OPEN:,} background tasks are waiting already.")
        entry = self.open[task.id] = OpenTask(task, queued(task))
        try:
            await self._engine.records.put(_OPEN, task.id, task)
        except BaseException:
            del self.open[task.id]
            raise
        finally:
            entry.stored.set()
        self._nursery.start_soon(self._drive, entry)
        self._tell(entry.state)
        return entry

    async def get(self, task_id: str) -> TaskState | None:
        finished = await self._finished()
        return entry.state if (entry := self.open.get(task_id)) else finished.get(task_id)

    async def page(self) -> list[TaskState]:
        """The open tasks and then the latest that have ended, each the newest first."""
        finished = [state for state in (await self._finished()).values() if state.id not in self.open]
        return [*finished, *(entry.state for entry in self.open.values())][::-1]

    async def cancel(self, task_id: str, by: Sender = OWNER) -> bool:
        """Stop a task and return when it has ended. False if it had ended, or if `by` may not stop it."""
        entry = self.open.get(task_id)
        if entry is None or entry.outcome or not by.may_abort(entry.task.sender):
            return False
        await self._stop(entry)
        await entry.stored.wait()
        if task_id in self.open:
            await entry.done.wait()
        return entry.state.status == "cancelled"

    def asked_by(self, session_key: str) -> Iterator[OpenTask]:
        return (each for each in self.open.values() if each.task.asker and each.task.asker.session_key == session_key)

    def hear(self, event: events.Event) -> None:
        if isinstance(event, events.SessionStopped):
            self._stop_work_of(event.session_key, event.by)
        elif isinstance(event, events.Ended) and _takes_children_along(event.outcome):
            for child in self.asked_by(event.session_key):
                if child.task.asker and child.task.asker.run_id == event.run_id and not child.task.is_announcement:
                    self._abandon(child)
        elif isinstance(event, events.Started) and (entry := self.open.get(event.run_id)):
            self._note_start(entry)
        elif isinstance(event, events.ToolStarted) and (entry := self.open.get(event.run_id)):
            entry.may_have_acted = True

    def _note_start(self, entry: OpenTask) -> None:
        entry.state = structs.replace(entry.state, status="running", started_at=self._engine.clock())
        self._tell(entry.state)

    def _stop_work_of(self, session_key: str, by: Sender) -> None:
        """A session's descendants at any depth, and results that are on their way to it."""
        for entry in self.open.values():
            task, asker = entry.task, entry.task.asker
            while asker and asker.session_key != session_key:
                asker = asker.above
            if (asker or (task.is_announcement and task.session_key == session_key)) and by.may_abort(task.sender):
                self._abandon(entry)

    def _abandon(self, entry: OpenTask) -> None:
        if not entry.is_unwanted:
            entry.is_unwanted = True
            entry.keep_from_starting()
            self._engine.note_stop(_UNWANTED, entry.task.id)  # Stopping can take seconds, and is not waited for.
            self._nursery.start_soon(self._try_to_stop, entry)

    async def _try_to_stop(self, entry: OpenTask) -> None:
        try:
            await self._stop(entry)
        except Exception as error:
            log.warning("Task %s could not be stopped: %s", entry.task.id, reason_for(error, "Stopping a task"))

    async def _stop(self, entry: OpenTask) -> None:
        entry.keep_from_starting()
        if self._engine.turns.handle(entry.task.id):
            await self._engine.abort(entry.task.session_key, entry.task.id)

    async def _drive_in_order(self, entries: list[OpenTask]) -> None:
        for entry in entries:
            self._nursery.start_soon(self._drive, entry)
            await trio.lowlevel.checkpoint()

    async def _drive(self, entry: OpenTask) -> None:
        try:
            entry.outcome = await patiently(partial(self._run, entry))
            entry.state = ended(entry.state, entry.outcome)
            await patiently(partial(self._conclude, entry, entry.outcome))
            self._tell(entry.state)
        except Exception:
            log.exception("Task %s failed, and will be taken up at the next start", entry.task.id)
        finally:
            del self.open[entry.task.id]
            entry.done.set()

    async def _run(self, entry: OpenTask) -> Outcome:
        try:
            return await (self._run_command if entry.task.command else self._run_turn)(entry)
        except Unavailable:
            raise
        except Exception as error:
            return self._outcome(entry.task, "failed", reason_for(error, f"Task {entry.task.id}"))

    async def _run_turn(self, entry: OpenTask) -> Outcome:
        engine, task = self._engine, entry.task
        turn = engine.turns.handle(task.id)
        if not turn and (known := await engine.turns.get(task.id)) and known.outcome:
            return known.outcome
        async with AsyncExitStack() as held:
            if not entry.is_cancelled:
                with trio.CancelScope() as entry.before_turn:
                    await sleep_until(engine.clock, 0 if turn else task.due_at)
                    await held.enter_async_context(self._admission.place_for(task))
                    if not turn:
                        await self._prepare(task)
                        async with self._admission.moment_for(task):
                            turn = self._post(task)
                            await turn.accepted()
            if turn:
                return await turn.outcome()
        return self._outcome(task, "aborted", "user")

    async def _run_command(self, entry: OpenTask) -> Outcome:
        """Taken up again, after a crash or a write that failed, it goes on from its stage."""
        from clawtrio.automation.command import tell_chat

        if (outcome := entry.task.outcome) is None:
            outcome = self._outcome(entry.task, *await self._execute(entry))
            entry.task = structs.replace(entry.task, stage="ended", outcome=outcome)
        if entry.task.stage == "ended":
            await self._engine.records.put(_OPEN, entry.task.id, entry.task)
            await tell_chat(self._engine, entry.task, outcome)
            entry.task = structs.replace(entry.task, stage="told")
        await self._engine.records.put(_OPEN, entry.task.id, entry.task)
        return outcome

    async def _execute(self, entry: OpenTask) -> tuple[Status, str]:
        from clawtrio.automation.command import end_survivors, run_command

        config, task = self._engine.config, entry.task
        if task.stage == "begun":
            return await end_survivors(config, task)
        if not entry.is_cancelled:
            with trio.CancelScope() as entry.before_turn:
                async with self._admission.place_for(task):
                    await self._engine.records.put(_OPEN, task.id, structs.replace(task, stage="begun"))
                    entry.may_have_acted = True
                    self._note_start(entry)
                    return await run_command(config, task)
        return "aborted", "user"

    async def _prepare(self, task: Task) -> None:
        if task.fresh and await self._engine.sessions.get(task.session_key):
            await self._engine.sessions.reset(task.session_key)

    def _post(self, task: Task) -> Turn:
        return self._engine.post(
            task.session_key,
            task.text,
            run_id=task.id,
            sender=task.sender,
            route=task.route,
            options=structs.replace(task.options, background=True, from_session=task.is_from_a_session),
            commands=False,
        )

    def _outcome(self, task: Task, status: Status, words: str) -> Outcome:
        """`words` are the reply, or the reason for having none."""
        outcome = Outcome(run_id=task.id, session_key=task.session_key, status=status, ended_at=self._engine.clock())
        return structs.replace(outcome, text=words) if status == "answered" else structs.replace(outcome, reason=words)

    async def _conclude(self, entry: OpenTask, outcome: Outcome) -> None:
        engine, task = self._engine, entry.task
        if conclude := self.concluders.get(task.kind):
            await conclude(entry)
        if not (entry.is_awaited or entry.is_unwanted) and (news := announcement(task, outcome)):
            await self.start(news)
        # The request is invalid if the agent has left the config.
        with contained(f"The last step of task {task.id}", but=(Unavailable,)), suppress(InvalidRequest):
            if task.show_in and outcome.status == "answered" and not await self._shows(task.show_in, outcome):
                await engine.sessions.inject(task.show_in, outcome.text)
            if task.discard and not any(self.asked_by(task.session_key)):
                await engine.sessions.delete(task.session_key)
        await self._remember(entry.state)
        await engine.records.put(_OPEN, task.id, None)
        if entry.is_unwanted:
            await engine.records.put(_UNWANTED, task.id, None)

    async def _shows(self, session_key: str, outcome: Outcome) -> bool:
        """Whether a reply was added to a history just before a crash."""
        content = [{"type": "text", "text": outcome.text}]
        rows = (await self._engine.sessions.history(session_key, 20)).rows
        return any(
            row.message.get("content") == content and row.message.get("timestamp", 0) >= outcome.ended_at
            for row in rows
        )

    async def _remember(self, state: TaskState) -> None:
        finished = await self._finished()
        await self._engine.records.put(_ENDED, state.id, state)
        finished[state.id] = state
        while len(finished) > MAX_ENDED:
            await self._engine.records.put(_ENDED, finished.pop(next(iter(finished))).id, None)

    async def _finished(self) -> dict[str, TaskState]:
        if self._ended is None:
            stored = await readable(self._engine, _ENDED, TaskState)
            if self._ended is None:
                self._ended = {state.id: state for state in sorted(stored, key=lambda state: state.ended_at or 0)}
        return self._ended

    def _tell(self, state: TaskState) -> None:
        tell_each(self.watchers, state)


def _takes_children_along(outcome: Outcome) -> bool:
    return outcome.reason in ("user", "reset")

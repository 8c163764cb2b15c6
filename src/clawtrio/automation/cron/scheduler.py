"""Sleeps until a job is due, and makes a task of it when there is room for one.

A job that waits for room is only a job whose time has passed, so a thousand of them cost neither writes nor tasks.
"""

from __future__ import annotations

import logging
import math
from collections import Counter, deque
from functools import partial
from typing import Final

import trio
from msgspec import structs

from clawtrio.automation.cron.firing import agent_of, check, run_id, session_of, task_for
from clawtrio.automation.cron.job import Change, Job, Run, RunStatus, run_of
from clawtrio.automation.cron.jobs import Jobs
from clawtrio.automation.faults import reason_for
from clawtrio.automation.heartbeats import Heartbeats
from clawtrio.automation.task import TaskState
from clawtrio.automation.tasks import OpenTask, Tasks
from clawtrio.automation.waiting import patiently, sleep_until
from clawtrio.engine.engine import Engine
from clawtrio.errors import Unavailable
from clawtrio.logs import contained

log = logging.getLogger("clawtrio.automation")

LATE_MS: Final = 60_000
START_GAP_S: Final = 0.025
"""Between two starts, so that a crowd of quick jobs leaves most of the processor and the disk to people."""
_ISOLATED: Final = ""


class Scheduler:
    def __init__(self, engine: Engine, tasks: Tasks, heartbeats: Heartbeats, nursery: trio.Nursery) -> None:
        self.jobs = Jobs(engine)
        self._engine, self._tasks, self._heartbeats, self._nursery = engine, tasks, heartbeats, nursery
        self._lines: dict[str, deque[tuple[Job, bool]]] = {}
        """Due jobs, and whether they were found late. Those of one session have a line, and the isolated ones."""
        self._workers: Counter[str] = Counter()
        self._in_line: set[str] = set()
        self._running: dict[str, str] = {}
        """By job, the id of its task."""
        self._sleep, self._wake_at_ms = trio.CancelScope(), math.inf
        self._started_s = -math.inf
        self.jobs.watchers.append(lambda change: self._wake_for(change.job.id))
        tasks.concluders["cron"] = self._conclude
        tasks.watchers.append(self._tell_of_start)

    def start(self, keeps_time: bool) -> None:
        """After the jobs are loaded and the tasks recovered."""
        tasks = sorted((entry.task for entry in self._tasks.open.values()), key=lambda task: task.created_at)
        self._running = {task.source_id: task.id for task in tasks if task.source_id}
        if keeps_time and self._engine.config.cron.enabled:
            self._nursery.start_soon(self._keep_time)

    @property
    def next_wake_ms(self) -> int | None:
        return min((due for job in self.jobs.by_id.values() if (due := job.state.next_run_at_ms)), default=None)

    def shown(self, job: Job) -> Job:
        """With the time at which its current run began."""
        entry = self._tasks.open.get(self._running.get(job.id, ""))
        since = entry and (entry.state.started_at or entry.state.created_at)
        return structs.replace(job, state=structs.replace(job.state, running_at_ms=since)) if since else job

    async def runs(self, job_id: str | None) -> list[Run]:
        """The latest first. Without a job, or for one that is gone, those that are still listed as tasks."""
        if job_id in self.jobs.by_id:
            return await self.jobs.history(job_id)
        ended = [state for state in await self._tasks.page() if state.kind == "cron" and state.ended_at]
        return [run_of(state) for state in ended if job_id in (None, state.source_id)]

    async def run_now(self, job_id: str) -> str | None:
        """Run a job whether or not it is enabled. Returns the run's id, or None if the job is running already."""
        job, now = self.jobs.get(job_id), self._engine.clock()
        check(self._engine, job)
        entry = await self._start(job, min(job.state.next_run_at_ms or now, now))
        return entry.task.id if entry else None

    async def _keep_time(self) -> None:
        while True:
            now, self._wake_at_ms, due_now = self._engine.clock(), math.inf, []
            for job in self.jobs.by_id.values():
                if (due := job.state.next_run_at_ms) is None or job.id in self._in_line or job.id in self._running:
                    continue
                if due <= now:
                    due_now.append((due, job.created_at_ms, job))
                else:
                    self._wake_at_ms = min(self._wake_at_ms, due)
            self._sleep = trio.CancelScope()
            for count, (due, _, job) in enumerate(sorted(due_now, key=lambda found: found[:2])):
                with contained(f"The job {job.id}"):
                    if self._line_up(job, now - due > LATE_MS) or count % 100 == 99:
                        await trio.lowlevel.checkpoint()
            with self._sleep:
                await sleep_until(self._engine.clock, self._wake_at_ms)

    def _wake_for(self, job_id: str) -> None:
        job = self.jobs.by_id.get(job_id)
        if job and job_id not in self._running and (job.state.next_run_at_ms or math.inf) < self._wake_at_ms:
            self._sleep.cancel()

    def _line_up(self, job: Job, is_late: bool) -> bool:
        """Whether that began a worker."""
        config = self._engine.config
        line = _ISOLATED if job.is_isolated else session_of(config, job)
        self._lines.setdefault(line, deque()).append((job, is_late))
        self._in_line.add(job.id)
        if self._workers[line] >= (config.cron.max_concurrent_runs if line == _ISOLATED else 1):
            return False
        self._workers[line] += 1
        self._nursery.start_soon(self._work_through, line, self._lines[line])
        return True

    async def _work_through(self, line: str, waiting: deque[tuple[Job, bool]]) -> None:
        while waiting:
            job, is_late = waiting.popleft()
            try:
                entry = await patiently(partial(self._fire, job.id, job.state.next_run_at_ms or 0, is_late))
            except Exception:
                log.exception("The job %s failed, and is left alone until the next start", job.id)
                continue
            self._in_line.remove(job.id)
            self._wake_for(job.id)
            if entry and not entry.task.due_at:
                await entry.done.wait()
        self._workers[line] -= 1
        if not self._workers[line]:
            del self._workers[line], self._lines[line]

    async def _fire(self, job_id: str, due_ms: int, is_late: bool) -> OpenTask | None:
        self._started_s = max(self._started_s + START_GAP_S, trio.current_time())
        await trio.sleep_until(self._started_s)
        job = self.jobs.by_id.get(job_id)
        if job is None or job.state.next_run_at_ms != due_ms or job.id in self._running:
            return None
        if is_late and job.missed == "skip":
            await self._pass_over(job, due_ms, "skipped", "It was missed while the gateway was not running.")
            return None
        try:
            defers = job.session_target == "main" and job.wake_mode == "next-heartbeat"
            beat_ms = self._heartbeats.next_at(agent_of(self._engine.config, job)) if defers else None
            return await self._start(job, due_ms, beat_ms or 0)
        except Unavailable:
            raise
        except Exception as error:  # Mostly, its agent has left the config, or its maker has lost their rights.
            await self._pass_over(job, due_ms, "error", reason_for(error, f"The job {job.id}"))
            return None

    async def _start(self, job: Job, due_ms: int, not_before_ms: int = 0) -> OpenTask | None:
        if job.id in self._running:
            return None
        self._running[job.id] = run_id(job, due_ms)
        try:
            return await self._tasks.start(await task_for(self._engine, job, due_ms, not_before_ms))
        except BaseException:
            del self._running[job.id]
            self._wake_for(job.id)
            raise

    async def _pass_over(self, job: Job, due_ms: int, status: RunStatus, why: str) -> None:
        log.info("The job %r did not run. %s", job.name, why)
        now, passed = self._engine.clock(), run_id(job, due_ms)
        run = Run(ts=now, job_id=job.id, status=status, run_id=passed, run_at_ms=due_ms, duration_ms=0, error=why)
        await self._record(job, run)

    async def _conclude(self, entry: OpenTask) -> None:
        run = run_of(entry.state)
        if job := self.jobs.awaiting(run):
            from clawtrio.automation.cron.delivery import deliver

            reply = entry.outcome.text if entry.outcome and entry.outcome.status == "answered" else ""
            with contained(f"Delivering the run {run.run_id}", but=(Unavailable,)):
                run = await deliver(self._engine, job, entry.task, run, reply)
            await self._record(job, run, may_retry=entry.state.status == "failed" and not entry.may_have_acted)
        if self._running.get(run.job_id) == run.run_id:
            del self._running[run.job_id]
        self._wake_for(run.job_id)

    async def _record(self, job: Job, run: Run, may_retry: bool = False) -> None:
        """Each step is patient by itself, or a full disk would have what came before it sent again."""
        from clawtrio.automation.cron.alerts import tell_of_failure

        has_alerted = False
        with contained(f"Telling of the run {run.run_id}"):
            has_alerted = run.status == "error" and await patiently(partial(tell_of_failure, self._engine, job, run))
        await patiently(partial(self.jobs.record, run, may_retry, has_alerted))

    def _tell_of_start(self, state: TaskState) -> None:
        if state.status == "running" and (job := self.jobs.by_id.get(state.source_id or "")):
            self.jobs.tell(Change(job.id, "started", self.shown(job)))

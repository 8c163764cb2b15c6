"""The jobs and their history: adding, changing and reading them, and what a finished run does to them."""

from __future__ import annotations

import logging
import os
import uuid
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Final

import trio
from msgspec import structs

from clawtrio.automation.cron.firing import check, run_prefix
from clawtrio.automation.cron.job import (
    OPERATOR,
    Action,
    Change,
    Job,
    Run,
    due_after_errors,
    new_job,
    patched,
    read_job,
    state_after,
)
from clawtrio.automation.cron.schedule import next_after, time_of
from clawtrio.automation.faults import readable, reason_for, tell_each
from clawtrio.config.resolved import Config
from clawtrio.engine.engine import Engine
from clawtrio.envelope import Sender
from clawtrio.errors import ClawtrioError, InvalidRequest, ModelError

log = logging.getLogger("clawtrio.automation")

MAX_JOBS: Final = 10_000
PAST_GRACE_MS: Final = 60_000
_JOBS, _TAKEOVER = "cron-job", "cron-takeover"


class Jobs:
    def __init__(self, engine: Engine) -> None:
        self.by_id: dict[str, Job] = {}
        self.revision = engine.clock()
        """Changes when the list does."""
        self.watchers: list[Callable[[Change], None]] = []
        self._engine, self._records, self._settings = engine, engine.records, engine.config.cron
        self._changing = trio.Lock()

    async def load(self) -> None:
        self.by_id.update((job.id, job) for job in await readable(self._engine, _JOBS, Job))
        try:
            await self._take_over()
        except Exception as error:
            log.error("%s", reason_for(error, "Copying OpenClaw's cron jobs"))

    def get(self, job_id: str) -> Job:
        if job := self.by_id.get(job_id.strip()):
            return job
        raise InvalidRequest(f"cron job not found: {job_id[:100]}")

    async def select(self, is_wanted: Callable[[Job], bool]) -> list[Job]:
        jobs, wanted = list(self.by_id.values()), list[Job]()
        for start in range(0, len(jobs), 1000):
            wanted += filter(is_wanted, jobs[start : start + 1000])
            await trio.lowlevel.checkpoint()
        return wanted

    async def add(self, spec: Mapping[str, Any], maker: Sender = OPERATOR) -> Job:
        """`spec` is a job in OpenClaw's shape. Its turns have the rights of `maker`."""
        job = structs.replace(new_job(spec, str(uuid.uuid4()), self._engine.clock()), maker=maker)
        job = await self._scheduled(job)
        async with self._changing:
            if len(self.by_id) >= MAX_JOBS:
                raise InvalidRequest(f"There are {MAX_JOBS:,} jobs already.")
            return await self._store(job, "added")

    async def update(self, job_id: str, patch: Mapping[str, Any], maker: Sender | None = None) -> Job:
        async with self._changing:
            old = self.get(job_id)
            job = structs.replace(patched(old, patch, self._engine.clock()), maker=maker or old.maker)
            if job.schedule != old.schedule or job.enabled > old.enabled:
                job = await self._scheduled(job)
            elif job.enabled:
                check(self._engine, job)
            return await self._store(job if job.enabled else _due_at(job, None), "updated")

    async def remove(self, job_id: str) -> bool:
        """A run that has begun goes on."""
        async with self._changing:
            if job := self.by_id.get(job_id.strip()):
                await self._remove(job)
            return job is not None

    async def history(self, job_id: str) -> list[Run]:
        """The latest first."""
        runs = await readable(self._engine, f"cron-run:{job_id}", Run)
        return sorted(runs, key=lambda run: run.ts, reverse=True)

    def awaiting(self, run: Run) -> Job | None:
        """The run's job, unless that is gone or has the run in its history."""
        job = self.by_id.get(run.job_id)
        return job if job and run.run_id.startswith(run_prefix(job)) else None

    async def record(self, run: Run, may_retry: bool, has_alerted: bool) -> None:
        """Take a run into its job's history and state, once, and work out what is next."""
        async with self._changing:
            if (job := self.awaiting(run)) is None:
                return
            await self._records.put(f"cron-run:{job.id}", str(job.state.runs % self._settings.run_log.keep_lines), run)
            job = structs.replace(job, state=state_after(job.state, run, has_alerted))
            # A run by hand, or one of a job that was changed meanwhile, leaves the next time as it is.
            if (due := job.state.next_run_at_ms) is not None and run.run_id.endswith(f":{due}"):
                job = await self._moved_on(job, due, run, may_retry)
                if run.status == "ok" and _is_used_up(job):
                    await self._remove(job)
                    return
            await self._store(job, "finished")

    def tell(self, change: Change) -> None:
        tell_each(self.watchers, change)

    async def _moved_on(self, job: Job, due_ms: int, run: Run, may_retry: bool) -> Job:
        now = max(self._engine.clock(), due_ms)
        try:
            due = await _next_after(job, now)
        except InvalidRequest as error:  # Its time zone has gone from this machine.
            return _switched_off(job, error)
        if run.status == "error":
            due = due_after_errors(due, now, job.state.consecutive_errors, may_retry, self._settings.retry)
        return _due_at(job, due)

    async def _scheduled(self, job: Job) -> Job:
        check(self._engine, job)
        now = self._engine.clock()
        due = await _next_after(job, now - PAST_GRACE_MS * (job.schedule.kind == "at"))
        if due is None and job.enabled:
            raise InvalidRequest("The schedule has no time in the future.")
        return _due_at(job, due if job.enabled else None)

    async def _store(self, job: Job, action: Action) -> Job:
        await self._records.put(_JOBS, job.id, job)
        self.revision += action != "finished"
        self.by_id[job.id] = job
        self.tell(Change(job.id, action, job))
        return job

    async def _remove(self, job: Job) -> None:
        await self._records.put(_JOBS, job.id, None)
        self.revision += 1
        del self.by_id[job.id]
        self.tell(Change(job.id, "removed", job))
        for slot in await self._records.all(f"cron-run:{job.id}"):
            await self._records.put(f"cron-run:{job.id}", slot, None)

    async def _take_over(self) -> None:
        """Each of OpenClaw's jobs is taken once, so one that is changed or removed here does not come back."""
        database, old_file = _stores_of_openclaw(self._engine.config)
        if not (versions := await trio.to_thread.run_sync(_versions, database, Path(f"{database}-wal"), old_file)):
            return
        known = await self._records.all(_TAKEOVER)
        if known.get("files") == versions:
            return
        from clawtrio.automation.cron.takeover import read_jobs

        for written in await trio.to_thread.run_sync(read_jobs, database, old_file):
            job_id = str(written.get("id") or written.get("jobId") or written.get("name"))
            if f"job:{job_id}" not in known:
                if job_id not in self.by_id and (job := await self._adopted(written, job_id)):
                    await self._store(job, "added")
                await self._records.put(_TAKEOVER, f"job:{job_id}", True)
        await self._records.put(_TAKEOVER, "files", versions)

    async def _adopted(self, written: dict[str, Any], job_id: str) -> Job | None:
        now, job = self._engine.clock(), None
        try:
            made = dict.fromkeys(("createdAtMs", "updatedAtMs"), written.get("createdAtMs", now))
            job = read_job({**made, **written, "id": job_id})
            job = structs.replace(job, state=structs.replace(job.state, running_at_ms=None))
            if not job.enabled:
                return _due_at(job, None)
            check(self._engine, job)
            due = await _next_after(job, now)
            if due is None and job.schedule.kind == "at" and not job.state.last_run_at_ms:
                due = time_of(job.schedule)
            return _due_at(job, job.state.next_run_at_ms or due)
        except (InvalidRequest, ModelError) as error:
            log.warning("OpenClaw's cron job %r will not run. %s", written.get("name") or job_id, error)
            return _switched_off(job, error) if job else None


async def _next_after(job: Job, after_ms: int) -> int | None:
    if job.schedule.kind == "every":
        return next_after(job.schedule, after_ms)
    return await trio.to_thread.run_sync(next_after, job.schedule, after_ms, zlib.crc32(job.id.encode()))


def _due_at(job: Job, due_ms: int | None) -> Job:
    """A job with no next time is off."""
    return structs.replace(job, enabled=due_ms is not None, state=structs.replace(job.state, next_run_at_ms=due_ms))


def _switched_off(job: Job, error: ClawtrioError) -> Job:
    return _due_at(structs.replace(job, state=structs.replace(job.state, last_error=str(error))), None)


def _is_used_up(job: Job) -> bool:
    return job.schedule.kind == "at" and not job.enabled and job.delete_after_run is not False


def _stores_of_openclaw(config: Config) -> tuple[Path, Path]:
    old_file = Path(config.cron.store or "cron/jobs.json").expanduser()
    return config.state_dir / "state/openclaw.sqlite", config.state_dir / old_file


def _versions(*paths: Path) -> list[str]:
    found = [(path.name, path.stat()) for path in paths if os.access(path, os.F_OK)]
    return [f"{name}:{status.st_size}:{status.st_mtime_ns}" for name, status in found]

"""Background work in the gateway: the `cron.*` and `tasks.*` methods, `wake`, and the events of heartbeats."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, Final, Literal

from clawtrio import keys
from clawtrio.automation.cron.firing import agent_of
from clawtrio.automation.cron.job import Job
from clawtrio.automation.opening import Automation, open_automation
from clawtrio.errors import InvalidRequest
from clawtrio.gateway.hub import Call, Gateway, Method
from clawtrio.gateway.protocol import ADMIN, READ, WRITE, Count, Json, Limit, Params, present

MAX_PAGE: Final = 1000


class Page(Params, frozen=True):
    offset: Count = 0
    limit: Limit = MAX_PAGE


class OfJob(Page, frozen=True):
    id: str | None = None
    job_id: str | None = None
    patch: Json | None = None
    mode: Literal["force", "due"] = "force"
    run_id: str | None = None

    @property
    def named(self) -> str:
        if name := self.id or self.job_id:
            return name.strip()
        raise InvalidRequest("The id of a job is missing.")


class ListJobs(Page, frozen=True):
    include_disabled: bool = False
    agent_id: str | None = None
    query: str = ""


class ListTasks(Params, frozen=True):
    status: str | tuple[str, ...] = ()
    agent_id: str | None = None
    session_key: str | None = None
    limit: Limit = 100
    cursor: str = "0"


class OfTask(Params, frozen=True):
    task_id: str


class Wake(Params, frozen=True):
    text: str
    mode: Literal["now", "next-heartbeat"] = "now"


@asynccontextmanager
async def open_service(gateway: Gateway, *, keeps_time: bool = True) -> AsyncIterator[None]:
    async with open_automation(gateway.engine, keeps_time=keeps_time) as automation:
        gateway.add_methods(*Methods(automation).all())
        gateway.add_events("cron", "task", "heartbeat")
        automation.jobs.watchers.append(lambda change: gateway.broadcast("cron", change))
        automation.tasks.watchers.append(lambda task: gateway.broadcast("task", {"action": "upserted", "task": task}))
        automation.heartbeats.watchers.append(lambda beat: gateway.broadcast("heartbeat", beat))
        if keeps_time and gateway.config.hooks.enabled:
            from clawtrio.gateway.hooks import hook_routes

            gateway.add_routes(*hook_routes(gateway, automation))
        yield


class Methods:
    def __init__(self, automation: Automation) -> None:
        self._automation = automation
        self._cron, self._jobs, self._tasks = automation.cron, automation.jobs, automation.tasks

    def all(self) -> Sequence[Method[Any]]:
        return (
            Method("cron.status", READ, Params, self.status),
            Method("cron.list", READ, ListJobs, self.jobs),
            Method("cron.get", READ, OfJob, self.job),
            Method("cron.runs", READ, OfJob, self.runs),
            Method("cron.add", ADMIN, Json, self.add),
            Method("cron.update", ADMIN, OfJob, self.update),
            Method("cron.remove", ADMIN, OfJob, self.remove),
            Method("cron.run", ADMIN, OfJob, self.run),
            Method("tasks.list", READ, ListTasks, self.tasks),
            Method("tasks.get", READ, OfTask, self.task),
            Method("tasks.cancel", WRITE, OfTask, self.cancel),
            Method("wake", WRITE, Wake, self.wake),
            Method("last-heartbeat", READ, Params, self.last_heartbeat),
        )

    async def status(self, call: Call, params: Params) -> Json:
        config = call.engine.config
        return {
            "enabled": config.cron.enabled,
            "storePath": str(config.own_dir / "journal.sqlite"),
            "jobs": len(self._jobs.by_id),
            "nextWakeAtMs": self._cron.next_wake_ms if config.cron.enabled else None,
        }

    async def jobs(self, call: Call, params: ListJobs) -> Json:
        def is_wanted(job: Job) -> bool:
            of_agent = not params.agent_id or agent_of(call.engine.config, job) == keys.agent_id(params.agent_id)
            return (job.enabled or params.include_disabled) and of_agent and params.query.lower() in job.name.lower()

        # By age, which no run changes, so that pages fit together.
        found = sorted(filter(is_wanted, self._jobs.by_id.values()), key=lambda job: job.created_at_ms)
        page, paging = _page(found, params)
        revision = f"{self._jobs.revision}:{len(found)}"
        return {"jobs": list(map(self._cron.shown, page)), **paging, "snapshotRevision": revision}

    async def job(self, call: Call, params: OfJob) -> Job:
        return self._cron.shown(self._jobs.get(params.named))

    async def runs(self, call: Call, params: OfJob) -> Json:
        runs = await self._cron.runs(params.id or params.job_id)
        page, paging = _page([run for run in runs if params.run_id in (None, run.run_id)], params)
        return {"entries": page, **paging}

    async def add(self, call: Call, params: Json) -> Job:
        return await self._jobs.add(params)

    async def update(self, call: Call, params: OfJob) -> Job:
        return await self._jobs.update(params.named, params.patch or {})

    async def remove(self, call: Call, params: OfJob) -> Json:
        return {"ok": True, "removed": await self._jobs.remove(params.named)}

    async def run(self, call: Call, params: OfJob) -> Json:
        due = self._jobs.get(params.named).state.next_run_at_ms
        if params.mode == "due" and (due is None or due > call.engine.clock()):
            return {"ok": True, "ran": False, "reason": "not-due"}
        if run_id := await self._cron.run_now(params.named):
            return {"ok": True, "enqueued": True, "runId": run_id}
        return {"ok": True, "ran": False, "reason": "already-running"}

    async def tasks(self, call: Call, params: ListTasks) -> Json:
        if not (params.cursor.isascii() and params.cursor.isdigit() and len(params.cursor) < 10):
            raise InvalidRequest("`cursor` is the `nextCursor` of an earlier page.")
        statuses = (params.status,) if isinstance(params.status, str) else params.status
        key = params.session_key and call.engine.sessions.key(params.session_key)
        default_agent = call.engine.config.default_agent
        found = [
            task
            for task in await self._tasks.page()
            if task.status in (statuses or (task.status,))
            and key in (None, task.session_key, task.child_session_key)
            and params.agent_id in (None, keys.agent_of(task.child_session_key, default_agent))
        ]
        page, paging = _page(found, Page(int(params.cursor), params.limit))
        return present(tasks=page, nextCursor=paging["nextOffset"] and str(paging["nextOffset"]))

    async def task(self, call: Call, params: OfTask) -> Json:
        if task := await self._tasks.get(params.task_id):
            return {"task": task}
        raise InvalidRequest(f"task not found: {params.task_id[:100]}")

    async def cancel(self, call: Call, params: OfTask) -> Json:
        cancelled = await self._tasks.cancel(params.task_id, call.operator.sender)
        task, reason = await self._tasks.get(params.task_id), None
        if not cancelled:
            reason = "It has ended." if task and task.ended_at else f"Only its sender or {ADMIN} may cancel it."
        return present(found=bool(task), cancelled=cancelled, task=task, reason=reason if task else "No such task.")

    async def wake(self, call: Call, params: Wake) -> Json:
        await self._automation.wake(params.text, params.mode, sender=call.operator.sender)
        return {"ok": True}

    async def last_heartbeat(self, call: Call, params: Params) -> None:
        call.answer(self._automation.heartbeats.last)


def _page(items: list[Any], params: Page) -> tuple[list[Any], Json]:
    limit = min(params.limit, MAX_PAGE)
    end = params.offset + limit
    more = end < len(items)
    paging = {"total": len(items), "offset": params.offset, "limit": limit, "hasMore": more}
    return items[params.offset : end], {**paging, "nextOffset": end if more else None}

"""Background work in the gateway: the `cron.*` and `tasks.*` methods, `wake`, and the events of heartbeats."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Final, Literal

from clawtrio import keys
from clawtrio.automation.cron.firing import agent_of
from clawtrio.automation.cron.job import Job
from clawtrio.automation.heartbeats import Beat, heartbeat_settings
from clawtrio.automation.opening import Automation, open_automation
from clawtrio.config.resolved import Config
from clawtrio.engine.engine import Engine
from clawtrio.envelope import Sender
from clawtrio.errors import InvalidRequest
from clawtrio.gateway.hub import Call, Gateway, Method, P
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
    def watch(automation: Automation) -> None:
        automation.jobs.watchers.append(lambda change: gateway.announce("cron", change))
        automation.tasks.watchers.append(lambda task: gateway.announce("task", {"action": "upserted", "task": task}))
        automation.heartbeats.watchers.append(lambda beat: gateway.announce("heartbeat", beat))

    gateway.add_events("cron", "task", "heartbeat")
    async with open_automation(gateway.engine, keeps_time=keeps_time, on_open=watch) as automation:
        gateway.add_methods(*Methods(gateway.engine, automation).all())
        gateway.reports.append(partial(_report, gateway.config))
        if keeps_time and gateway.config.hooks.enabled:
            from clawtrio.gateway.hooks import HookServer

            gateway.add_routes(*HookServer(gateway, automation).routes)
        yield


async def _report(config: Config) -> Json:
    intervals = {agent_id: each.every.total_seconds() for agent_id, each in heartbeat_settings(config).items()}
    agents = [
        {"agentId": agent_id, "enabled": True, "every": f"{seconds / 60:g}m", "everyMs": round(seconds * 1000)}
        for agent_id, seconds in intervals.items()
    ]
    return {"heartbeat": {"defaultAgentId": config.default_agent, "agents": agents}}


class Methods:
    def __init__(self, engine: Engine, automation: Automation) -> None:
        self._engine, self._automation = engine, automation

    def _method(
        self, name: str, scope: str, kind: type[P], work: Callable[[Sender, P], Awaitable[object]]
    ) -> Method[P]:
        shared = self._automation.share(name, work)

        async def answer(call: Call, params: P) -> None:
            call.answer(await shared(call.operator.sender, params))

        return Method(name, scope, kind, answer)

    def all(self) -> Sequence[Method[Any]]:
        return (
            self._method("cron.status", READ, Params, self.status),
            self._method("cron.list", READ, ListJobs, self.jobs),
            self._method("cron.get", READ, OfJob, self.job),
            self._method("cron.runs", READ, OfJob, self.runs),
            self._method("cron.add", ADMIN, Json, self.add),
            self._method("cron.update", ADMIN, OfJob, self.update),
            self._method("cron.remove", ADMIN, OfJob, self.remove),
            self._method("cron.run", ADMIN, OfJob, self.run),
            self._method("tasks.list", READ, ListTasks, self.tasks),
            self._method("tasks.get", READ, OfTask, self.task),
            self._method("tasks.cancel", WRITE, OfTask, self.cancel),
            self._method("wake", WRITE, Wake, self.wake),
            self._method("last-heartbeat", READ, Params, self.last_heartbeat),
        )

    async def status(self, sender: Sender, params: Params) -> Json:
        config = self._engine.config
        return {
            "enabled": config.cron.enabled,
            "storePath": str(config.own_dir / "journal.sqlite"),
            "jobs": len(self._automation.jobs.by_id),
            "nextWakeAtMs": self._automation.cron.next_wake_ms if config.cron.enabled else None,
        }

    async def jobs(self, sender: Sender, params: ListJobs) -> Json:
        query, agent_id = params.query.strip().lower(), params.agent_id and keys.agent_id(params.agent_id)

        def is_wanted(job: Job) -> bool:
            is_named = not query or query in job.name.lower() or query == job.id.lower()
            is_listed = is_named and (job.enabled or params.include_disabled)
            return is_listed and (not agent_id or agent_of(self._engine.config, job) == agent_id)

        # By age, which no run changes, so that pages fit together.
        found = sorted(await self._automation.jobs.select(is_wanted), key=lambda job: job.created_at_ms)
        page, paging = _page(found, params)
        revision = f"{self._automation.jobs.revision}:{len(found)}"
        return {"jobs": list(map(self._automation.cron.shown, page)), **paging, "snapshotRevision": revision}

    async def job(self, sender: Sender, params: OfJob) -> Job:
        return self._automation.cron.shown(self._automation.jobs.get(params.named))

    async def runs(self, sender: Sender, params: OfJob) -> Json:
        runs = await self._automation.cron.runs(params.id or params.job_id)
        page, paging = _page([run for run in runs if params.run_id in (None, run.run_id)], params)
        return {"entries": page, **paging}

    async def add(self, sender: Sender, params: Json) -> Job:
        return await self._automation.jobs.add(params)

    async def update(self, sender: Sender, params: OfJob) -> Job:
        return await self._automation.jobs.update(params.named, params.patch or {})

    async def remove(self, sender: Sender, params: OfJob) -> Json:
        return {"ok": True, "removed": await self._automation.jobs.remove(params.named)}

    async def run(self, sender: Sender, params: OfJob) -> Json:
        due = self._automation.jobs.get(params.named).state.next_run_at_ms
        if params.mode == "due" and (due is None or due > self._engine.clock()):
            return {"ok": True, "ran": False, "reason": "not-due"}
        if run_id := await self._automation.cron.run_now(params.named):
            return {"ok": True, "enqueued": True, "runId": run_id}
        return {"ok": True, "ran": False, "reason": "already-running"}

    async def tasks(self, sender: Sender, params: ListTasks) -> Json:
        if not (params.cursor.isascii() and params.cursor.isdigit() and len(params.cursor) < 10):
            raise InvalidRequest("`cursor` is the `nextCursor` of an earlier page.")
        statuses = (params.status,) if isinstance(params.status, str) else params.status
        key = params.session_key and self._engine.sessions.key(params.session_key)
        default_agent = self._engine.config.default_agent
        found = [
            task
            for task in await self._automation.tasks.page()
            if task.status in (statuses or (task.status,))
            and key in (None, task.session_key, task.child_session_key)
            and params.agent_id in (None, keys.agent_of(task.child_session_key, default_agent))
        ]
        page, paging = _page(found, Page(int(params.cursor), params.limit))
        return present(tasks=page, nextCursor=paging["nextOffset"] and str(paging["nextOffset"]))

    async def task(self, sender: Sender, params: OfTask) -> Json:
        if task := await self._automation.tasks.get(params.task_id):
            return {"task": task}
        raise InvalidRequest(f"task not found: {params.task_id[:100]}")

    async def cancel(self, sender: Sender, params: OfTask) -> Json:
        cancelled = await self._automation.tasks.cancel(params.task_id, sender)
        task, reason = await self._automation.tasks.get(params.task_id), None
        if not cancelled:
            reason = "It has ended." if task and task.ended_at else f"Only its sender or {ADMIN} may cancel it."
        return present(found=bool(task), cancelled=cancelled, task=task, reason=reason if task else "No such task.")

    async def wake(self, sender: Sender, params: Wake) -> Json:
        await self._automation.wake(params.text, params.mode, sender=sender)
        return {"ok": True}

    async def last_heartbeat(self, sender: Sender, params: Params) -> Beat | None:
        return self._automation.heartbeats.last


def _page(items: list[Any], params: Page) -> tuple[list[Any], Json]:
    limit = min(params.limit, MAX_PAGE)
    end = params.offset + limit
    more = end < len(items)
    paging = {"total": len(items), "offset": params.offset, "limit": limit, "hasMore": more}
    return items[params.offset : end], {**paging, "nextOffset": end if more else None}

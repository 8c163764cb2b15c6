"""The `cron` tool. A job has no more rights than a turn that made or changed it, and answers in the chat that asked."""

from typing import Annotated, Any, Final, Literal

from msgspec import Meta, structs, to_builtins

from clawtrio.automation import rights
from clawtrio.automation.cron.firing import agent_of, home_of, session_of
from clawtrio.automation.cron.job import Job, new_job, patched
from clawtrio.automation.cron.scheduler import Scheduler
from clawtrio.clock import iso_time
from clawtrio.config.policy import matches
from clawtrio.engine.engine import Engine
from clawtrio.envelope import Route, Sender
from clawtrio.errors import ToolError
from clawtrio.tools.api import ToolContext
from clawtrio.tools.function import builtin_tool
from clawtrio.tools.schema import UNLISTED

MAX_LISTED: Final = 100
MAX_RUNS: Final = 10
MAX_JOBS_OF_A_GUEST: Final = 20

_FOR_OPERATORS: Final = "Only an operator can make, change or run a job that has a command or a webhook."
_MAY_HOLD_KEYS: Final = ("payload", "delivery", "failureAlert")

Spec = dict[str, Any]
_JOB: Final = Meta(
    description='{name, schedule: {at: ISO time with offset} | {everyMs} | {expr: "0 9 * * *", tz}, '
    "payload: {text: a reminder in this chat} | {message: a task for a fresh session}, enabled}"
)


class CronTool:
    def __init__(self, engine: Engine, scheduler: Scheduler) -> None:
        self._config, self._scheduler, self._jobs = engine.config, scheduler, scheduler.jobs
        self.tool = builtin_tool(self.cron, "automation", sequential=True)

    async def cron(
        self,
        context: ToolContext,
        action: Literal["list", "get", "add", "update", "remove", "run", "runs"],
        job: Annotated[Spec, _JOB] | None = None,
        job_id: str = "",
        id_: Annotated[str, UNLISTED] = "",
        patch: Annotated[Spec, UNLISTED] | None = None,
        include_disabled: Annotated[bool, UNLISTED] = True,
    ) -> object:
        """Schedule reminders and recurring work. Results come to this chat."""
        if action == "list":
            own = [each for each in await self._own(context) if each.enabled or include_disabled]
            more = [f"And {len(own) - MAX_LISTED} more."] * (len(own) > MAX_LISTED)
            return [*map(_brief, own[:MAX_LISTED]), *more] or "No jobs."
        if action == "add":
            if not context.message.sender.owner and len(await self._own(context)) >= MAX_JOBS_OF_A_GUEST:
                raise ToolError(f"This chat has {MAX_JOBS_OF_A_GUEST} jobs already.")
            spec = self._from_here(context, job or {})
            spec = self._limited(context, spec, new_job(spec, "new", 0))
            return _brief(await self._jobs.add(spec, _maker(context)))
        found = self._jobs.by_id.get((job_id or id_).strip())
        if found is None or not self._may_manage(context, found):
            raise ToolError("`jobId` must be the id of a job that `list` shows.")
        return await self._on_job(context, action, found, patch or job or {})

    async def _on_job(self, context: ToolContext, action: str, job: Job, patch: Spec) -> object:
        if action == "get":
            hidden = ("maker", *(_MAY_HOLD_KEYS if job.is_for_operators else ()))
            return {
                name: value for name, value in to_builtins(self._scheduler.shown(job)).items() if name not in hidden
            }
        if action == "runs":
            return (await self._scheduler.runs(job.id))[:MAX_RUNS] or "It has not run yet."
        if job.is_for_operators:
            raise ToolError(_FOR_OPERATORS)
        if action == "remove":
            return {"removed": await self._jobs.remove(job.id)}
        if action == "run":
            return "It is starting." if await self._scheduler.run_now(job.id) else "It is running already."
        if patch.keys() <= {"enabled", "name", "description", "schedule"}:
            return _brief(await self._jobs.update(job.id, patch))
        patch = self._limited(context, patch, patched(job, patch, 0))
        # A guest's words must not gain the owner's rights because the owner has changed something else.
        maker = job.maker if context.message.sender.owner > job.maker.owner else _maker(context)
        return _brief(await self._jobs.update(job.id, patch, maker))

    async def _own(self, context: ToolContext) -> list[Job]:
        return await self._jobs.select(lambda job: self._may_manage(context, job))

    def _may_manage(self, context: ToolContext, job: Job) -> bool:
        sender = context.message.sender
        if sender.owner:
            return agent_of(self._config, job) == context.agent_id
        return job.maker.id == sender.id and job.session_key == context.message.session_key

    def _from_here(self, context: ToolContext, spec: Spec) -> Spec:
        message, given = context.message, spec.get("delivery") or {}
        if not isinstance(given, dict):
            raise ToolError("`delivery` must be an object.")
        names_a_chat = given.get("to") or given.get("channel") not in (None, "", "last", message.route.channel)
        here = {} if names_a_chat else {"channel": _chat_of(context).channel, **to_builtins(_chat_of(context))}
        return {
            **spec,
            "agentId": spec.get("agentId") or context.agent_id,
            "sessionKey": message.session_key,
            "delivery": {**given, **here},
        }

    def _limited(self, context: ToolContext, spec: Spec, job: Job) -> Spec:
        """Refuse what reaches beyond the caller, and keep the job to the caller's tools."""
        if job.is_for_operators:
            raise ToolError(_FOR_OPERATORS)
        config, message = self._config, context.message
        key, home = session_of(config, job), home_of(config, job)
        if agent_of(config, job) != context.agent_id:
            raise ToolError("A job can only run in this agent's sessions.")
        is_elsewhere = not job.is_isolated and key != message.session_key
        moves_it = spec.keys() & {"sessionTarget", "sessionKey"}
        if is_elsewhere and moves_it and rights.visibility(config, context) not in ("agent", "all"):
            raise ToolError("tools.sessions.visibility does not let you use another session.")
        if not message.sender.owner:
            chat = job.delivery and (job.delivery.channel, job.delivery.to, job.delivery.account_id)
            route = _chat_of(context)
            is_heard_elsewhere = job.failure_recipients or chat != (route.channel, route.to, route.account_id)
            if is_elsewhere or home != message.session_key or is_heard_elsewhere:
                raise ToolError("A guest's job runs for this chat, and answers here.")
        tools = context.tools if key == message.session_key else rights.handed_on(config, context, context.agent_id)
        wanted = job.payload.tools_allow
        names = [tool.name for tool in tools if wanted is None or matches(wanted, tool.name, tool.groups)]
        return {**spec, "payload": {**(spec.get("payload") or {}), "toolsAllow": names}}


def _chat_of(context: ToolContext) -> Route:
    return context.message.route if context.message.route.to else Route()


def _maker(context: ToolContext) -> Sender:
    return structs.replace(context.message.sender, admin=False, approver=False)


def _brief(job: Job) -> dict[str, Any]:
    due = job.state.next_run_at_ms
    return {"id": job.id, "name": job.name, "next": iso_time(due) if due else "off", "last": job.state.last_run_status}

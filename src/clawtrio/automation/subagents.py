"""The tools by which a session starts, asks and reads other sessions."""

import uuid
from collections import defaultdict
from typing import Annotated, Any, Final, Literal

import trio
from msgspec import Meta, structs

from clawtrio import keys
from clawtrio.automation import rights
from clawtrio.automation.task import Asker, Task, status_of, title_from
from clawtrio.automation.tasks import OpenTask, Tasks
from clawtrio.clock import iso_time
from clawtrio.config.policy import matches
from clawtrio.context.estimate import without_middle
from clawtrio.engine.choices import checked_level
from clawtrio.engine.engine import Engine
from clawtrio.engine.supervision import mark_of
from clawtrio.envelope import TurnOptions
from clawtrio.errors import ToolError
from clawtrio.storage.rows import SessionRow
from clawtrio.tools.api import ToolContext
from clawtrio.tools.function import builtin_tool
from clawtrio.tools.schema import UNLISTED

MAX_HOPS: Final = 5
MAX_WAIT_S: Final = 3600
MAX_LISTED: Final = 100
MAX_SEARCHED: Final = 500
MAX_DEPTH: Final = 5
_AS_SUBAGENT: Final = "You are a subagent with one task. Your last message goes to the session that gave it to you."


class SessionTools:
    def __init__(self, engine: Engine, tasks: Tasks) -> None:
        self._engine, self._config, self._tasks = engine, engine.config, tasks
        self.tools = (
            builtin_tool(self.sessions_spawn, "sessions", sequential=True),
            builtin_tool(self.sessions_send, "sessions"),
            builtin_tool(self.sessions_list, "sessions"),
            builtin_tool(self.sessions_history, "sessions"),
        )

    async def sessions_spawn(
        self,
        caller: ToolContext,
        task: str,
        label: str = "",
        agent_id: str = "",
        model: str = "",
        context: Annotated[Literal["isolated", "fork"], Meta(description="fork: it sees this chat")] = "isolated",
        thinking: Annotated[str, UNLISTED] = "",
        cleanup: Annotated[Literal["keep", "delete"], UNLISTED] = "keep",
        task_name: Annotated[str, UNLISTED] = "",
        runtime: Annotated[Literal["subagent"], UNLISTED] = "subagent",
        mode: Annotated[Literal["run"], UNLISTED] = "run",
    ) -> dict[str, str]:
        """Give a task to a subagent. Its result comes later as a message: do not poll."""
        engine, parent, agent = self._engine, caller.message, self._config.agent(agent_id or caller.agent_id)
        depth, settings = caller.row.spawn_depth + 1, agent.settings.subagents
        self._check_spawn(caller, agent.id, depth)
        if not task.strip():
            raise ToolError("`task` is empty.")
        if model:
            engine.models.resolve(model, agent)
        own = self._config.agent(caller.agent_id).settings.subagents
        options = TurnOptions(
            lane="subagent",
            model=model or settings.primary,
            thinking=checked_level("thinkingLevel", thinking or settings.thinking),
            timeout_s=own.run_timeout_seconds or None,
            instructions=_AS_SUBAGENT,
            tools=rights.subagent_tools(self._config, caller, agent.id, depth),
        )
        key, title = f"agent:{agent.id}:subagent:{uuid.uuid4()}", title_from(label or task_name or task)
        if context == "fork":
            await engine.sessions.fork(parent.session_key, key)
        await engine.sessions.annotate(key, {"spawnedBy": parent.session_key, "spawnDepth": depth, "label": title})
        child = self._task(caller, "subagent", title, key, task, options)
        await self._tasks.start(structs.replace(child, discard=cleanup == "delete"))
        return {"status": "accepted", "runId": child.id, "childSessionKey": key}

    async def sessions_send(
        self,
        caller: ToolContext,
        message: str,
        session_key: Annotated[str, Meta(description="Or a label")] = "",
        timeout_seconds: Annotated[float, Meta(description="Then the reply comes as a message")] = 30,
        label: Annotated[str, UNLISTED] = "",
    ) -> dict[str, Any]:
        """Ask another session, and wait for its reply."""
        source, row = caller.message.session_key, await self._find(caller, session_key or label)
        if row.key == source:
            raise ToolError("That is this session. Answer here instead.")
        if not message.strip():
            raise ToolError("`message` is empty.")
        if self._hops(caller) >= MAX_HOPS:
            raise ToolError(f"Sessions have passed this on {MAX_HOPS} times with no word from a person. Stop here.")
        options = TurnOptions(lane="nested", tools=self._tools_for(caller, row))
        text = f"[Inter-session message] From {source}, which gets your reply:\n\n{message}"
        entry = await self._tasks.start(self._task(caller, "send", title_from(message), row.key, text, options))
        if timeout_seconds > 0 and not self._waits_for(row.key, source):
            await _wait(entry, caller, min(timeout_seconds, MAX_WAIT_S))
        if entry.outcome is None or not entry.is_awaited:
            return {"status": "accepted", "runId": entry.task.id, "note": "The reply will come as a message."}
        return {"status": status_of(entry.outcome), "reply": entry.outcome.text or entry.outcome.reason or ""}

    async def sessions_list(self, caller: ToolContext, limit: int = 20) -> list[dict[str, Any]]:
        """List the sessions that you may read or ask, the latest first."""
        return [
            {
                "key": row.key,
                "label": row.label or row.display_name,
                "status": "running" if any(self._engine.turns.pending(row.key)) else row.status,
                "updatedAt": iso_time(row.updated_at),
            }
            for row in (await self._visible(caller))[: min(max(limit, 1), MAX_LISTED)]
        ]

    async def sessions_history(self, caller: ToolContext, session_key: str, limit: int = 20) -> str:
        """Read a session's latest messages."""
        row = await self._find(caller, session_key)
        page = await self._engine.sessions.history(row.key, min(limit, MAX_LISTED))
        said = [(each.message["role"], _words(each.message)) for each in page.rows]
        lines = [f"{role}: {without_middle(text, 3000, 1000)}" for role, text in said if text and role != "toolResult"]
        return "\n\n".join(lines) or "It has no messages."

    def _check_spawn(self, caller: ToolContext, agent_id: str, depth: int) -> None:
        limits = self._config.agent(caller.agent_id).settings.subagents
        if agent_id != caller.agent_id and not matches(limits.allow_agents, agent_id):
            raise ToolError(f"The agent {agent_id} is not in subagents.allowAgents.")
        if depth > limits.max_spawn_depth:
            raise ToolError(f"Subagents go {limits.max_spawn_depth} deep at most (subagents.maxSpawnDepth).")
        children = [each for each in self._tasks.asked_by(caller.message.session_key) if each.task.kind == "subagent"]
        if len(children) >= limits.max_children_per_agent:
            raise ToolError(f"{len(children)} subagents are at work (subagents.maxChildrenPerAgent). Wait for one.")

    def _tools_for(self, caller: ToolContext, row: SessionRow) -> tuple[str, ...]:
        agent_id = keys.agent_of(row.key, self._config.default_agent)
        if row.spawn_depth:
            return rights.subagent_tools(self._config, caller, agent_id, row.spawn_depth)
        is_loosened = row.exec_security or row.exec_ask or row.elevated_level == "full"
        tools = rights.handed_on(self._config, caller, agent_id)
        return tuple(tool.name for tool in tools if not (is_loosened and "runtime" in tool.groups))

    def _task(
        self, caller: ToolContext, kind: Literal["subagent", "send"], title: str, key: str, text: str, how: TurnOptions
    ) -> Task:
        return Task(
            id=str(uuid.uuid4()),
            kind=kind,
            title=title,
            created_at=self._engine.clock(),
            session_key=key,
            text=text,
            sender=caller.message.sender,
            options=how,
            asker=self._asker(caller),
            hops=self._hops(caller) + (kind == "send"),
        )

    def _hops(self, caller: ToolContext) -> int:
        running = self._tasks.open.get(caller.message.run_id)
        return running.task.hops if running else 0

    def _asker(self, caller: ToolContext) -> Asker:
        message, running = caller.message, self._tasks.open.get(caller.message.run_id)
        options, has_guests = message.options, mark_of(caller.row) == "all"  # The result may outlast a daily reset.
        return Asker(
            run_id=message.run_id,
            session_key=message.session_key,
            sender=message.sender,
            route=message.route,
            options=TurnOptions(
                lane=options.lane, tools=options.tools, instructions=options.instructions, supervised=has_guests
            ),
            show_in=running.task.show_in if running else None,
            above=running.task.asker if running else None,
        )

    def _waits_for(self, start: str, goal: str) -> bool:
        """Whether the session `start` is waiting for `goal`, directly or through others."""
        awaited = defaultdict(list)
        for entry in self._tasks.open.values():
            if entry.is_awaited and entry.task.asker:
                awaited[entry.task.asker.session_key].append(entry.task.session_key)
        reached = [start]
        while reached and goal not in reached:
            reached = [further for key in reached for further in awaited.pop(key, ())]
        return bool(reached)

    async def _find(self, caller: ToolContext, name: str) -> SessionRow:
        """A session that may not be seen gives the same error as one that does not exist."""
        if not (name := name.strip()):
            raise ToolError("`sessionKey` is missing.")
        key = keys.canonical_key(name, caller.agent_id)
        is_known_agent = keys.agent_of(key, caller.agent_id) in self._config.agents_by_id
        if is_known_agent and (row := await self._engine.sessions.get(key)) and await self._may_see(caller, row):
            return row
        for row in await self._visible(caller, name):
            if name.lower() in ((row.label or "").lower(), row.session_id):
                return row
        raise ToolError(f"You may see no session {name[:100]!r}. tools.sessions.visibility sets which you may.")

    async def _visible(self, caller: ToolContext, search: str | None = None) -> list[SessionRow]:
        is_narrow = rights.visibility(self._config, caller) in ("self", "tree")
        page = await self._engine.sessions.page(search=search or (":subagent:" * is_narrow or None), limit=MAX_SEARCHED)
        rows = {row.key: row for row in (caller.row, *page.rows)}
        return [row for row in rows.values() if await self._may_see(caller, row)]

    async def _may_see(self, caller: ToolContext, row: SessionRow) -> bool:
        level, own = rights.visibility(self._config, caller), caller.message.session_key
        if row.key == own or level == "self":
            return row.key == own
        agent_id = keys.agent_of(row.key, self._config.default_agent)
        if level != "tree" and agent_id == caller.agent_id:
            return True
        if level == "all" and rights.agents_may_meet(self._config, caller.agent_id, agent_id):
            return True
        while row.spawned_by != own and row.spawned_by and 1 < row.spawn_depth <= MAX_DEPTH:
            parent = await self._engine.sessions.get(row.spawned_by)
            if parent is None or parent.spawn_depth >= row.spawn_depth:
                return False
            row = parent
        return row.spawned_by == own


async def _wait(entry: OpenTask, caller: ToolContext, seconds: float) -> None:
    entry.is_awaited = True
    async with caller.waiting():
        try:
            with trio.move_on_after(seconds):
                await entry.done.wait()
        finally:
            entry.is_awaited = entry.outcome is not None


def _words(message: dict[str, Any]) -> str:
    content = message.get("content") or message.get("summary") or ""
    if isinstance(content, str):
        return content
    return "".join(str(part.get("text") or "") for part in content if isinstance(part, dict))

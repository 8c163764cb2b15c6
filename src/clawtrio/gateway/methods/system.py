"""What the gateway is and has: its health, agents, models, commands and usage."""

from __future__ import annotations

from itertools import islice
from typing import Final

import trio
from msgspec import to_builtins

from clawtrio import __version__
from clawtrio.engine.commands.table import COMMANDS
from clawtrio.gateway import transcripts
from clawtrio.gateway.hub import Call, Method
from clawtrio.gateway.protocol import READ, Json, Params, present
from clawtrio.gateway.views import RowViewer
from clawtrio.keys import main_key

RECENT_SESSIONS: Final = 5
MAX_PRESENCE: Final = 200


class OfAgent(Params, frozen=True):
    agent_id: str | None = None


async def _sessions(call: Call, agent_id: str | None) -> Json:
    engine, viewer = call.engine, RowViewer(call.engine)
    page = await engine.sessions.page(agent_id=agent_id, limit=RECENT_SESSIONS)
    agent = engine.config.agent(agent_id or engine.config.default_agent)
    recent = [{**viewer.row(row), "age": max(engine.clock() - row.updated_at, 0)} for row in page.rows]
    return {"path": str(agent.store_path), "count": page.total, "recent": recent}


async def _reports(call: Call) -> Json:
    return {name: value for report in call.gateway.reports for name, value in (await report()).items()}


async def health(call: Call, params: Params) -> Json:
    config, began_s = call.engine.config, trio.current_time()
    agents = {
        agent.id: {
            "agentId": agent.id,
            "name": agent.name,
            "isDefault": agent.id == config.default_agent,
            "sessions": await _sessions(call, agent.id),
        }
        for agent in config.agents_by_id.values()
    }
    return {
        "ok": call.engine.turns.are_stored,
        "ts": call.engine.clock(),
        "durationMs": round((trio.current_time() - began_s) * 1000),
        **await _reports(call),
        "defaultAgentId": config.default_agent,
        "agents": list(agents.values()),
        "sessions": agents[config.default_agent]["sessions"],
    }


async def status(call: Call, params: Params) -> Json:
    engine, config = call.engine, call.engine.config
    paths = list(dict.fromkeys(str(agent.store_path) for agent in config.agents_by_id.values()))
    defaults = RowViewer(engine).model(main_key(config.default_agent), None)
    by_agent = [{"agentId": agent_id, **await _sessions(call, agent_id)} for agent_id in config.agent_ids]
    return {
        "runtimeVersion": f"clawtrio {__version__}",
        "uptimeMs": round(engine.uptime_s * 1000),
        **await _reports(call),
        "sessions": {**await _sessions(call, None), "paths": paths, "defaults": defaults, "byAgent": by_agent},
        "pendingTurns": len(engine.turns),
        "lanes": engine.lanes(),
        "operators": len(call.gateway.operators),
    }


async def presence(call: Call, params: Params) -> list[Json]:
    return [operator.presence for operator in islice(call.gateway.operators, MAX_PRESENCE)]


async def agents(call: Call, params: Params) -> Json:
    config = call.engine.config
    listed = [
        present(id=agent.id, name=agent.settings.name, workspace=str(agent.workspace))
        for agent in config.agents_by_id.values()
    ]
    return {"defaultId": config.default_agent, "mainKey": "main", "scope": config.session.scope, "agents": listed}


async def models(call: Call, params: OfAgent) -> Json:
    config = call.engine.config
    listed = [
        {
            "provider": model.provider,
            "id": model.id,
            "name": model.name,
            "contextWindow": model.context_window,
            "reasoning": model.reasoning,
            "input": ["text", "image"] if model.sees_images else ["text"],
            "available": True,
        }
        for model in call.engine.models.available(config.agent(params.agent_id or config.default_agent))
    ]
    return {"models": listed}


async def commands(call: Call, params: Params) -> Json:
    listed = [
        {
            "name": command.name,
            "textAliases": [f"/{name}" for name in (command.name, *command.aliases)],
            "description": command.description,
            "arguments": command.arguments,
            "acceptsArgs": bool(command.arguments),
            "category": "session",
            "source": "native",
            "scope": "text",
        }
        for command in COMMANDS
    ]
    return {"commands": listed}


async def usage(call: Call, params: Params) -> Json:
    async with call.gateway.usage_lock:  # The second caller finds the first one's cache.
        total, by_agent = transcripts.add_up(await call.engine.sessions.usage_by_agent())
    return {"ts": call.engine.clock(), **to_builtins(total), "byAgent": by_agent}


METHODS: Final = (
    Method("health", READ, Params, health),
    Method("status", READ, Params, status),
    Method("system-presence", READ, Params, presence),
    Method("agents.list", READ, Params, agents),
    Method("models.list", READ, OfAgent, models),
    Method("commands.list", READ, Params, commands),
    Method("usage.summary", READ, Params, usage),
)

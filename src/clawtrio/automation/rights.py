"""What a turn may hand on to a job or to another session, and which sessions it may see. No I/O."""

from __future__ import annotations

from typing import Final

from clawtrio.config.policy import ToolPolicy, matches
from clawtrio.config.resolved import Config
from clawtrio.tools.api import Tool, ToolContext

_VISIBILITY: Final = ("self", "tree", "agent", "all")
_NEVER_FOR_SUBAGENTS: Final = ("cron", "sessions_send", "group:messaging")


def handed_on(config: Config, context: ToolContext, agent_id: str) -> list[Tool]:
    """The caller's tools, for a turn of `agent_id` in another session.

    Commands are judged by the rules of the session that runs them, so they are left out where those could be looser.
    """
    row = context.row
    is_tightened = row.exec_security not in (None, "full") or row.exec_ask not in (None, "off")
    same_rules = config.agent(agent_id).tools.exec == config.agent(context.agent_id).tools.exec and not is_tightened
    tools = [tool for tool in context.tools if same_rules or "runtime" not in tool.groups]
    # Another agent's workspace may be writable, or hold more than the caller may read.
    is_confined = agent_id != context.agent_id and config.agent(context.agent_id).workspace_access != "rw"
    return [tool for tool in tools if not (is_confined and {"fs", "memory"}.intersection(tool.groups))]


def subagent_tools(config: Config, context: ToolContext, agent_id: str, depth: int) -> tuple[str, ...]:
    settings = config.agent(context.agent_id).settings
    rules = (config.tools.subagents.tools, settings.tools.subagents.tools)
    as_leaf = ("group:sessions",) if depth >= settings.subagents.max_spawn_depth else ()
    policy = ToolPolicy(
        allow=tuple(rule.allow + rule.also_allow for rule in rules if rule.allow),
        deny=(*_NEVER_FOR_SUBAGENTS, *as_leaf, *(pattern for rule in rules for pattern in rule.deny)),
    )
    return tuple(tool.name for tool in handed_on(config, context, agent_id) if policy.permits(tool.name, tool.groups))


def visibility(config: Config, context: ToolContext) -> str:
    """The narrowest that is set. A guest and a sandboxed agent never see beyond their own children."""
    settings = config.agent(context.agent_id).settings
    levels = [level for tools in (config.tools, settings.tools) if (level := tools.sessions.visibility)]
    if not levels or not context.message.sender.owner or settings.sandbox.mode != "off":
        levels.append("tree")
    return min(levels, key=_VISIBILITY.index)


def agents_may_meet(config: Config, one: str, other: str) -> bool:
    rules = config.tools.agent_to_agent
    return one == other or (rules.enabled and all(matches(rules.allow or ("*",), agent) for agent in (one, other)))

"""Which tools an agent may use. A restriction that clawtrio cannot apply switches off what it would have guarded."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, Final

from msgspec import Struct, structs

from clawtrio.config.agents import AgentEntry
from clawtrio.config.schema import Builder
from clawtrio.config.settings import Settings
from clawtrio.config.tools import ExecSettings, ToolRules
from clawtrio.config.tree import Key, dotted

_PROFILES: Final = {
    "minimal": ("session_status",),
    "coding": ("group:fs", "group:runtime", "group:sessions", "group:memory", "group:mcp", "cron"),
    "messaging": (
        "group:messaging",
        "group:mcp",
        "sessions_list",
        "sessions_history",
        "sessions_send",
        "session_status",
    ),
}
_COMMANDS: Final = ("exec", "process", "group:runtime")
_ALIASES: Final = {
    "bash": ("exec",),
    "group:openclaw": ("*",),
    "group:plugins": ("group:memory", "group:mcp"),
    "bundle-mcp": ("group:mcp",),
}
# Keys under `tools`, and what each guards while it, or a key below it, is not served.
_GUARDS: Final = {
    "sessions": ("sessions_list", "sessions_history", "sessions_send"),
    "agenttoagent": ("sessions_list", "sessions_history", "sessions_send"),
    "subagents": ("sessions_spawn",),
    "message": ("message",),
    "exec.mode": _COMMANDS,
}
_RULES_BY_CASE: Final = ("byprovider", "toolsbysender")


def matches(patterns: Iterable[str], name: str, groups: Iterable[str] = ()) -> bool:
    """Whether a tool is named by one of the patterns: a name in any case, a glob, or `group:<name>`."""
    labels = [f"group:{group}" for group in groups]
    for written in patterns:
        pattern = written.strip().lower()
        if any(meant in labels or fnmatchcase(name.lower(), meant) for meant in _ALIASES.get(pattern, (pattern,))):
            return True
    return False


class ToolPolicy(Struct, frozen=True):
    allow: tuple[tuple[str, ...], ...] = ()
    """A tool must be in each of these lists."""
    deny: tuple[str, ...] = ()
    exec: ExecSettings = ExecSettings()
    elevated: bool = True
    """Whether `/elevated` may be used."""

    def permits(self, name: str, groups: tuple[str, ...] = ()) -> bool:
        return not matches(self.deny, name, groups) and all(matches(listed, name, groups) for listed in self.allow)


def tool_policy(settings: Settings, agent: AgentEntry, unserved: Mapping[Key, Any]) -> tuple[ToolPolicy, list[str]]:
    """An agent's policy, and a warning for each restriction that had to be widened.

    `unserved` holds the unknown keys of the global and the agent's `tools`.
    """
    shared, own = settings.tools, agent.tools
    profile = ToolRules(profile=own.profile or shared.profile, also_allow=shared.also_allow + own.also_allow)
    rules: list[ToolRules] = [profile, structs.replace(shared, profile=None), structs.replace(own, profile=None)]
    warnings = []
    for warning, rule in _unmet_restrictions(agent, unserved):
        warnings.append(warning)
        rules.append(rule)
    memory_slot = settings.plugins.slots.get("memory")
    if not (settings.plugins.permits("memory-core") and agent.memory_search.enabled and memory_slot != "none"):
        rules.append(ToolRules(deny=("group:memory",)))
    if own.exec.security == "deny":
        rules.append(ToolRules(deny=_COMMANDS))
    allow = tuple(
        listed + rule.also_allow for rule in rules for listed in (_profile(rule.profile), rule.allow) if listed
    )
    deny = tuple(pattern for rule in rules for pattern in rule.deny)
    elevated = shared.elevated.enabled and own.elevated.enabled and not any("elevated" in key for key in unserved)
    return ToolPolicy(allow, deny, own.exec, elevated), warnings


def _profile(name: str | None) -> tuple[str, ...]:
    """A profile chooses among the built-in tools. Those of an embedding program are in every one."""
    return (*_PROFILES[name], "group:program") if name in _PROFILES else ()


def _unmet_restrictions(agent: AgentEntry, unserved: Mapping[Key, Any]) -> Iterator[tuple[str, ToolRules]]:
    if agent.sandbox.mode != "off" or agent.tools.exec.host in ("sandbox", "node"):
        warning = f"The agent {agent.id} may not run commands: it is set to use a sandbox or a node, and has neither."
        yield warning, ToolRules(deny=_COMMANDS)
    for key, value in unserved.items():
        name = dotted(key[key.index("tools") + 1 :]).lower().replace("_", "")
        if (guarded := _GUARDS.get(name) or _GUARDS.get(name.partition(".")[0])) and value != "full":
            yield f"{dotted(key)} is not served, so these tools are off: {', '.join(guarded)}.", ToolRules(deny=guarded)
        elif isinstance(value, dict) and (
            name in _RULES_BY_CASE or (name == "sandbox" and agent.sandbox.mode != "off")
        ):
            for case, rule in value.items():
                warning = f"{dotted(key)} is not served, so each of its rules holds for every turn."
                yield warning, Builder(lambda *_: None).build(ToolRules, rule, (*key, case))

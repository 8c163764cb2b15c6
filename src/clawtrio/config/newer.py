"""Reads what OpenClaw 2026.9 has renamed under the names of 2026.7. Passed over, its restrictions would not hold."""

from __future__ import annotations

from fnmatch import fnmatchcase

from msgspec import structs

from clawtrio import keys
from clawtrio.config.agents import AgentEntry
from clawtrio.config.models import ListedModel, ModelChoice
from clawtrio.config.schema import BadValue
from clawtrio.config.section import Names, Section
from clawtrio.config.tree import Table, table_at


class ModelPolicy(Section, frozen=True):
    allow: Names = ()


def rename(root: Table) -> None:
    """In place."""
    agents, session = table_at(root, "agents"), table_at(root, "session")
    _list_entries(agents)
    listed = agents.get("list")
    entries = [each for each in listed if isinstance(each, Table)] if isinstance(listed, list) else []
    for owner in (root, *entries):
        _move(owner, ("tools", "exec", "timeoutSeconds"), ("tools", "exec", "timeoutSec"))
        inside = ("agents", "defaults") if owner is root else ()
        _move(owner, ("memory", "search", "enabled"), (*inside, "memorySearch", "enabled"))
    if (defaults := table_at(agents, "defaults")).get("timeoutSeconds") == 0:  # No limit. The default is two days.
        del defaults["timeoutSeconds"]
    by_case = [*table_at(session, "resetByType").values(), *table_at(session, "resetByChannel").values()]
    for reset in (session.get("reset"), *by_case):
        if isinstance(reset, Table) and reset.get("mode") == "none":
            reset.put("idleMinutes", 0, reset.sources["mode"])
            reset["mode"] = "idle"


def with_model_policy(entry: AgentEntry, policy: ModelPolicy) -> AgentEntry:
    """`models` is the list of what may be chosen, so it keeps only what the policy allows, and the agent's own."""
    if not policy.allow:
        return entry
    own = entry.model if isinstance(entry.model, ModelChoice) else ModelChoice(entry.model)
    patterns = [name.lower() for name in (*policy.allow, own.primary, *own.fallbacks) if name]
    kept = {
        ref: listed
        for ref, listed in entry.models.items()
        if (listed.alias or "").lower() in patterns or any(fnmatchcase(ref.lower(), each) for each in patterns)
    }
    aliases = {listed.alias.lower() for listed in kept.values() if listed.alias}
    return structs.replace(
        entry, models={ref: ListedModel() for ref in policy.allow if ref.lower() not in aliases} | kept
    )


def _list_entries(agents: Table) -> None:
    entries = table_at(agents, "entries")
    if not entries:
        return
    if agents.get("list"):
        raise BadValue(("agents", "entries"), "cannot stand beside agents.list")
    listed = []
    for name in sorted(entries, key=lambda name: name != keys.DEFAULT_AGENT):
        listed.append(entry := table_at(entries, name))
        entry.put("id", name, entries.sources[name])
    agents.put("list", listed, agents.sources["entries"])
    del agents["entries"]


def _move(owner: Table, old: tuple[str, ...], new: tuple[str, ...]) -> None:
    holder, target = table_at(owner, *old[:-1]), owner
    if old[-1] not in holder:
        return
    source = holder.sources[old[-1]]
    for name in new[:-1]:
        if not isinstance(target.get(name) or Table(), Table):
            return  # That is an error, and is named once the settings get their types.
        target.put(name, target := table_at(target, name), source)
    target.put(new[-1], holder.pop(old[-1]), source)
    for depth in reversed(range(1, len(old))):
        if not table_at(owner, *old[:depth]):
            del table_at(owner, *old[: depth - 1])[old[depth - 1]]

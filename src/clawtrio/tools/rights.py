"""Who is offered a tool, and whether a command may run. No I/O."""

from __future__ import annotations

from typing import Final, Literal

from msgspec import Struct

from clawtrio.config.policy import ToolPolicy, matches
from clawtrio.config.resolved import Agent, Config
from clawtrio.storage.rows import SessionRow
from clawtrio.tools.api import Tool

Verdict = Literal["run", "ask", "refuse"]

# From the most open to the strictest.
_SECURITY: Final = ("full", "allowlist", "deny")
_ASK: Final = ("off", "on-miss", "always")


def may_use(config: Config, agent: Agent, tool: Tool, *, owner: bool) -> bool:
    if not agent.tools.permits(tool.name, tool.groups):
        return False
    if "mcp" in tool.groups and agent.settings.sandbox.mode != "off":  # Their servers run outside any sandbox.
        return False
    if tool.owner_only and not owner and not granted_to_guests(config, tool):
        return False
    if agent.workspace_access == "rw" or {"fs", "runtime", "memory"}.isdisjoint(tool.groups):
        return True
    return agent.workspace_access == "ro" and (tool.name == "read" or "memory" in tool.groups)


def granted_to_guests(config: Config, tool: Tool) -> bool:
    return matches(config.own.guest_tools, tool.name, tool.groups)


class HostRules(Struct, frozen=True):
    """What `exec-approvals.json` says. It can tighten the config, and never loosens it."""

    security: str = "full"
    ask: str = "off"


def command_verdict(policy: ToolPolicy, host: HostRules, row: SessionRow, *, owner: bool, listed: bool) -> Verdict:
    """`listed` is whether the allowlist covers the command."""
    security, ask = policy.exec.security, policy.exec.ask
    if security == "deny":
        return "refuse"
    # With no security set, nothing counts as listed and every miss is put to the owner.
    baseline = (security, ask or "off") if security else ("allowlist", _strictest(_ASK, ask or "off", "on-miss"))
    wanted = (_known(row.exec_security, _SECURITY) or baseline[0], _known(row.exec_ask, _ASK) or baseline[1])
    unset = security is None and not (owner and _known(row.exec_security, _SECURITY))
    if not owner or unset:  # The session's overrides can then only tighten.
        wanted = (_strictest(_SECURITY, wanted[0], baseline[0]), _strictest(_ASK, wanted[1], baseline[1]))
    verdict = _verdict(
        _strictest(_SECURITY, wanted[0], host.security), _strictest(_ASK, wanted[1], host.ask), listed and not unset
    )
    elevated = owner and policy.elevated and _known(row.elevated_level, ("full",))
    if verdict == "ask" and elevated and _verdict(host.security, host.ask, listed) == "run":
        return "run"
    return verdict


def _verdict(security: str, ask: str, listed: bool) -> Verdict:
    if security not in ("full", "allowlist"):
        return "refuse"
    if ask == "always":
        return "ask"
    if security == "full" or listed:
        return "run"
    return "ask" if ask == "on-miss" else "refuse"


def _known(value: str | None, choices: tuple[str, ...]) -> str | None:
    value = (value or "").strip().lower()
    return value if value in choices else None


def _strictest(order: tuple[str, ...], *values: str) -> str:
    return max(values, key=order.index)

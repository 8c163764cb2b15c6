"""Gets leave for a command, or for input to one: from the rules, or else from the owner."""

from __future__ import annotations

import codecs
from pathlib import Path
from typing import Literal

import msgspec
import trio
from msgspec import Struct, structs

from clawtrio.config.resolved import Config
from clawtrio.errors import ToolError
from clawtrio.jsontext import decode_json, escaped
from clawtrio.keys import DEFAULT_AGENT
from clawtrio.tools.allowlist import Allowed, pin
from clawtrio.tools.api import ToolContext
from clawtrio.tools.rights import HostRules, command_verdict


class _Section(Struct, frozen=True):
    security: Literal["deny", "allowlist", "full"] | None = None
    ask: Literal["off", "on-miss", "always"] | None = None
    allowlist: tuple[Allowed | str, ...] = ()


class _File(Struct, frozen=True):
    defaults: _Section = _Section()
    agents: dict[str, _Section] = {}


async def clear_command(config: Config, context: ToolContext, command: str, folder: Path, env: dict[str, str]) -> str:
    """The text to give the shell. Raises `ToolError` if the command may not run."""
    host, allowlist = await trio.to_thread.run_sync(_read_rules, config.state_dir, context.agent_id)
    pinned = None
    if allowlist and not env:  # A variable such as LD_PRELOAD makes any program another one.
        pinned = await trio.to_thread.run_sync(pin, command, allowlist, folder, config.environ.get("PATH", ""))
    details = [f"Folder: {escaped(str(folder))}", *(f"With: {escaped(f'{name}={env[name]}')}" for name in env)]
    lines = "\n".join(f"  {escaped(line)}" for line in command.split("\n"))
    action = "\n".join([f"Run:\n{lines}" if "\n" in command else f"Run: {escaped(command)}", *details])
    verdict = _verdict(config, context, host, listed=False)
    if verdict != "run" and pinned:
        verdict, command = _verdict(config, context, host, listed=True), pinned
    await _require(verdict, context, action)
    return command


async def clear_input(config: Config, context: ToolContext, command: str, text: str) -> None:
    """Input can make a program do anything, so no allowlist covers it."""
    host, _ = await trio.to_thread.run_sync(_read_rules, config.state_dir, context.agent_id)
    action = f"Type: {escaped(text)}\nInto: {escaped(command)}"
    await _require(_verdict(config, context, host, listed=False), context, action)


async def verdict_on_any_command(config: Config, context: ToolContext, *, trusted: bool = False) -> str:
    """`run`, `ask` or `refuse`. `trusted` lifts the asking that is only the default, and no rule that someone set."""
    host, _ = await trio.to_thread.run_sync(_read_rules, config.state_dir, context.agent_id)
    policy = config.agent(context.agent_id).tools
    if trusted and policy.exec.security is None:
        policy = structs.replace(policy, exec=structs.replace(policy.exec, security="full"))
    return command_verdict(policy, host, context.row, owner=context.message.sender.owner, listed=False)


async def clear_action(config: Config, context: ToolContext, action: str, *, ask: bool = False) -> None:
    """Something that only a command could do otherwise, and that no allowlist covers. `ask` asks where none would."""
    verdict = await verdict_on_any_command(config, context)
    await _require("ask" if ask and verdict == "run" else verdict, context, escaped(action))


def _verdict(config: Config, context: ToolContext, host: HostRules, listed: bool) -> str:
    policy = config.agent(context.agent_id).tools
    return command_verdict(policy, host, context.row, owner=context.message.sender.owner, listed=listed)


async def _require(verdict: str, context: ToolContext, action: str) -> None:
    if verdict == "refuse":
        raise ToolError("The exec policy does not allow this. Do not look for a way round it; tell the user.")
    if verdict == "ask" and not await context.approve(action):
        raise ToolError("The owner did not approve this, so it was not done. Do not try it in another form.")


def _read_rules(state_dir: Path, agent_id: str) -> tuple[HostRules, list[Allowed]]:
    """Read on each use, so that an edit holds at once."""
    try:
        data = (state_dir / "exec-approvals.json").read_bytes().removeprefix(codecs.BOM_UTF8)
        file = msgspec.convert(decode_json(data.strip() or b"{}"), _File)
    except FileNotFoundError:
        return HostRules(), []
    except (OSError, msgspec.DecodeError) as error:
        raise ToolError(f"No command can run until the owner mends exec-approvals.json: {error}") from error
    agents = {name.lower(): section for name, section in file.agents.items()}
    names = (agent_id, "default", "*") if agent_id == DEFAULT_AGENT else (agent_id, "*")
    sections = [*(agents[name] for name in names if name in agents), file.defaults]
    host = HostRules(
        security=next((each.security for each in sections if each.security), "full"),
        ask=next((each.ask for each in sections if each.ask), "off"),
    )
    entries = [entry for section in sections for entry in section.allowlist]
    return host, [Allowed(entry) if isinstance(entry, str) else entry for entry in entries]

"""The owner's tools in a conversation that guests write in too.

Their words are in the model's context during the owner's turn, so a call may be their idea. The owner confirms each.
"""

from __future__ import annotations

from typing import Any, Final, cast

import msgspec

from clawtrio.config.resolved import Config
from clawtrio.errors import ToolError
from clawtrio.tools.api import Content, Tool, ToolContext
from clawtrio.tools.rights import granted_to_guests

MAX_SHOWN_CHARS: Final = 20_000
_REACH_FURTHER_FOR_THE_OWNER: Final = frozenset({"sessions", "automation"})
"""The tools of these groups see other sessions, and start turns, with the rights of their caller."""


def supervised(config: Config, tool: Tool) -> Tool:
    if not tool.owner_only or (
        granted_to_guests(config, tool) and _REACH_FURTHER_FOR_THE_OWNER.isdisjoint(tool.groups)
    ):
        return tool

    async def run(arguments: dict[str, Any], context: ToolContext) -> Content:
        await confirm(config, context, tool.name, arguments)
        return await tool.run(arguments, cast(ToolContext, _Approved(context)))

    return msgspec.structs.replace(tool, run=run)


async def confirm(config: Config, context: ToolContext, name: str, arguments: dict[str, Any]) -> None:
    """Raises `ToolError` unless the owner approves the call."""
    call = config.redact(f"{name} {msgspec.json.encode(arguments).decode()}")
    if len(call) > MAX_SHOWN_CHARS:
        raise ToolError("In this chat the owner must approve the call, and it is too long to be shown.")
    # As code, so that no part of it is taken for markup and hidden.
    if not await context.approve(f"```\n{call}\n```"):
        raise ToolError("The owner did not approve this call.")


class _Approved:
    """Keeps a tool that asks for itself, as `exec` does, from asking about the same call again."""

    def __init__(self, context: ToolContext) -> None:
        self._context, self._is_used = context, False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    async def approve(self, action: str) -> bool:
        was_used, self._is_used = self._is_used, True
        return not was_used or await self._context.approve(action)

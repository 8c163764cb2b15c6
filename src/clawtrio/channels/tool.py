"""The `message` tool, with which the model writes to a chat other than by answering."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

from clawtrio.channels.account import Account
from clawtrio.engine.engine import Engine
from clawtrio.envelope import Route
from clawtrio.errors import ToolError
from clawtrio.tools.api import Tool, ToolContext
from clawtrio.tools.function import builtin_tool


def message_tool(engine: Engine, names: list[str], account_for: Callable[[Route], Account | None]) -> Tool:
    async def message(
        context: ToolContext,
        message: str,
        action: Literal["send"] = "send",
        channel: str | None = None,
        target: str | None = None,
        account_id: str | None = None,
        thread_id: str | None = None,
        dry_run: bool = False,
    ) -> str:
        """Send Markdown to a chat. `channel` is the service and `target` the id of the chat; without them it goes to
        the chat that you are answering. Your reply goes there anyway, so do not send that."""
        turn = context.message
        here = turn.route
        name = (channel or (names[0] if len(names) == 1 and here.channel not in names else here.channel)).lower()
        stays = name == here.channel and target in (None, here.to)
        route = Route(
            channel=name,
            to=here.to if stays else (target or "").strip(),
            account_id=account_id or (here.account_id if name == here.channel else None),
            thread_id=thread_id or (here.thread_id if stays else None),
        )
        account = account_for(route)
        if account is None:
            raise ToolError(f"There is no such channel or account. The channels are: {', '.join(names)}.")
        route = Route(channel=name, to=route.to, account_id=account.id, thread_id=route.thread_id)
        if not route.to or not message.strip():
            raise ToolError("A target and a message are needed.")
        if not turn.sender.owner and route != here:
            raise ToolError("For anyone but the owner, messages go only to the chat that they wrote in.")
        actions = account.settings.actions or {}
        is_off = False in (actions.get("sendMessage"), actions.get("messages"))
        if is_off or not await engine.delivery.permits(turn.session_key, route):
            raise ToolError(f"The config does not allow this session to send on {name}.")
        if dry_run:
            return f"It would be sent to {route.to} on {name}."
        await engine.delivery.send(turn.session_key, route, message)
        return f"It is in the outbox for {route.to} on {name}, and is sent as soon as the service takes it."

    return builtin_tool(message, "messaging", sequential=True)

"""The `message` tool, with which the model writes to a chat other than by answering."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import trio

from clawtrio.channels import files
from clawtrio.channels.account import Account
from clawtrio.engine.engine import Engine
from clawtrio.envelope import Route
from clawtrio.errors import DeliveryError, ToolError
from clawtrio.tools.api import Tool, ToolContext
from clawtrio.tools.function import builtin_tool
from clawtrio.tools.rights import granted_to_guests
from clawtrio.tools.supervision import confirm


def message_tool(engine: Engine, names: list[str], account_for: Callable[[Route], Account | None]) -> Tool:

    async def message(
        context: ToolContext,
        message: str = "",
        action: Literal["send"] = "send",
        channel: str | None = None,
        target: str | None = None,
        account_id: str | None = None,
        thread_id: str | None = None,
        media: str | None = None,
        filename: str | None = None,
        caption: str = "",
        dry_run: bool = False,
    ) -> str:
        """Send Markdown, or the workspace's file at the path `media`, to a chat. `channel` is the service and `target`
        the id of the chat; without them it goes to the chat that you are answering. Your reply goes there anyway, so
        do not send that."""
        text = "\n\n".join(filter(str.strip, (message, caption)))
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
        if not route.to or not (text or media):
            raise ToolError("A target, and a message or a file, are needed.")
        if not turn.sender.owner and route != here:
            raise ToolError("For anyone but the owner, messages go only to the chat that they wrote in.")
        actions = account.settings.actions or {}
        is_off = False in (actions.get("sendMessage"), actions.get("messages"))
        if is_off or not await engine.delivery.permits(turn.session_key, route):
            raise ToolError(f"The config does not allow this session to send on {name}.")
        if dry_run:
            return f"It would be sent to {route.to} on {name}."
        is_private = bool(media) and not _may_anyone_read(engine, context)
        if turn.options.supervised and (is_private or route != here):  # It may be a guest's idea.
            shown = {"channel": name, "target": route.to, "media": media, "message": text}
            await confirm(engine.config, context, "message", {key: value for key, value in shown.items() if value})
        report = []
        if media:
            await _send_file(account, route, context, media, filename)
            report.append(f"The file has been sent to {route.to} on {name}.")
        if text:
            await engine.delivery.send(turn.session_key, route, text)
            report.append(f"The text is in the outbox for {route.to} on {name}, and is sent as soon as it is taken.")
        return " ".join(report)

    return builtin_tool(message, "messaging", sequential=True)


def _may_anyone_read(engine: Engine, context: ToolContext) -> bool:
    """Sending a file shows it, so this raises `ToolError` unless the turn may read the whole workspace."""
    reader = next((tool for tool in context.tools if tool.name == "read"), None)
    if reader and granted_to_guests(engine.config, reader):
        return True
    if not (reader and context.message.sender.owner):
        raise ToolError("Sending a file takes the `read` tool, with the whole workspace.")
    return False


async def _send_file(account: Account, route: Route, context: ToolContext, path: str, name: str | None) -> None:
    """Not through the outbox: the model can do something about a file that a service refuses, if it is told."""
    if "://" in path:
        raise ToolError("`media` is the path of a file in the workspace, not a URL.")
    try:
        upload = await trio.to_thread.run_sync(
            files.pack, account.channel, context.workspace, path, name, account.config.secret_values
        )
        await account.channel.send_file(route, upload)
    except DeliveryError as error:
        advice = f" Try again in {error.retry_after_s:g} s." if error.retry_after_s else ""
        raise ToolError(f"Nothing was sent: {account.explain(error)}.{advice}") from None
    account.delivered(route)

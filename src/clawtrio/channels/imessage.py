"""iMessage, through `imsg rpc` on a Mac."""

from __future__ import annotations

import logging
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Final

import trio

from clawtrio.channels import files, markup
from clawtrio.channels.access import phone_number
from clawtrio.channels.api import Channel, File, Incoming, Link, Part, Upload
from clawtrio.envelope import Route
from clawtrio.errors import DeliveryError, ToolError
from clawtrio.nursery import open_plain_nursery
from clawtrio.tools.jsonrpc import METHOD_NOT_FOUND, Peer, RpcClosed, RpcError, open_child
from clawtrio.tools.secrets import child_environment, refresh_secrets
from clawtrio.tools.workspace import real_path

log = logging.getLogger("clawtrio.channels")

MAX_BACKLOG: Final = 1000
TIMEOUT_S: Final = 120  # Messages is driven by AppleScript, which can be slow to wake it.
_ATTACHMENT_ROOTS: Final = ("/Users/*/Library/Messages/Attachments",)
_BAD_PARAMS, _MAYBE_SENT, _BLOCKED = -32602, -32001, -32004


class IMessage(Channel):
    name = "imessage"

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._peer: Peer | None = None
        self._is_blocked = trio.Event()

    async def listen(self) -> None:
        """imsg replays the rows after the one that is stored, so stopping at any point loses nothing."""
        link, settings = self.link, self.link.settings
        backlog, rows = trio.open_memory_channel[Any](MAX_BACKLOG)

        def note(method: str, params: Any) -> None:
            with suppress(trio.ClosedResourceError):
                try:
                    backlog.send_nowait((method, params))
                except trio.WouldBlock:
                    backlog.close()

        async def close_at(event: trio.Event) -> None:
            await event.wait()
            backlog.close()

        self._is_blocked = trio.Event()
        database = ["--db", _expanded(settings.db_path)] if settings.db_path else []
        argv = [_expanded(settings.cli_path or "imsg"), "rpc", *database]
        await refresh_secrets(link.config)
        environment = child_environment(link.config)
        async with (
            open_child(argv, env=environment, cwd=None, on_request=_refuse, on_notification=note) as child,
            open_plain_nursery() as nursery,
        ):
            self._peer, since = child.peer, await link.recall()
            nursery.start_soon(close_at, child.peer.closed)
            nursery.start_soon(close_at, self._is_blocked)
            await self._watch(since)
            link.connected()
            async for method, params in rows:
                await self._hear(method, params, is_last=not rows.statistics().current_buffer_used)
            if child.peer.closed.is_set():
                raise DeliveryError(f"imsg has stopped. {child.peer.close_reason}")

    async def send(self, route: Route, part: Part, key: str) -> str:
        await self._send(route, {"text": part.text})
        return key

    async def send_file(self, route: Route, file: Upload) -> None:
        await self._send(route, {"file": str(file.path)})

    async def fetch(self, file: File, max_bytes: int) -> bytes:
        roots = self.link.settings.attachment_roots or _ATTACHMENT_ROOTS
        return await trio.to_thread.run_sync(_read_attachment, file.ref, roots, max_bytes)

    def format(self, markdown: str) -> Part:
        return markup.with_marks(markdown, {})

    def normal_id(self, written: str) -> str:
        return phone_number(written)

    async def _watch(self, since: int | None) -> None:
        wish = {"attachments": bool(self.link.settings.include_attachments)}
        await self._call("watch.subscribe", wish | ({"since_rowid": since} if since else {}))

    async def _hear(self, method: str, params: Any, is_last: bool) -> None:
        if method == "error":
            raise DeliveryError(f"imsg has stopped watching: {params['error']['message']}")
        if method == "watch.overflow":  # A long backlog ends the subscription.
            await self._watch(params["resume_after_rowid"])
            return
        with self.link.skipping_malformed():
            is_taken = (message := self._read(params["message"])) and await self.link.receive(message)
            if is_taken or is_last:
                await self.link.remember(int(params["message"]["id"]))

    async def _send(self, route: Route, content: dict[str, str]) -> None:
        to = (route.to or "").removeprefix("imessage:")
        kind, _, chat = to.partition(":")
        targets = {"chat_id": int(chat) if chat.isdecimal() else chat, "chat_guid": chat, "chat_identifier": chat}
        if not await self._call("send", content | ({kind: targets[kind]} if kind in targets else {"to": to})):
            log.warning("imsg cannot tell whether a message to %s was sent. It is not sent again.", to)

    def _read(self, row: dict[str, Any]) -> Incoming | None:
        if row["is_from_me"] or row.get("is_reaction"):
            return None
        chat, to = str(row["chat_id"]), f"chat_id:{row['chat_id']}"
        is_group = row.get("is_group") or chat in (self.link.settings.groups or {})
        attachments = row.get("attachments") or () if self.link.settings.include_attachments else ()
        return Incoming(
            id=row.get("guid") or str(row["id"]),
            chat=chat,
            sender=row["sender"],
            text=(row.get("text") or "").replace("\ufffc", ""),  # It stands where an attachment does.
            kind="group" if is_group else "direct",
            to=to,
            files=tuple(
                File(file.get("original_path") or "", file.get("transfer_name"), file.get("mime_type"))
                for file in attachments
            ),
            aliases=(to,) if is_group else (),
            title=row.get("chat_name") or None,
        )

    async def _call(self, method: str, params: dict[str, Any]) -> bool:
        """False if it may have been done, which trying again would not clear up."""
        if self._peer is None:
            raise DeliveryError("imsg is not running")
        try:
            with trio.fail_after(TIMEOUT_S):
                await self._peer.request(method, params)
        except trio.TooSlowError:
            raise DeliveryError(f"No answer from imsg within {TIMEOUT_S} s") from None
        except (RpcError, RpcClosed) as error:
            if (code := getattr(error, "code", None)) == _MAYBE_SENT:
                return False
            if code == _BLOCKED:  # After a send that hangs, only a new process sends again.
                self._is_blocked.set()
            raise DeliveryError(f"imsg: {error}", permanent=code == _BAD_PARAMS) from None
        return True


async def _refuse(method: str, params: Any) -> None:
    raise RpcError("No such method", METHOD_NOT_FOUND)


def _expanded(path: str) -> str:
    return str(Path(path).expanduser()) if path.startswith("~") else path


def _read_attachment(path: str, roots: tuple[str, ...], max_bytes: int) -> bytes:
    real = real_path(Path(_expanded(path)))
    patterns = [Path(_expanded(root)).parts for root in roots]
    if not any(len(real.parts) > len(parts) and all(map(fnmatchcase, real.parts, parts)) for parts in patterns):
        raise DeliveryError("it is outside attachmentRoots")
    try:
        return files.read_within(real, max_bytes)
    except (OSError, ToolError):
        raise DeliveryError("it cannot be read") from None


CHANNEL: Final = IMessage

"""Slack, through Socket Mode and the Web API."""

from __future__ import annotations

import html
import re
from functools import partial
from typing import TYPE_CHECKING, Any, Final
from urllib.parse import urlencode

import msgspec
import trio

from clawtrio.channels import markup, web
from clawtrio.channels.api import Channel, File, Incoming, Link, Part
from clawtrio.envelope import Route
from clawtrio.errors import DeliveryError
from clawtrio.jsontext import decode_json

if TYPE_CHECKING:
    from trio_websocket import WebSocketConnection

QUIET_S: Final = 30
_MARKS: Final = {"bold": "*", "italic": "_", "strike": "~", "code": "`", "pre": "```"}
_SUBTYPES_WITH_WORDS: Final = (None, "file_share", "thread_broadcast", "me_message")
_PASSING_ERRORS: Final = (
    *("ratelimited", "rate_limited", "internal_error", "fatal_error", "service_unavailable", "request_timeout"),
    *("invalid_auth", "not_authed", "token_expired", "token_revoked"),
)


class Slack(Channel):
    """Slack gives apps no typing indicator."""

    name = "slack"
    can_edit = True

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._bot_token = link.require("botToken", link.settings.bot_token, "SLACK_BOT_TOKEN")
        self._app_token = link.require("appToken", link.settings.app_token, "SLACK_APP_TOKEN")
        self._root = (link.settings.api_root or "https://slack.com/api").rstrip("/")
        self._users = web.Lookups(partial(self._name_of, "users.info", "user"))
        self._chats = web.Lookups(partial(self._name_of, "conversations.info", "channel"))

    async def listen(self) -> None:
        me = (await self._call("auth.test", {}))["user_id"]
        url = (await self._call("apps.connections.open", {}, self._app_token))["url"]
        async with web.open_socket(url) as socket:
            while (envelope := await _next_envelope(socket))["type"] != "disconnect":
                if envelope["type"] == "hello":
                    self.link.connected()
                elif envelope["type"] == "events_api":
                    with self.link.skipping_malformed():
                        if message := await self._read(envelope["payload"], me):
                            await self.link.receive(message)
                if "envelope_id" in envelope:
                    await socket.send_message(msgspec.json.encode({"envelope_id": envelope["envelope_id"]}).decode())

    async def send(self, route: Route, part: Part, key: str) -> str:
        params = {"channel": _chat(route), "text": part.text, "unfurl_links": False, "unfurl_media": False}
        sent = await self._call(
            "chat.postMessage", params | ({"thread_ts": route.thread_id} if route.thread_id else {})
        )
        return f"{sent['channel']} {sent['ts']}"  # Sent to a user's id, it is in a chat with another id.

    async def edit(self, route: Route, message_id: str, part: Part) -> None:
        chat, ts = message_id.split()
        await self._call("chat.update", {"channel": chat, "ts": ts, "text": part.text, "parse": "none"})

    async def delete(self, route: Route, message_id: str) -> None:
        chat, ts = message_id.split()
        await self._call("chat.delete", {"channel": chat, "ts": ts})

    async def fetch(self, file: File, max_bytes: int) -> bytes:
        http, token = self.link.http, self._bot_token
        return await web.download(http, file.ref, max_bytes, root=self._root, domains=("slack.com",), token=token)

    def format(self, markdown: str) -> Part:
        """Every mention is written in angle brackets, so escaping those leaves none."""
        escape = partial(html.escape, quote=False)
        return markup.with_marks(markdown, _MARKS, escape, lambda text, address: f"<{address}|{text}>")

    def normal_id(self, written: str) -> str:
        return written.removeprefix("user:").strip("<@>")

    async def _read(self, payload: dict[str, Any], me: str) -> Incoming | None:
        """A mention may come as both kinds of event. They have one `ts`, so it is answered once."""
        event = payload["event"]
        is_message = event["type"] in ("message", "app_mention") and event.get("subtype") in _SUBTYPES_WITH_WORDS
        if not is_message or event.get("bot_id") or event["user"] == me:
            return None
        text, is_direct = event.get("text") or "", event.get("channel_type") == "im" or event["channel"][0] == "D"
        words = re.sub(rf"^\s*<@{me}>[\s,:]*(?=\S)", "", text)
        words = re.sub(r"<((?:https?|mailto):[^|>]*)(?:\|([^>]*))?>", _plain_link, words)
        return Incoming(
            id=event["ts"],
            chat=event["channel"],
            sender=event["user"],
            text=words.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&"),
            kind="direct" if is_direct else "group" if event.get("channel_type") == "mpim" else "channel",
            thread=event.get("thread_ts"),
            mentioned=f"<@{me}>" in text or event.get("parent_user_id") == me,
            files=tuple(
                File(file.get("url_private_download") or "", file.get("name"), file.get("mimetype"))
                for file in event.get("files", ())
            ),
            sender_name=await self._users.get(event["user"]),
            space=payload.get("team_id"),
            title=None if is_direct else await self._chats.get(event["channel"]),
        )

    async def _name_of(self, method: str, kind: str, wanted: str) -> str | None:
        """A name is only a label, and an app may lack the scope to read it."""
        try:
            found = (await self._call(f"{method}?{urlencode({kind: wanted})}", None))[kind]
        except DeliveryError:
            return None
        return found.get("real_name") or found.get("name") or None

    async def _call(self, method: str, params: dict[str, Any] | None, token: str | None = None) -> dict[str, Any]:
        headers = {"authorization": f"Bearer {token or self._bot_token}"}
        verb = "GET" if params is None else "POST"
        answer = await web.call(self.link.http, verb, f"{self._root}/{method}", params, headers)
        if not answer.json.get("ok"):
            error = answer.json.get("error")
            raise answer.refusal(error, permanent=bool(error) and error not in _PASSING_ERRORS)
        return answer.json


def _chat(route: Route) -> str:
    return re.sub("^(slack:)?(channel:|user:)?", "", route.to or "")


def _plain_link(found: re.Match[str]) -> str:
    address, label = found.groups()
    return address if not label or address.endswith(label) else f"{label} ({address})"


async def _next_envelope(socket: WebSocketConnection) -> Any:
    """A connection that has died without a word is found out by a ping."""
    while True:
        with trio.move_on_after(QUIET_S):
            return decode_json(await socket.get_message())
        with trio.move_on_after(web.TIMEOUT_S) as pinging:
            await socket.ping()
        if pinging.cancelled_caught:
            raise DeliveryError("Slack has stopped answering")


CHANNEL: Final = Slack

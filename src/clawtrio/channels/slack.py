"""Slack, through Socket Mode and the Web API."""

from __future__ import annotations

import html
import re
from functools import partial
from typing import TYPE_CHECKING, Any, Final
from urllib.parse import urlencode

import msgspec
import trio

from clawtrio.channels import markup, recent, web
from clawtrio.channels.api import Channel, File, Incoming, Link, Part, Upload
from clawtrio.channels.bookmarks import Bookmarks, oldest_first
from clawtrio.channels.websocket import open_socket
from clawtrio.envelope import Route
from clawtrio.errors import DeliveryError
from clawtrio.jsontext import decode_json

if TYPE_CHECKING:
    from trio_websocket import WebSocketConnection

QUIET_S: Final = 30
HISTORY_EVERY_S: Final = 1.25  # Slack allows 50 calls a minute.
PAGE_MESSAGES: Final = 200
MAX_BATCH: Final = 4000
_DOMAINS: Final = ("slack.com",)
_MARKS: Final = {"bold": "*", "italic": "_", "strike": "~", "code": "`", "pre": "```"}
_SUBTYPES_WITH_WORDS: Final = (None, "file_share", "thread_broadcast", "me_message")
_PASSING_ERRORS: Final = (
    *("ratelimited", "rate_limited", "internal_error", "fatal_error", "service_unavailable", "request_timeout"),
    *("invalid_auth", "not_authed", "token_expired", "token_revoked", "account_inactive"),
    *("org_login_required", "team_added_to_org"),
)


class Slack(Channel):
    """Slack gives apps no typing indicator."""

    name = "slack"
    limit_bytes = 4000
    can_edit = True

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._bot_token = link.require("botToken", link.settings.bot_token, "SLACK_BOT_TOKEN")
        self._app_token = link.require("appToken", link.settings.app_token, "SLACK_APP_TOKEN")
        self._root = (link.settings.api_root or "https://slack.com/api").rstrip("/")
        self._users = recent.Lookups(partial(self._name_of, "users.info", "user"))
        self._chats = recent.Lookups(partial(self._name_of, "conversations.info", "channel"))
        self._bookmarks = Bookmarks(link, self.name, self._read_missed, HISTORY_EVERY_S)
        self._me = self._team = ""

    async def listen(self) -> None:
        identity = await self._call("auth.test", {})
        self._me, self._team = identity["user_id"], identity["team_id"]
        url = (await self._call("apps.connections.open", {}, self._app_token))["url"]
        async with open_socket(url, self.link.config.environ) as socket, self._bookmarks.opened() as nursery:
            if earlier := await self.link.recall():  # Where earlier versions kept their bookmarks.
                for place, ts in earlier.items():
                    await self._bookmarks.note(place, ts, is_answered=True)
                await self.link.remember(None)
            self._bookmarks.fall_behind()  # Slack retries an event for a few minutes only.
            while (envelope := await _next_envelope(socket)).get("type") != "disconnect":
                message = None
                if envelope.get("type") == "hello":
                    nursery.start_soon(self._bookmarks.catch_up)
                    self.link.connected()
                elif envelope.get("type") == "events_api":
                    with self.link.skipping_malformed():
                        message = await self._read(envelope["payload"]["event"], envelope["payload"].get("team_id"))
                if message:
                    await self._bookmarks.in_order(_place(message), partial(self._take_live, message, socket, envelope))
                else:
                    await _acknowledge(socket, envelope)

    async def send(self, route: Route, part: Part, key: str) -> str:
        params = {"channel": _chat(route), "text": part.text, "unfurl_links": False, "unfurl_media": False}
        sent = await self._call("chat.postMessage", params | _thread(route))
        return f"{sent['channel']} {sent['ts']}"  # Sent to a user's id, it is in a chat with another id.

    async def send_file(self, route: Route, file: Upload) -> None:
        chat = _chat(route)
        if chat.startswith(("U", "W")):  # Unlike a message, a file cannot go to a user's id.
            chat = (await self._call("conversations.open", {"users": chat}))["channel"]["id"]
        slot = await self._ask("files.getUploadURLExternal", filename=file.name, length=len(file.data))
        web.check_host(slot["upload_url"], self._root, _DOMAINS)
        content = web.Content("application/octet-stream", file.data)
        if (answer := await web.call(self.link.http, "POST", slot["upload_url"], content)).status != 200:
            raise answer.refusal()
        shared = {"files": [{"id": slot["file_id"], "title": file.name}], "channel_id": chat, **_thread(route)}
        await self._call("files.completeUploadExternal", shared)

    async def edit(self, route: Route, message_id: str, part: Part) -> None:
        chat, ts = message_id.split()
        await self._call("chat.update", {"channel": chat, "ts": ts, "text": part.text, "parse": "none"})

    async def delete(self, route: Route, message_id: str) -> None:
        chat, ts = message_id.split()
        await self._call("chat.delete", {"channel": chat, "ts": ts})

    async def fetch(self, file: File, max_bytes: int) -> bytes:
        http, token = self.link.http, self._bot_token
        return await web.download(http, file.ref, max_bytes, root=self._root, domains=_DOMAINS, token=token)

    def format(self, markdown: str) -> Part:
        """Every mention is written in angle brackets, so escaping those leaves none."""
        escape = partial(html.escape, quote=False)
        return markup.with_marks(markdown, _MARKS, escape, lambda text, address: f"<{address}|{text}>")

    def normal_id(self, written: str) -> str:
        return written.removeprefix("user:").strip("<@>")

    async def _take_live(self, message: Incoming, socket: WebSocketConnection, envelope: dict[str, Any]) -> None:
        with self.link.skipping_malformed():
            await self._take(message)
        await _acknowledge(socket, envelope)

    async def _take(self, message: Incoming) -> None:
        is_taken, chat = await self.link.receive(message), f"{message.kind} {message.chat}"
        if message.thread and is_taken and chat not in self._bookmarks:
            await self._bookmarks.note(chat, message.id, is_taken)
        await self._bookmarks.note(_place(message), message.id, is_taken)

    async def _read_missed(self, place: str, since: str) -> tuple[str, bool]:
        kind, chat, *thread = place.split()
        where = {"channel": chat, "channel_type": "mpim" if kind == "group" else kind}
        events = await self._history(chat, thread[0] if thread else None, since)
        for event in events:
            await trio.lowlevel.checkpoint()
            with self.link.skipping_malformed():
                if event.get("thread_ts") == event["ts"]:  # It has had replies since, but is not in their thread.
                    del event["thread_ts"]
                message = await self._read(event | where, self._team)
                if not message or self._bookmarks.has_passed(own := _place(message), message.id):
                    continue
                # A reply that was also sent to the channel has its turn in its thread.
                if own == place or not self._bookmarks.is_behind(own):
                    await self._take(message)
        return events[-1]["ts"] if events else since, len(events) == MAX_BATCH

    async def _history(self, chat: str, thread: str | None, since: str) -> list[dict[str, Any]]:
        """The oldest messages after `since`. A chat's pages come newest first, so all of them are asked for."""
        method = "conversations.replies" if thread else "conversations.history"
        ask = partial(self._ask, method, channel=chat, ts=thread, oldest=since, limit=PAGE_MESSAGES)
        found: list[dict[str, Any]] = []
        cursor = None
        while True:
            page = await self._bookmarks.paced(partial(ask, cursor=cursor))
            found = [event for event in oldest_first(found + page["messages"], "ts") if event["ts"] != thread]
            del found[MAX_BATCH:]
            if not (cursor := (page.get("response_metadata") or {}).get("next_cursor")):
                return found

    async def _read(self, event: dict[str, Any], team: str | None) -> Incoming | None:
        """A mention may come as both kinds of event. They have one `ts`, so it is answered once."""
        me = self._me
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
            space=team,
            title=None if is_direct else await self._chats.get(event["channel"]),
        )

    async def _name_of(self, method: str, kind: str, wanted: str) -> str | None:
        """A name is only a label, and an app may lack the scope to read it."""
        try:
            found = (await self._ask(method, **{kind: wanted}))[kind]
        except DeliveryError:
            return None
        return found.get("real_name") or found.get("name") or None

    async def _ask(self, method: str, **query: object) -> dict[str, Any]:
        """The methods that only read take no JSON."""
        return await self._call(f"{method}?{urlencode({name: value for name, value in query.items() if value})}", None)

    async def _call(self, method: str, params: dict[str, Any] | None, token: str | None = None) -> dict[str, Any]:
        headers = {"authorization": f"Bearer {token or self._bot_token}"}
        verb = "GET" if params is None else "POST"
        answer = await web.call(self.link.http, verb, f"{self._root}/{method}", params, headers)
        if not answer.json.get("ok"):
            error = answer.json.get("error")
            raise answer.refusal(error, permanent=bool(error) and error not in _PASSING_ERRORS)
        return answer.json


def _place(message: Incoming) -> str:
    """What a bookmark is for: the kind and id of a chat, and perhaps a thread in it."""
    return f"{message.kind} {message.chat} {message.thread or ''}".rstrip()


def _chat(route: Route) -> str:
    return re.sub("^(slack:)?(channel:|user:)?", "", route.to or "")


def _thread(route: Route) -> dict[str, str]:
    return {"thread_ts": route.thread_id} if route.thread_id else {}


def _plain_link(found: re.Match[str]) -> str:
    address, label = found.groups()
    return address if not label or address.endswith(label) else f"{label} ({address})"


async def _acknowledge(socket: WebSocketConnection, envelope: dict[str, Any]) -> None:
    if "envelope_id" in envelope:
        await socket.send_message(msgspec.json.encode({"envelope_id": envelope["envelope_id"]}).decode())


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

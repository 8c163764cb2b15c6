"""Discord, through its gateway and REST API."""

from __future__ import annotations

import random
import re
import sys
from functools import partial
from typing import TYPE_CHECKING, Any, Final

import msgspec
import trio
from msgspec import Struct

from clawtrio import __version__
from clawtrio.channels import markup, recent, web
from clawtrio.channels.api import Channel, File, Incoming, Link, Part, Upload
from clawtrio.channels.bookmarks import Bookmarks, oldest_first
from clawtrio.channels.websocket import SocketClosed, open_socket
from clawtrio.envelope import Route
from clawtrio.errors import DeliveryError
from clawtrio.jsontext import decode_json

if TYPE_CHECKING:
    from trio_websocket import WebSocketConnection

DISPATCH, HEARTBEAT, IDENTIFY, RESUME, RECONNECT, INVALID_SESSION, HEARTBEAT_ACK = 0, 1, 2, 6, 7, 9, 11
INTENTS: Final = 1 << 0 | 1 << 9 | 1 << 12 | 1 << 15  # Servers, their messages, direct messages, message content.
MAX_BACKLOG: Final = 1000
MAX_RESUMES: Final = 5
MAX_BUCKETS: Final = 1000
MAX_BUCKET_WAIT_S: Final = 60
HISTORY_EVERY_S: Final = 0.2  # Discord allows 50 calls a second, but bans at 10,000 refusals in ten minutes.
PAGE_MESSAGES: Final = 100
_SESSION_GONE: Final = (4007, 4009)
_SETUP_FAULTS: Final = {
    4004: "Discord refused the token",
    4010: "Discord refused the shard",
    4011: "The bot is on too many servers for one connection",
    4012: "Discord no longer serves this version of its gateway",
    4013: "Discord refused the intents",
    4014: "The bot needs the Message Content intent",
}
_THREAD_TYPES: Final = (10, 11, 12)
_TYPES_WITH_WORDS: Final = (0, 19)
_NO_PINGS: Final[dict[str, Any]] = {"allowed_mentions": {"parse": []}}


class _Frame(Struct):
    op: Any = None
    t: Any = None
    d: Any = None
    s: Any = None

    @property
    def seq(self) -> int | None:
        return self.s if type(self.s) is int else None


_FRAMES: Final = msgspec.json.Decoder(_Frame)


class _Session(Struct):
    id: str
    url: str
    seq: int
    """Of the last event that has been dealt with. Discord replays the later ones."""


class _Position(Struct, omit_defaults=True):
    session: _Session | None = None
    is_behind: bool = False
    """Whether what was said before the session began has yet to be read from history."""
    bookmarks: dict[str, str] = {}
    last_message: int = 0
    recent_chats: list[str] = []
    """These three are where earlier versions kept their bookmarks."""


class Discord(Channel):
    name = "discord"
    limit = 2000
    can_edit = True
    typing_lasts_s = 10

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        token = link.require("token", link.settings.token, "DISCORD_BOT_TOKEN")
        self._token = token.removeprefix("Bot ")
        self._root = (link.settings.api_root or "https://discord.com/api/v10").rstrip("/")
        self._chats = recent.Lookups(lambda chat: self._call("GET", f"channels/{web.segment(chat)}"))
        self._direct_chats = recent.Lookups(
            lambda user: self._call("POST", "users/@me/channels", {"recipient_id": user})
        )
        self._refills_s: dict[tuple[str, str], float] = {}
        """When each rate limit that has been used up allows calls again."""
        self._bookmarks = Bookmarks(link, self.name, self._read_missed, HISTORY_EVERY_S)
        self._at = _Position()
        self._resumes = 0
        self._me = ""

    async def listen(self) -> None:
        if not self._me:
            await self._recall()
            self._me = (await self._call("GET", "users/@me"))["id"]
        gateway = (await self._call("GET", "gateway/bot"))["url"]
        self._resumes += 1  # Counted only while Discord can be reached, so that an outage does not cost the session.
        if self._resumes > MAX_RESUMES:
            self._at.session = None
        url = self._at.session.url if self._at.session else gateway
        try:
            async with open_socket(f"{url}?v=10&encoding=json", self.link.config.environ) as socket:
                await self._converse(socket)
        except SocketClosed as closed:
            if closed.code in _SESSION_GONE:
                self._at.session = None
            if fault := _SETUP_FAULTS.get(closed.code):
                raise DeliveryError(fault, retry_after_s=300) from None
            raise

    async def send(self, route: Route, part: Part, key: str) -> str:
        message = {"content": part.text, "nonce": key, "enforce_nonce": True, **_NO_PINGS}
        return str((await self._call("POST", f"{await self._path(route)}/messages", message))["id"])

    async def send_file(self, route: Route, file: Upload) -> None:
        message = msgspec.json.encode({"attachments": [{"id": 0, "filename": file.name}]}).decode()
        await self._call(
            "POST", f"{await self._path(route)}/messages", web.form({"payload_json": message}, "files[0]", file)
        )

    async def edit(self, route: Route, message_id: str, part: Part) -> None:
        await self._call(
            "PATCH", f"{await self._path(route)}/messages/{message_id}", {"content": part.text, **_NO_PINGS}
        )

    async def delete(self, route: Route, message_id: str) -> None:
        await self._call("DELETE", f"{await self._path(route)}/messages/{message_id}")

    async def typing(self, route: Route) -> None:
        await self._call("POST", f"{await self._path(route)}/typing")

    async def fetch(self, file: File, max_bytes: int) -> bytes:
        domains = ("cdn.discordapp.com", "media.discordapp.net")
        return await web.download(self.link.http, file.ref, max_bytes, root=self._root, domains=domains)

    def normal_id(self, written: str) -> str:
        return written.removeprefix("user:").strip("<@!>")

    async def _recall(self) -> None:
        at = msgspec.convert(await self.link.recall() or {}, _Position)
        self._at = _Position(at.session, at.is_behind)
        async with self._bookmarks.opened():
            for chat, message_id in (at.bookmarks or dict.fromkeys(at.recent_chats, str(at.last_message))).items():
                await self._bookmarks.note(chat, message_id, is_answered=True)
            if at.is_behind:
                self._bookmarks.fall_behind()

    async def _converse(self, socket: WebSocketConnection) -> None:
        """Events are dealt with in a task of their own, so that a slow disk does not hold up the heartbeat."""
        with web.reaching(self._root, web.TIMEOUT_S):
            interval_s = decode_json(await socket.get_message())["d"]["heartbeat_interval"] / 1000
        if session := self._at.session:
            await _say(socket, RESUME, {"token": self._token, "session_id": session.id, "seq": session.seq})
        else:
            properties = {"os": sys.platform, "browser": "clawtrio", "device": "clawtrio"}
            await _say(socket, IDENTIFY, {"token": self._token, "intents": INTENTS, "properties": properties})
        backlog, events = trio.open_memory_channel[_Frame](MAX_BACKLOG)
        async with self._bookmarks.opened() as nursery:
            nursery.start_soon(self._pump, socket, interval_s, backlog)
            async for frame in events:
                if frame.op == DISPATCH:
                    await self._dispatch(frame.t, frame.d, frame.seq)
                    if frame.t in ("READY", "RESUMED"):
                        nursery.start_soon(self._catch_up)
                        self.link.connected()
                    continue
                if frame.op == INVALID_SESSION and not frame.d:
                    self._at.session = None
                return

    async def _pump(
        self, socket: WebSocketConnection, interval_s: float, backlog: trio.MemorySendChannel[_Frame]
    ) -> None:
        due_s, is_acknowledged = trio.current_time() + interval_s * random.random(), True
        seq = self._at.session.seq if self._at.session else None
        while True:
            with trio.move_on_at(due_s) as waiting:
                frame = decode_json(await socket.get_message(), _FRAMES)
            if waiting.cancelled_caught:
                if not is_acknowledged:
                    raise DeliveryError("Discord has stopped answering heartbeats")
                due_s, is_acknowledged = trio.current_time() + interval_s, False
                await _say(socket, HEARTBEAT, seq)
            elif frame.op == HEARTBEAT:
                await _say(socket, HEARTBEAT, seq)
            elif frame.op == HEARTBEAT_ACK:
                is_acknowledged = True
            elif frame.op in (DISPATCH, RECONNECT, INVALID_SESSION):
                seq = frame.seq or seq
                await backlog.send(frame)
                if frame.op != DISPATCH:
                    return

    async def _dispatch(self, kind: str, data: Any, seq: int | None) -> None:
        self._resumes = 0
        if kind == "READY":  # A new session replays nothing.
            self._bookmarks.fall_behind()
            session = _Session(str(data["session_id"]), str(data["resume_gateway_url"]), seq or 0)
            self._at = _Position(session, is_behind=True)
            await self.link.remember(self._at)
        with self.link.skipping_malformed():
            if kind in ("CHANNEL_UPDATE", "THREAD_UPDATE"):
                self._chats.forget(data["id"])
            elif kind == "MESSAGE_CREATE":
                await self._bookmarks.in_order(data["channel_id"], partial(self._take_live, data, seq))
        self._reach(seq)

    def _reach(self, seq: int | None) -> None:
        """Never past a message that waits for its chat's history, which only memory holds."""
        if self._at.session and not self._bookmarks.is_holding:
            self._at.session.seq = seq or self._at.session.seq

    async def _take_live(self, raw: dict[str, Any], seq: int | None) -> None:
        if await self._take(raw):
            self._reach(seq)
            await self.link.remember(self._at)

    async def _take(self, raw: dict[str, Any]) -> bool:
        with self.link.skipping_malformed():
            is_taken = bool((message := await self._read(raw)) and await self.link.receive(message))
            await self._bookmarks.note(raw["channel_id"], raw["id"], is_taken)
            return is_taken
        return False

    async def _catch_up(self) -> None:
        if self._at.is_behind:
            await self._bookmarks.catch_up()
            self._at.is_behind = False
            await self.link.remember(self._at)

    async def _read_missed(self, chat: str, after: str) -> tuple[str, bool]:
        paced, path = self._bookmarks.paced, f"channels/{chat}/messages?after={after}&limit={PAGE_MESSAGES}"
        page = await paced(partial(self._call, "GET", path))
        members = recent.Lookups(lambda member: paced(partial(self._member, member)))
        for raw in (messages := oldest_first(page, "id")):
            if self._bookmarks.has_passed(chat, raw["id"]):
                continue
            with self.link.skipping_malformed():
                # Unlike an event, history does not tell a sender's roles, which may be what lets them in.
                server, author = (await self._chats.get(chat)).get("guild_id"), web.segment(raw["author"]["id"])
                member = await members.get(f"guilds/{server}/members/{author}") if server else {}
                await self._take({**raw, "guild_id": server, "member": member})
        return messages[-1]["id"] if messages else after, len(page) == PAGE_MESSAGES

    async def _member(self, path: str) -> Any:
        try:
            return await self._call("GET", path)
        except DeliveryError as error:
            if error.permanent:  # They have left the server.
                return {}
            raise

    async def _read(self, message: dict[str, Any]) -> Incoming | None:
        author, server = message["author"], message.get("guild_id")
        if author.get("bot") or message.get("webhook_id") or message["type"] not in _TYPES_WITH_WORDS:
            return None
        chat = await self._chats.get(message["channel_id"]) if server else {}
        in_thread, member = chat.get("type") in _THREAD_TYPES, message.get("member", {})
        text = re.sub(rf"^\s*<@!?{self._me}>[\s,:]*(?=\S)", "", message["content"])
        forwarded = [snapshot["message"] for snapshot in message.get("message_snapshots") or ()]
        return Incoming(
            id=message["id"],
            chat=chat["parent_id"] if in_thread else message["channel_id"],
            sender=author["id"],
            text="\n".join([text, *(markup.as_forwarded(each["content"]) for each in forwarded)]),
            kind="channel" if server else "direct",
            thread=message["channel_id"] if in_thread else None,
            mentioned=any(user["id"] == self._me for user in message["mentions"])
            or (message.get("referenced_message") or {}).get("author", {}).get("id") == self._me,
            files=tuple(
                File(file["url"], file["filename"], file.get("content_type"))
                for each in (message, *forwarded)
                for file in each["attachments"]
            ),
            sender_name=member.get("nick") or author.get("global_name") or author["username"],
            roles=tuple(member.get("roles", ())),
            space=server,
            title=chat.get("name"),
        )

    async def _path(self, route: Route) -> str:
        target = route.thread_id or re.sub("^(discord:)?(channel:)?", "", route.to or "")
        if target.startswith("user:"):
            target = (await self._direct_chats.get(target.removeprefix("user:")))["id"]
        return f"channels/{web.segment(target)}"

    async def _call(self, verb: str, path: str, body: object = None) -> Any:
        headers = {"authorization": f"Bot {self._token}", "user-agent": f"DiscordBot (clawtrio, {__version__})"}
        bucket = verb, re.sub(r"(?<=/members)/\d+|(?<=/messages)[/?].*", "", path)
        if refill_s := self._refills_s.get(bucket):  # Discord bans a bot that runs into its limits too often.
            await trio.sleep_until(refill_s)
        answer = await web.call(self.link.http, verb, f"{self._root}/{path}", body, headers)
        if answer.headers.get("x-ratelimit-remaining") == "0":
            wait_s = min(float(answer.headers.get("x-ratelimit-reset-after", 1)), MAX_BUCKET_WAIT_S)
            recent.keep(self._refills_s, bucket, trio.current_time() + wait_s, MAX_BUCKETS)
        if answer.status >= 300:
            raise answer.refusal(answer.json.get("message"), answer.json.get("retry_after"))
        return answer.decoded


async def _say(socket: WebSocketConnection, op: int, data: object) -> None:
    await socket.send_message(msgspec.json.encode({"op": op, "d": data}).decode())


CHANNEL: Final = Discord

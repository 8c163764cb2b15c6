"""Matrix, through the client-server API. Encrypted rooms are not served."""

from __future__ import annotations

import re
import secrets
from typing import Any, Final
from urllib.parse import urlencode

import msgspec

from clawtrio.channels import markup, recent, web
from clawtrio.channels.api import Channel, File, Incoming, Link, Part, Upload
from clawtrio.envelope import Route
from clawtrio.errors import DeliveryError

POLL_S: Final = 30
PAGE_EVENTS: Final = 50
MAX_PAGES: Final = 200
MAX_HTML_BYTES: Final = 30_000  # An event may take 64 KiB, and an edit holds its text twice besides.
_NOTHING: Final[dict[str, list[str]]] = {"types": []}
_EVENTS: Final = {"types": ["m.room.message", "m.room.encrypted", "m.room.member", "m.room.name"], "limit": PAGE_EVENTS}
_FILTER: Final = {
    "presence": _NOTHING,
    "account_data": _NOTHING,
    "room": {"timeline": _EVENTS, "state": _NOTHING, "ephemeral": _NOTHING, "account_data": _NOTHING},
}
_FILE_TYPES: Final = ("m.image", "m.file", "m.audio", "m.video")


class Matrix(Channel):
    name = "matrix"
    can_edit = True
    typing_lasts_s = 10

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        settings = link.settings
        self._root = link.require("homeserver", settings.homeserver, "MATRIX_HOMESERVER").rstrip("/")
        self._token = link.require("accessToken", settings.access_token, "MATRIX_ACCESS_TOKEN")
        self._rooms = recent.Lookups(self._describe)
        self._me = ""

    async def listen(self) -> None:
        self._me = (await self._call("GET", "account/whoami"))["user_id"]
        user, since = await self.link.recall() or (None, None)
        since, wait_s = since if user == self._me else None, 0
        while True:
            query = _query(filter=_FILTER, timeout=wait_s * 1000, since=since)
            news = await self._call("GET", f"sync?{query}", within_s=POLL_S + 2 * web.TIMEOUT_S)
            rooms = news.get("rooms", {})
            if since:  # What was said before the very first start is not answered.
                for room_id, room in rooms.get("join", {}).items():
                    await self._catch_up(room_id, room.get("timeline", {}), since)
            for room_id in rooms.get("invite", {}):
                await self._consider_joining(room_id)
            if rooms or not since:
                await self.link.remember([self._me, news["next_batch"]])
            if not wait_s:
                self.link.connected()
            since, wait_s = news["next_batch"], POLL_S

    async def send(self, route: Route, part: Part, key: str) -> str:
        return await self._post(route, _content(part), key)

    async def send_file(self, route: Route, file: Upload) -> None:
        content = web.Content(file.mime_type, file.data)
        uploaded = await self._call("POST", f"upload?{_query(filename=file.name)}", content, api="media")
        kind = f"m.{file.mime_type.partition('/')[0]}"
        fields = {"msgtype": kind if kind in _FILE_TYPES else "m.file", "url": uploaded["content_uri"]}
        about = {"filename": file.name, "info": {"mimetype": file.mime_type, "size": len(file.data)}}
        await self._post(route, _content(Part(file.name)) | fields | about, secrets.token_hex(12))

    def edit_every_s(self, route: Route) -> float:
        return 5  # Synapse's default allows one event in five seconds, after a burst of ten.

    async def edit(self, route: Route, message_id: str, part: Part) -> None:
        relation = {"rel_type": "m.replace", "event_id": message_id}
        content = {**_content(Part(f"* {part.text}")), "m.new_content": _content(part), "m.relates_to": relation}
        await self._call("PUT", f"{_path(route)}/send/m.room.message/{secrets.token_hex(12)}", content)

    async def delete(self, route: Route, message_id: str) -> None:
        await self._call("PUT", f"{_path(route)}/redact/{web.segment(message_id)}/{secrets.token_hex(12)}", {})

    async def typing(self, route: Route) -> None:
        state = {"typing": True, "timeout": int(self.typing_lasts_s * 1000)}
        await self._call("PUT", f"{_path(route)}/typing/{web.segment(self._me)}", state)

    async def stop_typing(self, route: Route) -> None:
        await self._call("PUT", f"{_path(route)}/typing/{web.segment(self._me)}", {"typing": False})

    async def fetch(self, file: File, max_bytes: int) -> bytes:
        if not (found := re.fullmatch(r"mxc://([^/]+)/([\w-]+)", file.ref, re.ASCII)):
            raise DeliveryError("it is not on the service's own servers")
        url = f"{self._root}/_matrix/client/v1/media/download/{web.segment(found[1])}/{found[2]}"
        return await web.download(self.link.http, url, max_bytes, root=self._root, token=self._token)

    def format(self, markdown: str) -> Part:
        html = markup.as_html(markdown)
        return Part(markdown, html=html if len(msgspec.json.encode(html)) <= MAX_HTML_BYTES else "")

    def normal_id(self, written: str) -> str:
        return written.removeprefix("user:")

    async def _post(self, route: Route, content: dict[str, Any], key: str) -> str:
        if thread := route.thread_id:
            fallback = {"is_falling_back": True, "m.in_reply_to": {"event_id": thread}}
            content["m.relates_to"] = {"rel_type": "m.thread", "event_id": thread, **fallback}
        return str((await self._call("PUT", f"{_path(route)}/send/m.room.message/{key}", content))["event_id"])

    async def _catch_up(self, room_id: str, timeline: dict[str, Any], since: str) -> None:
        events = timeline.get("events", [])
        changes = list(map(self._membership, events))
        if "join" in changes:
            # A room that was just joined comes with its history. Only what followed the invitation is for us.
            invitations = [at for at, change in enumerate(changes) if change == "invite"]
            events = events[invitations[-1] if invitations else changes.index("join") :]
        elif timeline.get("limited"):
            self._rooms.forget(room_id)
            await self._fill_gap(room_id, since, timeline["prev_batch"])
        await self._take(room_id, events)

    async def _fill_gap(self, room_id: str, start: str, end: str) -> None:
        for _ in range(MAX_PAGES):
            query = _query(**{"from": start}, to=end, dir="f", limit=PAGE_EVENTS, filter=_EVENTS)
            page = await self._ask(f"rooms/{web.segment(room_id)}/messages?{query}")
            await self._take(room_id, page.get("chunk", []))
            if page.get("end") in (None, start):
                return
            start = page["end"]

    async def _take(self, room_id: str, events: list[dict[str, Any]]) -> None:
        if any("state_key" in event for event in events):  # First: a reply goes to whoever is in the room by now.
            self._rooms.forget(room_id)
        for event in events:
            with self.link.skipping_malformed():
                if event["type"] == "m.room.encrypted":
                    route = Route(channel=self.name, to=room_id, account_id=self.link.id)
                    self.link.undelivered(route, "The room is encrypted, so its messages cannot be read.")
                elif event["type"] == "m.room.message" and (message := await self._read(room_id, event)):
                    await self.link.receive(message)

    async def _read(self, room_id: str, event: dict[str, Any]) -> Incoming | None:
        content, settings = event["content"], self.link.settings
        relation, kind = content.get("m.relates_to") or {}, content.get("msgtype")
        # A notice is a bot's, and is never answered.
        if event["sender"] == self._me or kind in (None, "m.notice") or relation.get("rel_type") == "m.replace":
            return None
        members, title = await self._rooms.get(room_id)
        is_direct = members.keys() == {self._me, event["sender"]} and room_id not in (
            settings.groups or settings.rooms or {}
        )
        body = content["body"]
        files: tuple[File, ...] = ()
        text = re.sub(r"\A(> .*\n)+\n", "", body) if "m.in_reply_to" in relation else body
        if kind in _FILE_TYPES:
            name = content.get("filename") or body
            files = (File(str(content.get("url")), str(name), str(content.get("info", {}).get("mimetype"))),)
            text = "" if name == body else text
        mentioned = self._me in (content.get("m.mentions") or {}).get("user_ids", ()) or self._me in body
        names = "|".join(map(re.escape, filter(None, (self._me, members.get(self._me)))))
        return Incoming(
            id=event["event_id"],
            chat=room_id,
            sender=event["sender"],
            text=re.sub(rf"^(?:{names})[\s,:]+(?=\S)", "", text) if mentioned else text,
            kind="direct" if is_direct else "channel",
            thread=relation["event_id"] if relation.get("rel_type") == "m.thread" else None,
            mentioned=mentioned,
            files=files,
            sender_name=members.get(event["sender"]),
            title=title,
        )

    async def _describe(self, room_id: str) -> tuple[dict[str, str | None], str | None]:
        """The names of a room's members, and its own."""
        path = f"rooms/{web.segment(room_id)}"
        joined = (await self._ask(f"{path}/joined_members")).get("joined", {})
        title = (await self._ask(f"{path}/state/m.room.name")).get("name")
        return {user: _text(about.get("display_name")) for user, about in joined.items()}, _text(title)

    async def _consider_joining(self, room_id: str) -> None:
        settings = self.link.settings
        listed = settings.auto_join == "allowlist" and not {room_id, "*"}.isdisjoint(settings.auto_join_allowlist or ())
        if listed or settings.auto_join == "always":
            try:
                await self._call("POST", f"rooms/{web.segment(room_id)}/join", {})
            except DeliveryError as error:
                if error.retry_after_s:
                    raise
                # Anyone can invite from a server that is down, and that must not hold up the other rooms.
                self.link.undelivered(
                    Route(channel=self.name, to=room_id, account_id=self.link.id), f"Not joined: {error}"
                )

    def _membership(self, event: dict[str, Any]) -> object:
        """How an event changes our own membership. A new display name does not."""
        with self.link.skipping_malformed():
            if event["type"] == "m.room.member" and event["state_key"] == self._me:
                now, before = event["content"]["membership"], (event.get("unsigned") or {}).get("prev_content") or {}
                return None if now == before.get("membership") else now
        return None

    async def _ask(self, path: str) -> dict[str, Any]:
        """Nothing, for what does not exist or is in a room that has been left."""
        try:
            return await self._call("GET", path)
        except DeliveryError as error:
            if error.permanent:
                return {}
            raise

    async def _call(
        self, verb: str, path: str, body: object = None, within_s: float = web.TIMEOUT_S, api: str = "client"
    ) -> dict[str, Any]:
        url, headers = f"{self._root}/_matrix/{api}/v3/{path}", {"authorization": f"Bearer {self._token}"}
        answer = await web.call(self.link.http, verb, url, body, headers, within_s)
        if answer.status >= 300:
            raise answer.refusal(
                answer.json.get("error") or answer.json.get("errcode"), answer.json.get("retry_after_ms", 0) / 1000
            )
        return answer.json


def _path(route: Route) -> str:
    return f"rooms/{web.segment(re.sub('^(matrix:)?(room:|channel:)?', '', route.to or ''))}"


def _content(part: Part) -> dict[str, Any]:
    """With `m.mentions` present and empty, not even `@room` in the text notifies anyone."""
    formatted = {"format": "org.matrix.custom.html", "formatted_body": part.html} if part.html else {}
    return {"msgtype": "m.text", "body": part.text, "m.mentions": {}, **formatted}


def _query(**fields: object) -> str:
    given = {name: value for name, value in fields.items() if value is not None}
    return urlencode({name: msgspec.json.encode(v) if isinstance(v, dict) else v for name, v in given.items()})


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None


CHANNEL: Final = Matrix

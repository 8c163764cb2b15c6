"""Telegram, through the Bot API with long polling."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Final
from urllib.parse import quote

import msgspec

from clawtrio.channels import markup, web
from clawtrio.channels.api import Channel, File, Incoming, Link, Part, Upload
from clawtrio.envelope import Route
from clawtrio.errors import DeliveryError

POLL_S: Final = 30
MAX_PHOTO_BYTES: Final = 10_000_000
GENERAL_TOPIC: Final = "1"
_ENTITIES: Final = {"strike": "strikethrough", "link": "text_link"}
_DETAILS: Final = {"link": "url", "pre": "language"}
_FILE_KINDS: Final = ("document", "audio", "voice", "video", "video_note")
_DATA_KINDS: Final = ("contact", "poll", "checklist", "rich_message")


class Telegram(Channel):
    name = "telegram"
    limit = 4096
    limit_spans = 100
    can_edit = True
    thread_word = "topic"

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._token = link.require("botToken", link.settings.bot_token, "TELEGRAM_BOT_TOKEN")
        self._root = (link.settings.api_root or "https://api.telegram.org").rstrip("/")
        self._offset: int | None = None

    async def listen(self) -> None:
        """Telegram keeps an update until a later offset is asked for, so none has to be stored."""
        me, wait_s = await self._call("getMe"), 0
        await self._call("deleteWebhook")  # Polling is refused while one is set. The updates that wait are kept.
        while True:
            poll = {"offset": self._offset, "timeout": wait_s, "allowed_updates": ["message"]}
            updates = await self._call("getUpdates", poll, POLL_S + web.TIMEOUT_S)
            if not wait_s:
                self.link.connected()
            for update in updates:
                with self.link.skipping_malformed():
                    if "message" in update and (message := _read(update["message"], me)):
                        await self.link.receive(message)
            # After a quiet week the ids begin again at random, so an old offset could skip new updates.
            self._offset, wait_s = updates[-1]["update_id"] + 1 if updates else None, POLL_S

    async def send(self, route: Route, part: Part, key: str) -> str:
        return str((await self._write("sendMessage", _place_to_post(route), part))["message_id"])

    async def send_file(self, route: Route, file: Upload) -> None:
        if file.mime_type in ("image/jpeg", "image/png") and len(file.data) <= MAX_PHOTO_BYTES:
            try:
                await self._call("sendPhoto", _place_to_post(route), file=("photo", file))
                return
            except DeliveryError as error:
                if not error.permanent:  # Otherwise it may only have an odd shape.
                    raise
        await self._call("sendDocument", _place_to_post(route), file=("document", file))

    def edit_every_s(self, route: Route) -> float:
        return 3.5 if _place(route)["chat_id"].startswith("-") else 1.5  # A group takes 20 messages a minute.

    async def edit(self, route: Route, message_id: str, part: Part) -> None:
        try:
            await self._write("editMessageText", _message(route, message_id), part)
        except DeliveryError as error:
            if "message is not modified" not in str(error):
                raise

    async def delete(self, route: Route, message_id: str) -> None:
        await self._call("deleteMessage", _message(route, message_id))

    async def typing(self, route: Route) -> None:
        await self._call("sendChatAction", {**_place(route), "action": "typing"})

    async def fetch(self, file: File, max_bytes: int) -> bytes:
        found = await self._call("getFile", {"file_id": file.ref})
        url = f"{self._root}/file/bot{self._token}/{quote(found.get('file_path', ''))}"
        return await web.download(self.link.http, url, max_bytes, root=self._root)

    def format(self, markdown: str) -> Part:
        return markup.with_spans(markdown, links=True)

    def normal_id(self, written: str) -> str:
        return written.removeprefix("tg:")

    async def _write(self, method: str, where: dict[str, Any], part: Part) -> Any:
        entities = [
            {"type": _ENTITIES.get(span.style, span.style), "offset": span.start, "length": span.length}
            | ({_DETAILS[span.style]: span.detail} if span.style in _DETAILS and span.detail else {})
            for span in part.spans[: self.limit_spans]
        ]
        preview = {"is_disabled": self.link.settings.link_preview is False}
        params = {**where, "text": part.text, "link_preview_options": preview}
        try:
            return await self._call(method, {**params, "entities": entities})
        except DeliveryError as error:
            if not (error.permanent and re.search("entit|url", str(error), re.IGNORECASE)):
                raise
        return await self._call(method, params)  # A link that Telegram dislikes must not cost the reply.

    async def _call(
        self,
        method: str,
        params: Mapping[str, Any] = {},
        within_s: float = web.TIMEOUT_S,
        file: tuple[str, Upload] | None = None,
    ) -> Any:
        given = {name: value for name, value in params.items() if value is not None}
        url = f"{self._root}/bot{self._token}/{method}"
        for _ in range(2):
            body = web.form(given, *file) if file else given
            answer = await web.call(self.link.http, "POST", url, body, within_s=within_s)
            if answer.json.get("ok"):
                return answer.json["result"]
            hints = answer.json.get("parameters", {})
            # A group that becomes a supergroup gets another id, and so do its messages.
            if "migrate_to_chat_id" not in hints or "message_id" in given:
                break
            given["chat_id"] = str(hints["migrate_to_chat_id"])
        if answer.status == 404:
            raise DeliveryError("Telegram knows no such bot: check botToken and apiRoot")
        raise answer.refusal(answer.json.get("description"), hints.get("retry_after"))


def _place(route: Route) -> dict[str, Any]:
    """OpenClaw stores a chat as `telegram:<id>`, or as `telegram:<id>:topic:<id>`."""
    chat, _, topic = re.sub("^(telegram:|tg:)?(group:)?", "", route.to or "").partition(":topic:")
    thread = route.thread_id or topic
    return {"chat_id": chat, "message_thread_id": int(thread) if thread else None}


def _place_to_post(route: Route) -> dict[str, Any]:
    """The general topic takes typing under its id, but no messages."""
    place = _place(route)
    return {"chat_id": place["chat_id"]} if place["message_thread_id"] == int(GENERAL_TOPIC) else place


def _message(route: Route, message_id: str) -> dict[str, Any]:
    return {"chat_id": _place(route)["chat_id"], "message_id": int(message_id)}


def _read(message: dict[str, Any], me: dict[str, Any]) -> Incoming | None:
    author, chat = message.get("from"), message["chat"]
    if not author or author.get("is_bot") or message.get("is_automatic_forward"):
        return None
    text = _text(message)
    command = re.match(r"(/\w+)@(\w+)", text)
    if command and command[2].lower() != me["username"].lower():
        return None
    handle = f"@{re.escape(me['username'])}\\b"
    answered = message.get("reply_to_message", {})
    # Every message in a topic counts as an answer to the one that created it.
    answers_bot = answered.get("from", {}).get("id") == me["id"] and "forum_topic_created" not in answered
    topic = str(message["message_thread_id"]) if message.get("is_topic_message") else None
    words = re.sub(rf"(?i)^(?:{handle}[\s,:]*(?=\S)|(/\w+){handle})", r"\1", text)
    if words and "forward_origin" in message:
        words = markup.as_forwarded(text)
    return Incoming(
        id=f"{me['id']}:{message['message_id']}",  # Each bot's private chats count from 1.
        chat=str(chat["id"]),
        sender=str(author["id"]),
        text=words,
        kind="direct" if chat["type"] == "private" else "group",
        thread=topic or (GENERAL_TOPIC if chat.get("is_forum") else None),
        mentioned=answers_bot or re.search(rf"(?i)(?<!\w){handle}", text) is not None or command is not None,
        files=_files(message),
        sender_name=" ".join(filter(None, (author.get("first_name"), author.get("last_name")))),
        title=chat.get("title"),
    )


def _text(message: dict[str, Any]) -> str:
    if place := message.get("location"):
        return f"[A location: {place['latitude']}, {place['longitude']}]"
    if kind := next((kind for kind in _DATA_KINDS if kind in message), None):
        return f"[A {kind}: {msgspec.json.encode(message[kind]).decode()}]"
    text = message.get("text") or message.get("caption") or message.get("sticker", {}).get("emoji", "")
    entities = message.get("entities") or message.get("caption_entities") or ()
    return "\n".join([text, *(f"[A link: {each['url']}]" for each in entities if each["type"] == "text_link")])


def _files(message: dict[str, Any]) -> tuple[File, ...]:
    if sizes := message.get("photo"):
        return (File(sizes[-1]["file_id"], "photo.jpg", "image/jpeg"),)
    found = ((kind, message[kind]) for kind in _FILE_KINDS if kind in message)
    return tuple(File(file["file_id"], file.get("file_name", kind), file.get("mime_type")) for kind, file in found)


CHANNEL: Final = Telegram

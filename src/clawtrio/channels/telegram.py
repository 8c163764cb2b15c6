"""Telegram, through the Bot API with long polling."""

from __future__ import annotations

import re
from typing import Any, Final
from urllib.parse import quote

from clawtrio.channels import markup, web
from clawtrio.channels.api import Channel, File, Incoming, Link, Part
from clawtrio.envelope import Route
from clawtrio.errors import DeliveryError

POLL_S: Final = 30
MAX_ENTITIES: Final = 100
GENERAL_TOPIC: Final = "1"
_ENTITIES: Final = {"strike": "strikethrough", "link": "text_link"}
_DETAILS: Final = {"link": "url", "pre": "language"}
_FILE_KINDS: Final = ("document", "audio", "voice", "video", "video_note")


class Telegram(Channel):
    name = "telegram"
    limit = 4096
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
        place = _place(route)
        if place["message_thread_id"] == int(GENERAL_TOPIC):  # It takes typing under its id, but no messages.
            place["message_thread_id"] = None
        return str((await self._write("sendMessage", place, part))["message_id"])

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
            for span in part.spans[:MAX_ENTITIES]
        ]
        preview = {"is_disabled": self.link.settings.link_preview is False}
        params = {**where, "text": part.text, "link_preview_options": preview}
        try:
            return await self._call(method, {**params, "entities": entities})
        except DeliveryError as error:
            if not (error.permanent and re.search("entit|url", str(error), re.IGNORECASE)):
                raise
        return await self._call(method, params)  # A link that Telegram dislikes must not cost the reply.

    async def _call(self, method: str, params: dict[str, Any] | None = None, within_s: float = web.TIMEOUT_S) -> Any:
        given = {name: value for name, value in (params or {}).items() if value is not None}
        url = f"{self._root}/bot{self._token}/{method}"
        answer = await web.call(self.link.http, "POST", url, given, within_s=within_s)
        if not answer.json.get("ok"):
            if answer.status == 404:
                raise DeliveryError("Telegram knows no such bot: check botToken and apiRoot")
            raise answer.refusal(answer.json.get("description"), answer.json.get("parameters", {}).get("retry_after"))
        return answer.json["result"]


def _place(route: Route) -> dict[str, Any]:
    """OpenClaw stores a chat as `telegram:<id>`, or as `telegram:<id>:topic:<id>`."""
    chat, _, topic = re.sub("^(telegram:|tg:)?(group:)?", "", route.to or "").partition(":topic:")
    thread = route.thread_id or topic
    return {"chat_id": chat, "message_thread_id": int(thread) if thread else None}


def _message(route: Route, message_id: str) -> dict[str, Any]:
    return {"chat_id": _place(route)["chat_id"], "message_id": int(message_id)}


def _read(message: dict[str, Any], me: dict[str, Any]) -> Incoming | None:
    author, chat = message.get("from"), message["chat"]
    if not author or author.get("is_bot") or message.get("is_automatic_forward"):
        return None
    text = message.get("text") or message.get("caption") or message.get("sticker", {}).get("emoji", "")
    if place := message.get("location"):
        text = f"[A location: {place['latitude']}, {place['longitude']}]"
    command = re.match(r"(/\w+)@(\w+)", text)
    if command and command[2].lower() != me["username"].lower():
        return None
    handle = f"@{re.escape(me['username'])}\\b"
    answered = message.get("reply_to_message", {})
    # Every message in a topic counts as an answer to the one that created it.
    answers_bot = answered.get("from", {}).get("id") == me["id"] and "forum_topic_created" not in answered
    topic = str(message["message_thread_id"]) if message.get("is_topic_message") else None
    words = re.sub(rf"(?i)^(?:{handle}[\s,:]*(?=\S)|(/\w+){handle})", r"\1", text)
    if words and "forward_origin" in message:  # Somebody else's words are not the sender's command.
        words = "[Forwarded]\n" + "\n".join(f"> {line}" for line in text.splitlines())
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


def _files(message: dict[str, Any]) -> tuple[File, ...]:
    if sizes := message.get("photo"):
        return (File(sizes[-1]["file_id"], "photo.jpg", "image/jpeg"),)
    found = ((kind, message[kind]) for kind in _FILE_KINDS if kind in message)
    return tuple(File(file["file_id"], file.get("file_name", kind), file.get("mime_type")) for kind, file in found)


CHANNEL: Final = Telegram

"""WhatsApp, through Meta's Cloud API. Messages come as signed webhooks."""

from __future__ import annotations

import hmac
import re
from typing import Any, Final
from urllib.parse import parse_qsl

import trio
from msgspec import structs

from clawtrio.channels import markup, recent, web
from clawtrio.channels.access import phone_number
from clawtrio.channels.api import Channel, File, Incoming, Link, Part, Upload, WebRequest
from clawtrio.envelope import Route
from clawtrio.jsontext import decode_json

CHECK_EVERY_S: Final = 300
MAX_RECENT_CHATS: Final = 1000
_MARKS: Final = {"bold": "*", "italic": "_", "strike": "~", "code": "`", "pre": "```"}
_USER_ID: Final = re.compile(r"[A-Za-z]{2}\.")  # It stands in for the number of someone who has a username.
_FILE_KINDS: Final = ("image", "sticker", "document", "audio", "video")
_MAX_MEDIA_BYTES: Final = {"image": 5_000_000, "audio": 16_000_000, "video": 16_000_000}
_OWN_TYPES: Final = (
    r"image/(jpeg|png|webp)|audio/(aac|amr|mp4|mpeg|ogg)|video/(mp4|3gpp)|application/(pdf|msword|vnd\.(ms-|openxml).*)"
)
# The API answers these with 4xx, but a reply is kept: they pass, or the owner can mend them.
_RATE_LIMITS_S: Final = {4: 60, 80007: 60, 130429: 5, 131048: 300, 131056: 6}
_OWN_FAULTS: Final = (1, 2, 131000, 131016, 131057, 133004)
_TOKEN_FAULTS: Final = (0, 3, 10, 190, *range(200, 300), 131005)
_ACCOUNT_FAULTS: Final = (368, 131031, 131042)
_PASSING: Final = (*_RATE_LIMITS_S, *_OWN_FAULTS, *_TOKEN_FAULTS, *_ACCOUNT_FAULTS)


class WhatsApp(Channel):
    name = "whatsapp"
    limit = 4096
    typing_lasts_s = 25

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        settings = link.settings
        self._token = link.require(
            "accessToken (for the Cloud API; a linked device is not served)", settings.access_token
        )
        self._number = link.require("phoneNumberId", settings.phone_number_id)
        self._secret = link.require("appSecret", settings.app_secret)
        self._verify_token = link.require("verifyToken", settings.verify_token)
        self._root = (settings.api_root or "https://graph.facebook.com/v26.0").rstrip("/")
        self._latest: dict[str | None, str] = {}
        """The last message of each chat, since typing is shown as an answer to one."""

    async def listen(self) -> None:
        """There is no connection to hold, so this only finds out whether the token still works."""
        await self._call("GET", self._number)
        self.link.connected()
        while True:
            await trio.sleep(CHECK_EVERY_S)
            await self._call("GET", self._number)

    async def webhook(self, request: WebRequest) -> tuple[int, bytes]:
        if request.method != "POST":
            query = dict(parse_qsl(request.query))
            is_ours = hmac.compare_digest(query.get("hub.verify_token", "").encode(), self._verify_token.encode())
            return (200, query.get("hub.challenge", "").encode()) if is_ours else (403, b"")
        signature = "sha256=" + hmac.new(self._secret.encode(), request.body, "sha256").hexdigest()
        if not hmac.compare_digest(request.headers.get("x-hub-signature-256", "").encode(), signature.encode()):
            return 403, b""
        with self.link.skipping_malformed():
            for entry in decode_json(request.body)["entry"]:
                for change in entry["changes"]:
                    with self.link.skipping_malformed():
                        if change["value"].get("metadata", {}).get("phone_number_id") == self._number:
                            await self._take(change["value"])
        return 200, b""

    async def send(self, route: Route, part: Part, key: str) -> str:
        sent = await self._post({**_recipient(route), "type": "text", "text": {"body": part.text}})
        return str(sent["messages"][0]["id"])

    async def send_file(self, route: Route, file: Upload) -> None:
        if not re.fullmatch(_OWN_TYPES, file.mime_type) and b"\0" not in file.data:  # Its one type for any text.
            file = structs.replace(file, mime_type="text/plain")
        upload = web.form({"messaging_product": "whatsapp", "type": file.mime_type}, "file", file)
        media = {"id": (await self._call("POST", f"{self._number}/media", upload))["id"]}
        kind = file.mime_type.partition("/")[0]
        if len(file.data) > _MAX_MEDIA_BYTES.get(kind, 0) or file.mime_type == "image/webp":
            kind, media = "document", {**media, "filename": file.name}
        await self._post({**_recipient(route), "type": kind, kind: media})

    async def typing(self, route: Route) -> None:
        if message_id := self._latest.get(route.to):
            await self._post({"status": "read", "message_id": message_id, "typing_indicator": {"type": "text"}})

    async def fetch(self, file: File, max_bytes: int) -> bytes:
        url, domains = (await self._call("GET", web.segment(file.ref))).get("url", ""), ("fbsbx.com", "whatsapp.net")
        return await web.download(self.link.http, url, max_bytes, root=self._root, domains=domains, token=self._token)

    def format(self, markdown: str) -> Part:
        return markup.with_marks(markdown, _MARKS)

    def normal_id(self, written: str) -> str:
        return phone_number(written)

    async def _take(self, news: dict[str, Any]) -> None:
        names: dict[str, str] = {}
        with self.link.skipping_malformed():
            for contact in news.get("contacts", ()):
                if isinstance(name := contact.get("profile", {}).get("name"), str):
                    names[contact.get("wa_id") or contact["user_id"]] = name
        for raw in news.get("messages", ()):
            with self.link.skipping_malformed():
                if raw["type"] == "system":  # Its body, such as word of a changed number, is Meta's own.
                    continue
                message = _read(raw, names)
                if message.text or message.files:
                    recent.keep(self._latest, message.chat, message.id, MAX_RECENT_CHATS)
                if "group_id" not in raw:
                    await self.link.receive(message)
        # A message that the API has taken can still fail, as when the person last wrote more than a day ago.
        for status in news.get("statuses", ()):
            for error in status.get("errors", ())[:1]:
                to = phone_number(status.get("recipient_id") or status["recipient_user_id"])
                route = Route(channel=self.name, to=to, account_id=self.link.id)
                self.link.undelivered(route, f"{error.get('title')} ({error.get('code')})")

    async def _post(self, fields: dict[str, Any]) -> dict[str, Any]:
        return await self._call("POST", f"{self._number}/messages", {"messaging_product": "whatsapp", **fields})

    async def _call(self, verb: str, path: str, body: object = None) -> dict[str, Any]:
        headers = {"authorization": f"Bearer {self._token}"}
        answer = await web.call(self.link.http, verb, f"{self._root}/{path}", body, headers)
        if answer.status >= 300:
            error = answer.json.get("error", {})
            code = error.get("code")
            why = ": ".join(filter(None, (error.get("message"), error.get("error_data", {}).get("details"))))
            is_passing = code in _PASSING or error.get("is_transient")
            raise answer.refusal(why, _RATE_LIMITS_S.get(code), False if is_passing else None)
        return answer.json


def _recipient(route: Route) -> dict[str, str]:
    """Under `to`, a user id is taken for a phone number, and the message is dropped without an error."""
    to = phone_number((route.to or "").removeprefix("whatsapp:"))
    return {"recipient_type": "individual", "recipient" if _USER_ID.match(to) else "to": to}


def _read(message: dict[str, Any], names: dict[str, str]) -> Incoming:
    author, user_id = message.get("from") or message["from_user_id"], message.get("from_user_id")
    kind, sender = message["type"], phone_number(author)
    content = message[kind] if isinstance(message.get(kind), dict) else {}
    text = content.get("body") or content.get("caption") or content.get("text") or ""
    if kind == "location":
        text = _note("A location", *map(content.get, ("latitude", "longitude", "name", "address")))
    elif kind == "contacts":
        text = "\n".join(map(_contact, message[kind]))
    context = message.get("context", {})
    if text and (context.get("forwarded") or context.get("frequently_forwarded")):
        text = markup.as_forwarded(text)
    files = (
        [File(content["id"], content.get("filename", kind), content.get("mime_type"))] if kind in _FILE_KINDS else []
    )
    return Incoming(
        id=message["id"],
        chat=sender,
        sender=sender,
        text=text,
        files=tuple(files),
        sender_name=names.get(author),
        aliases=(user_id,) if user_id else (),
    )


def _contact(card: dict[str, Any]) -> str:
    numbers = (each.get("phone") for each in card.get("phones", ()))
    return _note("A contact", card.get("name", {}).get("formatted_name"), *numbers)


def _note(what: str, *details: object) -> str:
    return f"[{what}: {', '.join(str(each) for each in details if each is not None)}]"


CHANNEL: Final = WhatsApp

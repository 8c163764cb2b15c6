"""Signal, through the HTTP daemon of signal-cli."""

from __future__ import annotations

import base64
import re
from collections import deque
from contextlib import AsyncExitStack
from typing import Any, Final
from urllib.parse import urlencode

import msgspec
import trio

from clawtrio.channels import markup, web
from clawtrio.channels.access import phone_number
from clawtrio.channels.api import Channel, File, Incoming, Link, Part, Upload
from clawtrio.envelope import Route
from clawtrio.errors import DeliveryError, Unavailable
from clawtrio.http import EventParser
from clawtrio.jsontext import decode_json

QUIET_S: Final = 120  # The daemon sends a keep-alive every 15 s.
MAX_HOLD_S: Final = 3600
LAST_WRITES_S: Final = 3
SLICE_BYTES: Final = 3 << 18  # Of a file, so that Base64 never holds the event loop for long.
_STYLES: Final = {
    "bold": "BOLD",
    "italic": "ITALIC",
    "strike": "STRIKETHROUGH",
    "code": "MONOSPACE",
    "pre": "MONOSPACE",
}
_USER_ERROR, _UNTRUSTED_KEY, _RATE_LIMIT = -1, -4, -5
_MENTION: Final = "\ufffc"


class Signal(Channel):
    name = "signal"
    limit_bytes = 2000  # Signal's apps drop a longer message in silence.
    typing_lasts_s = 10

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        settings = link.settings
        self._account = phone_number(link.require("account", settings.account))
        usual = f"http://{settings.http_host or '127.0.0.1'}:{settings.http_port or 8080}"
        self._root = (settings.http_url or usual).rstrip("/")

    async def listen(self) -> None:
        url, parser = f"{self._root}/api/v1/events?{urlencode({'account': self._account})}", EventParser()
        last_id = await self.link.recall()  # The daemon first repeats the later events that it still has in memory.
        headers = {"last-event-id": last_id} if re.fullmatch("[!-~]+", last_id or "") else {}
        async with AsyncExitStack() as stack:
            with web.reaching(url, QUIET_S):
                response = await stack.enter_async_context(self.link.http.stream("GET", url, headers=headers))
            if response.status != 200:
                raise DeliveryError(f"signal-cli gives no events for {self._account} (HTTP {response.status})")
            self.link.connected()
            while True:
                with web.reaching(url, QUIET_S):
                    chunk = await response.receive_some()
                if not chunk:
                    raise DeliveryError("signal-cli has closed the connection")
                messages: deque[Incoming] = deque()
                for event in (events := parser.feed(chunk)):
                    with self.link.skipping_malformed():
                        messages += filter(None, [self._read(decode_json(event.data).get("envelope", {}))])
                is_worth_storing = bool(messages) or not last_id  # To get a receipt again does no harm.
                await self._hand_over(messages)
                if is_worth_storing and events and (last_id := events[-1].id):
                    await self.link.remember(last_id)

    async def send(self, route: Route, part: Part, key: str) -> str:
        styles = [f"{span.start}:{span.length}:{_STYLES[span.style]}" for span in part.spans]
        return str(
            (await self._call("send", {**_target(route), "message": part.text, "textStyle": styles}))["timestamp"]
        )

    async def send_file(self, route: Route, file: Upload) -> None:
        """As data, since the daemon may not see the gateway's files."""
        attachment = f"data:{file.mime_type};filename={file.name};base64,"
        request = self._request("send", {**_target(route), "attachments": [attachment]})
        await self._post(await trio.to_thread.run_sync(_ending_in, request, file.data))

    async def typing(self, route: Route) -> None:
        await self._call("sendTyping", _target(route))

    async def fetch(self, file: File, max_bytes: int) -> bytes:
        size, attachment_id, to = file.ref.split(" ", 2)
        if int(size) > max_bytes:
            raise web.too_large(max_bytes)
        chat = {"groupId": to.removeprefix("group:")} if to.startswith("group:") else {"recipient": to}
        encoded = (await self._call("getAttachment", {"id": attachment_id, **chat}))["data"]
        data = bytearray()
        for at in range(0, len(encoded), SLICE_BYTES):
            data += base64.b64decode(encoded[at : at + SLICE_BYTES])
            await trio.lowlevel.checkpoint()
        if len(data) > max_bytes:  # The size above is only what the sender claims.
            raise web.too_large(max_bytes)
        return bytes(data)

    def format(self, markdown: str) -> Part:
        return markup.with_spans(markdown, links=False)

    def normal_id(self, written: str) -> str:
        name = written.removeprefix("uuid:")
        return f"group:{name}" if name.endswith("=") and not name.startswith("group:") else phone_number(name)

    async def _hand_over(self, messages: deque[Incoming]) -> None:
        """An older daemon repeats nothing, so what has been read is stored even if the gateway is stopping."""
        try:
            await self._store(messages)
        except trio.Cancelled:
            with trio.move_on_after(LAST_WRITES_S, shield=True):
                await self._store(messages)
            raise

    async def _store(self, messages: deque[Incoming]) -> None:
        giving_up_s = trio.current_time() + MAX_HOLD_S
        while messages:
            try:
                with self.link.skipping_malformed():
                    await self.link.receive(messages[0])
                messages.popleft()
            except Unavailable:
                if trio.current_time() > giving_up_s:
                    raise
                await trio.sleep(5)

    def _read(self, envelope: dict[str, Any]) -> Incoming | None:
        data, number, uuid = envelope.get("dataMessage"), envelope.get("sourceNumber"), envelope.get("sourceUuid")
        if not data or number == self._account:
            return None
        sender, group = number or envelope["sourceUuid"], data.get("groupInfo") or {}
        to = f"group:{group['groupId']}" if group else sender
        text, mentions = data.get("message") or "", sorted(data.get("mentions") or (), key=lambda each: each["start"])
        for mention in mentions:
            is_us = mention.get("number") == self._account
            name = "" if is_us and mention["start"] == 0 and text[1:].strip() else f"@{mention.get('name')}"
            text = text.replace(_MENTION, name, 1)
        attachments = () if self.link.settings.ignore_attachments else data.get("attachments") or ()
        return Incoming(
            id=f"{uuid or sender}:{envelope['timestamp']}",
            chat=group.get("groupId", sender),
            sender=sender,
            text=text,
            kind="group" if group else "direct",
            to=to,
            mentioned=any(mention.get("number") == self._account for mention in mentions)
            or (data.get("quote") or {}).get("authorNumber") == self._account,
            files=tuple(
                File(f"{file.get('size') or 0} {file['id']} {to}", file.get("filename"), file.get("contentType"))
                for file in attachments
            ),
            sender_name=envelope.get("sourceName"),
            aliases=tuple(filter(None, (uuid, to if group else None))),
            title=group.get("groupName"),
        )

    async def _call(self, method: str, params: dict[str, Any]) -> Any:
        return await self._post(self._request(method, params))

    def _request(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        return {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"account": self._account, **params}}

    async def _post(self, request: object) -> Any:
        answer = await web.call(self.link.http, "POST", f"{self._root}/api/v1/rpc", request)
        if "result" in answer.json:
            return answer.json["result"]
        error = answer.json.get("error", {})
        code, details = error.get("code"), str(error.get("data"))
        # A send that reached nobody is a user error whatever its cause, which only the details name.
        is_limited = code == _RATE_LIMIT or "RATE_LIMIT_FAILURE" in details
        is_final = code in (_USER_ERROR, _UNTRUSTED_KEY) and "NETWORK_FAILURE" not in details
        raise answer.refusal(error.get("message"), 60 if is_limited else None, is_final and not is_limited)


def _ending_in(request: dict[str, Any], data: bytes) -> web.Content:
    """The request with `data` added to its last string. Joining bytes releases the GIL, unlike encoding JSON."""
    head, quote, tail = msgspec.json.encode(request).rpartition(b'"')
    pieces = [base64.b64encode(data[at : at + SLICE_BYTES]) for at in range(0, len(data), SLICE_BYTES)]
    return web.Content("application/json", b"".join([head, *pieces, quote, tail]))


def _target(route: Route) -> dict[str, Any]:
    to = re.sub("^(signal:)?(uuid:)?", "", route.to or "")
    return {"groupId": to.removeprefix("group:")} if to.startswith("group:") else {"recipient": [to]}


CHANNEL: Final = Signal

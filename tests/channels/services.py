"""A fake of each chat service, written from its API's documentation. Each refuses what the real one refuses."""

import base64
import hmac
import html
import json
import re
import sys
from contextlib import suppress
from html.parser import HTMLParser
from pathlib import Path
from types import MappingProxyType as Fixed

import trio
from trio_websocket import ConnectionClosed

from tests.channels.fake import RETRY_AFTER_S, Fake, Refusal, cut, units, utf8_bytes

NUMBERS = Fixed({"owner": "+15550100001", "ann": "+15550100002", "bob": "+15550100003"})


def marked(text, bold=r"\*"):
    """The styles of a text with marks."""
    assert text.count("```") % 2 == 0, "a code block is left open"
    return {
        "bold": re.findall(rf"(?<![*\w]){bold}([^*\s][^*]*){bold}(?![*\w])", text),
        "code": re.findall(r"(?s)```\w*\n(.*?)\n```", text),
    }


class Telegram(Fake):
    name, limit, kind = "telegram", 4096, "group"
    token = "4242:s3cret-token-0123456789"
    users = Fixed({"owner": "1001", "ann": "1002", "bob": "1003"})
    chats = Fixed({**users, "group": "-100777"})
    group_key, thread_key = "telegram:group:-100777", "telegram:group:-100777:topic:7"
    PAGE, FORMER_GROUP = 3, "-777"

    def __init__(self):
        super().__init__()
        self.updates, self.has_webhook = [], True

    def settings(self):
        return {"botToken": self.token, "apiRoot": self.url}

    def deliver(self, said):
        chat = {"id": int(self.chat_of(said)), "type": "private"}
        if said.group:
            chat |= {"type": "supergroup", "title": "Garden", **({"is_forum": True} if said.thread else {})}
        author = {"id": int(self.users[said.who]), "is_bot": False, "first_name": said.who.title()}
        message = {"message_id": said.number, "date": 1, "chat": chat, "from": author}
        message["caption" if said.file else "text"] = "@Claw_Bot " * said.mention + said.text
        if said.thread:
            opening = {"message_id": 7, "from": {"id": 4242}, "forum_topic_created": {"name": "Roses"}}
            message |= {"message_thread_id": 7, "is_topic_message": True, "reply_to_message": opening}
        if said.file and said.file[1] == "image/png":
            message["photo"] = [{"file_id": "thumbnail"}, {"file_id": str(said.number)}]
        elif said.file:
            message["document"] = {"file_id": str(said.number), "file_name": said.file[0], "mime_type": said.file[1]}
        self.inject(message)

    def inject(self, message):
        self.updates.append({"update_id": next(self._numbers), "message": message})
        self.wake()

    def refuse(self, kind):
        code, words = {
            "limited": (429, "Too Many Requests"),
            "down": (502, "Bad Gateway"),
            "gone": (403, "Forbidden: bot was blocked by the user"),
        }[kind]
        more = {"parameters": {"retry_after": RETRY_AFTER_S}} if kind == "limited" else {}
        return code, {"ok": False, "error_code": code, "description": words, **more}

    async def answer(self, request):
        if request.path.startswith(f"/file/bot{self.token}/documents/"):
            return 200, self.file_of(request.path.rpartition("/")[2])[2]
        bot, method = request.path.strip("/").split("/")
        if bot != f"bot{self.token}":
            return 401, {"ok": False, "error_code": 401, "description": f"Unauthorized: {request.path}"}
        params = request.form if method in ("sendPhoto", "sendDocument") else request.json
        assert None not in params.values()
        if params.get("chat_id") == self.FORMER_GROUP:
            moved = {
                "description": "Bad Request: group chat was upgraded",
                "parameters": {"migrate_to_chat_id": -100777},
            }
            return 400, {"ok": False, "error_code": 400, **moved}
        if method == "sendPhoto" and not params["photo"][2].startswith(b"\x89PNG"):
            return 400, {"ok": False, "error_code": 400, "description": "Bad Request: IMAGE_PROCESS_FAILED"}
        if any(re.match(r"\w+://[^./]*(/|$)", entity.get("url", "")) for entity in params.get("entities", ())):
            return 400, {"ok": False, "error_code": 400, "description": "Bad Request: Wrong HTTP URL"}
        if method == "getUpdates" and self.has_webhook:
            return 409, {"ok": False, "error_code": 409, "description": "Conflict: webhook is active"}
        if method == "getUpdates":
            return 200, {"ok": True, "result": await self._poll(params)}
        if method == "editMessageText" and self.find(params["message_id"]).text == params["text"]:
            return 400, {"ok": False, "error_code": 400, "description": "Bad Request: message is not modified"}
        return 200, {"ok": True, "result": self._perform(method, params)}

    async def _poll(self, params):
        while self.updates and self.updates[0]["update_id"] < params.get("offset", 0):
            if isinstance(number := self.updates.pop(0)["message"].get("message_id"), int):
                self.acknowledged.add(number)
        await self.wait_for(lambda: self.updates, params["timeout"])
        return self.updates[: self.PAGE]

    def _perform(self, method, params):
        match method:
            case "getMe":
                return {"id": 4242, "is_bot": True, "first_name": "Claw", "username": "claw_bot"}
            case "deleteWebhook":
                assert not params.get("drop_pending_updates")
                self.has_webhook = False
            case "getFile":
                return {"file_id": params["file_id"], "file_path": f"documents/{params['file_id']}"}
            case "sendMessage":
                assert params.get("message_thread_id") in (None, 7), "message thread not found"
                thread = "message_thread_id" in params
                return {
                    "message_id": self.post(params["chat_id"], params["text"], thread=thread, **self._looks(params))
                }
            case "sendPhoto" | "sendDocument":
                name, _, data = params[method.removeprefix("send").lower()]
                self.post_file(params["chat_id"], name, data, params.get("message_thread_id") == "7")
            case "editMessageText":
                self.change(params["message_id"], params["text"], **self._looks(params))
            case "deleteMessage":
                self.shown.remove(self.find(params["message_id"]))
            case "sendChatAction":
                self.typing.append(self.name_of(params["chat_id"]))
            case _:
                raise LookupError(method)
        return True

    def _looks(self, params):
        text, found = params["text"], {}
        assert "parse_mode" not in params
        assert len(params.get("entities", [])) <= 100, "the rest would be ignored"
        for entity in params.get("entities", []):
            assert entity["type"] in ("bold", "italic", "strikethrough", "code", "pre", "text_link")
            assert entity.get("url", "https:").startswith(("https:", "http:")), "it mentions a user"
            assert 0 < entity["length"] <= units(text) - entity["offset"]
            found.setdefault(entity["type"], []).append(cut(text, entity["offset"], entity["length"]))
        return {"bold": found.get("bold", []), "code": found.get("pre", []), "links": found.get("text_link", [])}


def _is_broadcast(event):
    return event.get("subtype") == "thread_broadcast"


class Slack(Fake):
    name, limit, kind, has_typing = "slack", 4000, "channel", False
    users = Fixed({"owner": "U0OWNER", "ann": "U0ANN", "bob": "U0BOB"})
    chats = Fixed({"owner": "D0OWNER", "ann": "D0ANN", "bob": "D0BOB", "group": "C0GARDEN"})
    group_key, thread_key = "slack:channel:c0garden", "slack:channel:c0garden:thread:1700000000.000007"
    APP_TOKEN, THREAD = "xapp-1-0123456789", "1700000000.000007"
    PAGE, size_of = 3, staticmethod(utf8_bytes)

    async def start(self, nursery):
        await super().start(nursery)
        self.socket_url = await self.listen_for_websockets(self._converse)
        self.tickets, self.unacknowledged, self.history, self.slots = set(), {}, [], {}

    def settings(self):
        return {"botToken": self.token, "appToken": self.APP_TOKEN, "apiRoot": f"{self.url}/api"}

    def deliver(self, said):
        event = {"user": self.users[said.who], "channel": self.chat_of(said), "ts": f"1700000000.{said.number:06}"}
        event["text"] = "<@U0BOT> " * said.mention + html.escape(said.text, quote=False)
        event |= {"thread_ts": self.THREAD} if said.thread else {}
        if said.file:
            url = said.file_url or f"{self.url}/files/{said.number}"
            event |= {"files": [{"name": said.file[0], "mimetype": said.file[1], "url_private_download": url}]}
        message = {"type": "message", "channel_type": "channel" if said.group else "im"}
        message |= {"subtype": "file_share"} if said.file else {}
        self.history.append({**event, **message})
        for kind in [message] + [{"type": "app_mention"}] * said.mention:
            self._emit({**event, **kind}, said.number)

    def forget_events(self):
        """As after a long downtime."""
        self.unacknowledged.clear()

    def _emit(self, event, number=None):
        self.unacknowledged[f"envelope-{next(self._numbers)}"] = number, {"team_id": "T0HOME", "event": event}
        self.wake()

    async def _converse(self, path, socket):
        assert path in self.tickets, "a URL is for one connection"
        self.tickets.remove(path)
        await socket.send_message(json.dumps({"type": "hello"}))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._dispatch, socket)
            with suppress(ConnectionClosed):
                while True:
                    (envelope_id,) = json.loads(await socket.get_message()).values()
                    self.acknowledged.add(self.unacknowledged.pop(envelope_id, [None])[0])
            nursery.cancel_scope.cancel()

    async def _dispatch(self, socket):
        """An event does not wait for the acknowledgement of the one before it."""
        sent = set()
        with suppress(ConnectionClosed):
            while True:
                await self.wait_for(lambda: self.unacknowledged.keys() - sent)
                sent.add(envelope_id := next(each for each in self.unacknowledged if each not in sent))
                envelope = {"envelope_id": envelope_id, "payload": self.unacknowledged[envelope_id][1]}
                await socket.send_message(json.dumps({"type": "events_api", **envelope}))

    def refuse(self, kind):
        if kind == "limited":
            return 429, {"ok": False, "error": "ratelimited"}, ("retry-after", str(RETRY_AFTER_S))
        return (503, b"<html>") if kind == "down" else (200, {"ok": False, "error": "channel_not_found"})

    async def answer(self, request):
        method = request.path.removeprefix("/api/")
        if method.startswith("/upload/"):
            name, length = self.slots[method]
            assert (request.method, len(request.body)) == ("POST", length)
            self.slots[method] = name, request.body
            return 200, b"OK"
        token = self.APP_TOKEN if method == "apps.connections.open" else self.token
        if request.headers["authorization"] != f"Bearer {token}":
            return 200, {"ok": False, "error": "invalid_auth"}
        if method.startswith("/files/"):
            return 200, self.file_of(method.removeprefix("/files/"))[2]
        if method == "conversations.info":
            return 200, {"ok": True, "channel": {"id": request.query["channel"], "name": "Garden"}}
        if method == "users.info":
            return 200, {"ok": True, "user": {"real_name": request.query["user"][2:].title()}}
        if method in ("conversations.history", "conversations.replies"):
            await self.read(request.query["channel"], 50, within_s=60)
            return 200, {"ok": True, **self._page(request.query, method.endswith("replies"))}
        if method == "files.getUploadURLExternal":
            self.slots[slot := f"/upload/{next(self._numbers)}"] = (
                request.query["filename"],
                int(request.query["length"]),
            )
            return 200, {"ok": True, "upload_url": self.url + slot, "file_id": slot}
        assert request.method == "POST"
        return 200, {"ok": True, **self._perform(method, request.json)}

    def _page(self, query, is_thread):
        """A chat comes newest first and without its threads, and a thread oldest first behind its parent."""
        assert int(query["limit"]) < 1000
        wanted = query["channel"], query["ts"] if is_thread else None
        found = [
            {name: value for name, value in event.items() if not name.startswith("channel")}
            for event in self.history
            if event["ts"] > query["oldest"]
            and (event["channel"], event.get("thread_ts") if is_thread or not _is_broadcast(event) else None) == wanted
        ]
        parent = {
            "type": "message",
            "user": "U0ANN",
            "text": "<@U0BOT> Old",
            "ts": self.THREAD,
            "thread_ts": self.THREAD,
        }
        at = int(query.get("cursor", 0))
        page = ([parent, *found] if is_thread else found[::-1])[at:]
        cursor = str(at + self.PAGE) if page[self.PAGE :] else ""
        return {"messages": page[: self.PAGE], "has_more": bool(cursor), "response_metadata": {"next_cursor": cursor}}

    def _perform(self, method, params):
        text = params.get("text", "")
        assert not re.search(r"<(?!https?:|mailto:)|&(?!amp;|lt;|gt;)", text), "it mentions someone, or is not escaped"
        assert not params.get("link_names")
        match method:
            case "auth.test":
                return {"user_id": "U0BOT", "team_id": "T0HOME"}
            case "conversations.open":
                return {"channel": {"id": "D" + params["users"][1:]}}
            case "files.completeUploadExternal":
                (file,) = params["files"]
                self.post_file(
                    params["channel_id"], *self.slots.pop(file["id"]), params.get("thread_ts") == self.THREAD
                )
            case "apps.connections.open":
                self.tickets.add(path := f"/link/?ticket={next(self._numbers)}")
                return {"url": self.socket_url + path}
            case "chat.postMessage":
                assert params.get("thread_ts") in (None, self.THREAD)
                number = self.post(params["channel"], text, thread="thread_ts" in params, **marked(text))
                self._emit({"type": "message", "user": "U0BOT", "bot_id": "B0", "text": text, "ts": f"1.{number}"})
                return {"channel": params["channel"], "ts": f"1.{number}"}
            case "chat.update":
                self.change(params["ts"][2:], text, **marked(text))
                self._emit({"type": "message", "subtype": "message_changed", "channel": params["channel"]})
            case "chat.delete":
                self.shown.remove(self.find(params["ts"][2:]))
            case _:
                raise LookupError(method)
        return {}


class Discord(Fake):
    name, limit, kind, has_acks = "discord", 2000, "channel", False
    users = Fixed({"owner": "9001", "ann": "9002", "bob": "9003"})
    chats = Fixed({"owner": "8001", "ann": "8002", "bob": "8003", "group": "8777"})
    group_key, thread_key = "discord:channel:8777", "discord:channel:8777:thread:8007"
    BOT, THREAD, HEARTBEAT_S = "4242", "8007", 41.25

    async def start(self, nursery):
        await super().start(nursery)
        self.socket_url = await self.listen_for_websockets(self._converse)
        self.events, self.nonces, self.session, self.identifies = [], {}, None, 0
        self.history, self.closes_with, self.has_small_bucket, self.refill_s = [], None, False, 0
        self.answers_heartbeats, self.heartbeats, self.resumes = True, 0, 0

    def settings(self):
        return {"token": self.token, "apiRoot": f"{self.url}/api/v10"}

    def deliver(self, said):
        message = {"id": str(said.number), "type": 0, "channel_id": self.THREAD if said.thread else self.chat_of(said)}
        message["author"] = {"id": self.users[said.who], "username": said.who, "global_name": said.who.title()}
        message |= {"content": f"<@{self.BOT}> " * said.mention + said.text, "attachments": []}
        message["mentions"] = [{"id": self.BOT}] * said.mention
        message |= {"guild_id": "7000", "member": {"nick": None, "roles": ["55"]}} if said.group else {}
        if said.file:
            url = said.file_url or f"{self.url}/attachments/{said.number}"
            message["attachments"] = [{"filename": said.file[0], "content_type": said.file[1], "url": url}]
        self.history.append({name: value for name, value in message.items() if name not in ("guild_id", "member")})
        self._emit("MESSAGE_CREATE", message)

    def forget_events(self):
        self.session = None

    def _emit(self, kind, data):
        self.events.append({"op": 0, "t": kind, "s": len(self.events) + 1, "d": data})
        self.wake()

    async def _converse(self, path, socket):
        assert path.endswith("?v=10&encoding=json")
        await socket.send_message(json.dumps({"op": 10, "d": {"heartbeat_interval": self.HEARTBEAT_S * 1000}}))
        first = json.loads(await socket.get_message())
        if self.closes_with:
            await socket.aclose(self.closes_with)
        elif first["d"]["token"] != self.token:
            await socket.aclose(4004, "Authentication failed.")
        elif first["op"] == 6 and first["d"]["session_id"] != self.session:
            await socket.send_message(json.dumps({"op": 9, "d": False}))
            await socket.get_message()
        else:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._dispatch, socket, self._greet(path, first["op"], first["d"]))
                await self._hear_heartbeats(socket)
                nursery.cancel_scope.cancel()

    def _greet(self, path, op, data):
        """Returns how many events the client has had."""
        if op == 6:
            assert path.startswith("/resume")
            self.resumes += 1
            self._emit("RESUMED", {})
            return data["seq"]
        assert op == 2
        assert data["intents"] & 1 << 15, "no message has content without this intent"
        self.identifies += 1
        self.events, self.session = [], f"session-{self.identifies}"
        self._emit("READY", {"session_id": self.session, "resume_gateway_url": f"{self.socket_url}/resume"})
        return 0

    async def _dispatch(self, socket, seen):
        with suppress(Exception):
            while True:
                await self.wait_for(lambda: len(self.events) > seen)  # noqa: B023
                await socket.send_message(json.dumps(self.events[seen]))
                seen += 1

    async def _hear_heartbeats(self, socket):
        while not socket.closed:
            with trio.move_on_after(self.HEARTBEAT_S * 1.5) as waiting, suppress(Exception):
                self.heartbeats += json.loads(await socket.get_message())["op"] == 1
                if self.answers_heartbeats:
                    await socket.send_message(json.dumps({"op": 11}))
            if waiting.cancelled_caught:
                self.violations.append("no heartbeat")
                return
        if socket.closed.code in (1000, 1001):
            self.session = None

    def refuse(self, kind):
        if kind == "limited":
            return 429, {"message": "You are being rate limited.", "retry_after": RETRY_AFTER_S + 0.0, "global": False}
        return (502, b"") if kind == "down" else (403, {"message": "Missing Access", "code": 50001})

    async def answer(self, request):
        if request.path.startswith("/attachments/"):
            assert "authorization" not in request.headers
            return 200, self.file_of(request.path.rpartition("/")[2])[2]
        assert request.headers["user-agent"].startswith("DiscordBot (")
        if request.headers["authorization"] != f"Bot {self.token}":
            return 401, {"message": "401: Unauthorized", "code": 0}
        match request.method, *request.path.removeprefix("/api/v10/").split("/"):
            case "GET", "users", "@me":
                return 200, {"id": self.BOT}
            case "GET", "gateway", "bot":
                return 200, {"url": self.socket_url}
            case "GET", "guilds", "7000", "members", _:
                return 200, {"nick": None, "roles": ["55"]}
            case "GET", "channels", chat, "messages":
                after, limit = int(request.query["after"]), int(request.query["limit"])
                assert limit <= 100
                await self.read(chat, 50, within_s=1)
                later = [each for each in self.history if each["channel_id"] == chat and int(each["id"]) > after]
                return 200, later[:limit][::-1]
            case "GET", "channels", chat if chat not in (self.chats["group"], self.THREAD):
                return 200, {"type": 1}
            case "GET", "channels", chat:
                place = {"guild_id": "7000", "parent_id": self.chats["group"]}
                return 200, {"name": "Garden", "type": 11 * (chat == self.THREAD), **place}
            case "POST", "channels", chat, "typing":
                self.typing.append(self.name_of(self.chats["group"] if chat == self.THREAD else chat))
            case "DELETE", "channels", _, "messages", number:
                self.shown.remove(self.find(number))
            case "POST" | "PATCH", "channels", chat, "messages", *number:
                return 200, {"id": str(self._write(chat, number, request))}, *self._spend()
            case _:
                raise LookupError(request.path)
        return 204, None

    def _spend(self):
        """With `has_small_bucket`, each message uses it up."""
        if not self.has_small_bucket:
            return ()
        assert trio.current_time() >= self.refill_s, "the rate limit's headers were not honoured"
        self.refill_s = trio.current_time() + 2.5
        return ("x-ratelimit-remaining", "0"), ("x-ratelimit-reset-after", "2.5")

    def _write(self, chat, number, request):
        if request.headers["content-type"].startswith("multipart/"):
            (about,), (name, _, data) = (
                json.loads(request.form["payload_json"])["attachments"],
                request.form["files[0]"],
            )
            assert about == {"id": 0, "filename": name}
            return self.post_file(self.chats["group"] if chat == self.THREAD else chat, name, data, chat == self.THREAD)
        params = request.json
        text, looks = params["content"], marked(params["content"], r"\*\*")
        assert params.get("allowed_mentions") == {"parse": []}, "it may ping everyone"
        if number:
            self.change(number[0], text, **looks)
            return number[0]
        assert len(params["nonce"]) <= 25
        if params["nonce"] not in self.nonces:
            thread = chat == self.THREAD
            self.nonces[params["nonce"]] = self.post(
                self.chats["group"] if thread else chat, text, thread=thread, **looks
            )
            self._emit(
                "MESSAGE_CREATE", {"id": "1", "channel_id": chat, "type": 0, "author": {"id": self.BOT, "bot": True}}
            )
        return self.nonces[params["nonce"]]


class WhatsApp(Fake):
    name, limit = "whatsapp", 4096
    can_edit = has_groups = has_threads = False
    users = chats = Fixed({**NUMBERS, "bob": "US.13491208655302741918"})  # Bob's username hides his number.
    NUMBER_ID, SECRET = "106540352242922", "app-secret-0123456789"
    MEDIA = (
        r"text/plain|image/(jpeg|png|webp)|video/(mp4|3gpp)|audio/(aac|amr|mp4|mpeg|ogg)"
        r"|application/(pdf|msword|vnd\.ms-(excel|powerpoint)|vnd\.openxmlformats-officedocument\..*)"
    )

    async def start(self, nursery):
        await super().start(nursery)
        self.unposted, self.media = [], {}
        nursery.start_soon(self._post_webhooks)

    def settings(self):
        keys = {"accessToken": self.token, "appSecret": self.SECRET, "verifyToken": "verify-0123456789"}
        return {**keys, "phoneNumberId": self.NUMBER_ID, "apiRoot": f"{self.url}/v26.0"}

    def deliver(self, said):
        self.unposted.append(said)
        self.wake()

    def news_of(self, said):
        number, kind, content = self.users[said.who].removeprefix("+"), "text", {"body": said.text}
        if said.file:
            kind = "image" if said.file[1] == "image/png" else "document"
            content = {
                "id": str(said.number),
                "caption": said.text,
                "filename": said.file[0],
                "mime_type": said.file[1],
            }
        author, contact = ("from", "wa_id") if number.isdecimal() else ("from_user_id", "user_id")
        message = {author: number, "id": f"wamid.{said.number}", "timestamp": "1", "type": kind, kind: content}
        return {"contacts": [{contact: number, "profile": {"name": said.who.title()}}], "messages": [message]}

    async def notify(self, news, secret=SECRET):
        value = {"messaging_product": "whatsapp", "metadata": {"phone_number_id": self.NUMBER_ID}, **news}
        body = json.dumps({"entry": [{"id": "1", "changes": [{"field": "messages", "value": value}]}]}).encode()
        signature = {"x-hub-signature-256": f"sha256={hmac.new(secret.encode(), body, 'sha256').hexdigest()}"}
        return (await self.gateway.http("POST", "/channels/whatsapp", body, signature, token=None)).status

    async def _post_webhooks(self):
        while True:
            await self.wait_for(lambda: self.unposted)
            if self.gateway and not self.is_down and await self.notify(self.news_of(self.unposted[0])) == 200:
                self.acknowledged.add(self.unposted.pop(0).number)
            else:
                await trio.sleep(5)

    def refuse(self, kind):
        known = {"limited": (400, 131056), "down": (500, 131000), "gone": (400, 131030)}
        status, code = known.get(kind, (400, 100 if kind == "transient" else kind))
        error = {"message": f"(#{code}) Not sent", "type": "OAuthException", "code": code}
        return status, {"error": {**error, "is_transient": kind == "transient"}}

    async def answer(self, request):
        if request.headers["authorization"] != f"Bearer {self.token}":
            return 401, {"error": {"message": "Invalid OAuth access token", "code": 190}}
        match request.method, *request.path.strip("/").split("/"):
            case "GET", "v26.0", self.NUMBER_ID:
                return 200, {"id": self.NUMBER_ID}
            case "GET", "v26.0", media:
                said = next(said for said in self.said if said.number == int(media))
                return 200, {"url": said.file_url or f"{self.url}/media/{media}"}
            case "GET", "media", media:
                return 200, self.file_of(media)[2]
            case "POST", "v26.0", self.NUMBER_ID, "media":
                fields = request.form
                assert (fields["messaging_product"], fields["type"]) == ("whatsapp", fields["file"][1])
                if not re.fullmatch(self.MEDIA, fields["type"]):
                    raise Refusal(100)
                self.media[media := str(next(self._numbers))] = fields["file"]
                return 200, {"id": media}
        params = request.json
        assert (request.path, params["messaging_product"]) == (f"/v26.0/{self.NUMBER_ID}/messages", "whatsapp")
        if "typing_indicator" in params:
            assert params["status"] == "read"
            self.typing += [said.who for said in self.said if f"wamid.{said.number}" == params["message_id"]]
            return 200, {"success": True}
        to = params.get("to") or params["recipient"]
        assert ("to" in params) == to.startswith("+"), "a user id goes under `recipient`, and a number under `to`"
        if params["type"] != "text":
            name, mime_type, data = self.media[params[params["type"]]["id"]]
            kind, fields = mime_type.partition("/")[0], params[params["type"]]
            assert params["type"] == (kind if kind in ("image", "audio", "video") else "document")
            assert fields.get("filename") == (name if params["type"] == "document" else None)
            return 200, {"messages": [{"id": f"wamid.{self.post_file(to, name, data)}"}]}
        text = params["text"]["body"]
        return 200, {"messages": [{"id": f"wamid.{self.post(to, text, **marked(text))}"}]}


class Signal(Fake):
    name, limit, kind = "signal", 2048, "group"
    size_of = staticmethod(utf8_bytes)
    can_edit = has_threads = has_acks = False
    users, GROUP, BOT = NUMBERS, "Ab/Cd+E=", "+15550104242"
    chats = Fixed({**users, "group": GROUP})
    group_key = f"signal:group:{GROUP}"

    def __init__(self):
        super().__init__()
        self.envelopes = []
        """Those that Signal's servers still have."""
        self.received, self.run = [], 1
        """What this run of the daemon has taken from them. `run` is None for a release whose events have no ids."""

    def settings(self):
        return {"account": self.BOT, "httpUrl": self.url}

    def deliver(self, said):
        data = {"timestamp": said.number, "message": "\ufffc " * said.mention + said.text}
        data["mentions"] = [{"name": self.BOT, "number": self.BOT, "start": 0, "length": 1}] * said.mention
        data |= {"groupInfo": {"groupId": self.GROUP, "groupName": "Garden"}} if said.group else {}
        if said.file:
            name, mime_type, content = said.file
            data["attachments"] = [
                {"id": str(said.number), "filename": name, "contentType": mime_type, "size": len(content)}
            ]
        source = {
            "sourceNumber": self.users[said.who],
            "sourceUuid": f"uuid-{said.who}",
            "sourceName": said.who.title(),
        }
        self.envelopes += [{**source, "typingMessage": {}}, {**source, "timestamp": said.number, "dataMessage": data}]
        self.wake()

    async def _events(self, last_id):
        """As with `--receive-mode on-connection`, messages wait while nobody listens."""
        self.reader = reader = object()
        run, _, number = (last_id or "").partition("-")
        seen = len(self.received) if not (last_id and self.run) else int(number) if run == str(self.run) else 0
        while self.reader is reader:
            yield b":\n"
            if self.gateway:
                self.receive()
            news, seen = list(enumerate(self.received, 1))[seen:], len(self.received)
            if news:
                yield "".join(self._event(*each) for each in news).encode()
            await self.wait_for(lambda: self.envelopes and self.gateway, 15)

    def receive(self):
        """The daemon also does so for a listener whose death it has not noticed."""
        self.received += self.envelopes
        self.envelopes = []

    def _event(self, number, envelope):
        event = f"event:receive\ndata:{json.dumps({'envelope': envelope, 'account': self.BOT})}\n\n"
        return f"id:{self.run}-{number}\n{event}" if self.run else event

    def refuse(self, kind):
        code, cause = {
            "limited": (-5, "RATE_LIMIT_FAILURE"),
            "down": (-1, "NETWORK_FAILURE"),
            "gone": (-1, "UNREGISTERED_FAILURE"),
            "no account": (-32602, None),
        }[kind]
        data = cause and {"response": {"results": [{"type": cause}]}}
        return 200, {"jsonrpc": "2.0", "id": 1, "error": {"code": code, "message": "Failed to send", "data": data}}

    async def answer(self, request):
        if request.path == "/api/v1/events":
            assert request.query["account"] == self.BOT
            return 200, self._events(request.headers.get("last-event-id")), ("content-type", "text/event-stream")
        call = request.json
        params, result = call["params"], {}
        assert (request.path, call["jsonrpc"], params["account"]) == ("/api/v1/rpc", "2.0", self.BOT)
        if call["method"] == "getAttachment":
            result = {"data": base64.b64encode(self.file_of(params["id"])[2]).decode()}
        elif call["method"] == "sendTyping":
            self.typing.append(self.name_of(params.get("groupId") or params["recipient"][0]))
        elif "attachments" in params:
            name, data = re.fullmatch(r"data:[\w/.+-]+;filename=([^;,]+);base64,(.*)", *params["attachments"]).groups()
            chat = params.get("groupId") or params["recipient"][0]
            result = {"timestamp": self.post_file(chat, name, base64.b64decode(data, validate=True))}
        else:
            assert call["method"] == "send"
            text, styled = params["message"], {"BOLD": [], "ITALIC": [], "STRIKETHROUGH": [], "MONOSPACE": []}
            for start, length, style in (each.split(":") for each in params["textStyle"]):
                assert int(start) + int(length) <= units(text)
                styled[style].append(cut(text, int(start), int(length)))
            chat = params.get("groupId") or params["recipient"][0]
            result = {"timestamp": self.post(chat, text, bold=styled["BOLD"], code=styled["MONOSPACE"])}
        return 200, {"jsonrpc": "2.0", "id": call["id"], "result": result}


RELAY = """#!{python} -IS
import os, select, socket, sys
assert sys.argv[1] == "rpc"
peer = socket.create_connection(("127.0.0.1", {port}))
peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
while True:
    source = select.select([0, peer.fileno()], [], [])[0][0]
    if not (data := os.read(source, 65536)):
        break
    os.write(1 if source else peer.fileno(), data)
"""


class IMessage(Fake):
    """The program that the channel starts is a relay between its standard streams and this fake."""

    name, limit, kind = "imessage", 4000, "group"
    can_edit = has_typing = has_threads = has_acks = False
    users = Fixed({**NUMBERS, "bob": "Bob@example.com"})
    chats = Fixed({"owner": 1, "ann": 2, "bob": 3, "group": 77})
    group_key = "imessage:group:77"
    PAGE = 3

    async def start(self, nursery):
        self.nursery, self.rows = nursery, []
        self.program = self.folder / "imsg"
        self.program.write_text(RELAY.format(python=sys.executable, port=await self.listen(self._converse)))
        self.program.chmod(0o700)
        (self.folder / "Attachments").mkdir()

    def settings(self):
        roots = [str(self.folder.resolve() / "Attach*")]
        return {"cliPath": str(self.program), "includeAttachments": True, "attachmentRoots": roots}

    def deliver(self, said):
        row = {"guid": f"G-{said.number}", "chat_id": self.chat_of(said), "sender": self.users[said.who]}
        row |= {"text": "Claw, " * said.mention + said.text, "is_group": said.group, "is_from_me": False}
        row |= {"chat_name": "Garden" if said.group else "", "attachments": []}
        if said.file:
            path = self.folder / ("elsewhere" if said.file_url else f"Attachments/{said.number}")
            path.write_bytes(said.file[2])
            row["attachments"] = [
                {"original_path": str(path), "transfer_name": said.file[0], "mime_type": said.file[1]}
            ]
        self._add(row)

    def _add(self, row):
        self.rows.append({**row, "id": len(self.rows) + 1})
        self.wake()

    async def _converse(self, stream):
        lock, unfinished, self.is_blocked = trio.Lock(), b"", False

        async def say(**fields):
            async with lock:
                with suppress(trio.BrokenResourceError):
                    await stream.send_all(json.dumps({"jsonrpc": "2.0", **fields}).encode() + b"\n")

        async def watch(seen):
            """More than a page at once overflows the buffer, which ends the subscription."""
            while True:
                await self.wait_for(lambda: len(self.rows) > seen)  # noqa: B023
                overflows = len(self.rows) > seen + self.PAGE
                for row in self.rows[seen : seen + self.PAGE]:
                    await say(method="message", params={"subscription": 1, "message": row})
                    seen += 1
                if overflows:
                    return await say(method="watch.overflow", params={"resume_after_rowid": seen, "terminal": True})

        async with trio.open_nursery() as nursery:
            with suppress(trio.BrokenResourceError):
                async for data in stream:
                    *lines, unfinished = (unfinished + data).split(b"\n")
                    for call in map(json.loads, lines):
                        if call["method"] == "watch.subscribe":
                            nursery.start_soon(watch, call["params"].get("since_rowid", len(self.rows)))
                        await say(id=call["id"], **self._perform(call["method"], call["params"]))
            nursery.cancel_scope.cancel()

    def _perform(self, method, params):
        if method == "watch.subscribe":
            return {"result": {"subscription": 1}}
        assert (method, len(params)) == ("send", 2), "it takes no unknown keys"
        if self.is_blocked:
            return {"error": {"code": -32004, "message": "An earlier send is still in flight"}}
        try:
            if "file" in params:
                self.post_file(params["chat_id"], Path(params["file"]).name, Path(params["file"]).read_bytes())
            else:
                self.post(params["chat_id"], params["text"])
        except Refusal as refusal:
            if refusal.kind == "in flight":
                self.is_blocked = True
                self.post(params["chat_id"], params["text"])
                return {"error": {"code": -32001, "message": "Unknown outcome", "data": {"retry_safe": False}}}
            return {"error": {"code": -32602 if refusal.kind == "gone" else -32603, "message": "Not sent"}}
        self._add({"chat_id": params["chat_id"], "sender": "", "text": params.get("text"), "is_from_me": True})
        return {"result": {"ok": True}}


class _Markup(HTMLParser):
    TAGS = "p br hr h1 h2 h3 h4 h5 h6 a ul ol li strong em s del code pre blockquote table thead tbody tr th td"

    def __init__(self, text):
        super().__init__()
        self.open, self.looks = [], {"bold": [], "code": []}
        self.feed(text)
        assert not self.open

    def handle_starttag(self, tag, attrs):
        assert tag in self.TAGS.split()
        self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.looks["bold"] += [data] * ("strong" in self.open)
        self.looks["code"] += [data.removesuffix("\n")] * ("pre" in self.open)


class Matrix(Fake):
    name, limit, kind = "matrix", 32_000, "channel"
    users = Fixed({name: f"@{name}:example.org" for name in ("owner", "ann", "bob")})
    chats = Fixed({name: f"!{name.title()}Room:example.org" for name in (*users, "group")})
    group_key = "matrix:channel:!GroupRoom:example.org"
    thread_key = f"{group_key}:thread:$Root"
    BOT, PAGE = "@claw:example.org", 3

    def __init__(self):
        super().__init__()
        self.events, self.transactions, self.media = [], {}, {}

    def settings(self):
        return {"homeserver": self.url, "accessToken": self.token}

    def deliver(self, said):
        content = {"msgtype": "m.text", "body": "Claw: " * said.mention + said.text}
        content["m.mentions"] = {"user_ids": [self.BOT] * said.mention}
        content |= {"m.relates_to": {"rel_type": "m.thread", "event_id": "$Root"}} if said.thread else {}
        if said.file:
            url = said.file_url or f"mxc://example.org/{said.number}"
            content |= {"msgtype": "m.file", "filename": said.file[0], "url": url, "info": {"mimetype": said.file[1]}}
        self.inject(self.chat_of(said), self.users[said.who], content, said.number)

    def inject(self, room, sender, content, number, kind="m.room.message"):
        self.events.append(
            {"type": kind, "room_id": room, "sender": sender, "content": content, "event_id": f"${number}"}
        )
        self.wake()

    def refuse(self, kind):
        if kind == "limited":
            return 429, {"errcode": "M_LIMIT_EXCEEDED", "error": "Too many", "retry_after_ms": RETRY_AFTER_S * 1000}
        return (502, b"<html>") if kind == "down" else (403, {"errcode": "M_FORBIDDEN", "error": "Not in the room"})

    async def answer(self, request):
        if request.headers["authorization"] != f"Bearer {self.token}":
            return 401, {"errcode": "M_UNKNOWN_TOKEN", "error": "Invalid access token"}
        match request.method, *request.path.removeprefix("/_matrix/client/").split("/"):
            case "GET", "v3", "account", "whoami":
                return 200, {"user_id": self.BOT}
            case "GET", "v3", "sync":
                return 200, await self._sync(int(request.query.get("since", -1)), int(request.query["timeout"]))
            case "GET", "v1", "media", "download", "example.org", media:
                return 200, self.file_of(media)[2]
            case "POST", "", "_matrix", "media", "v3", "upload":
                self.media[uri := f"mxc://example.org/{next(self._numbers)}"] = request.body
                return 200, {"content_uri": uri}
            case verb, "v3", "rooms", room, *rest:
                return self._in_room(room, (verb, *rest), request)
        raise LookupError(request.path)

    async def _sync(self, since, timeout_ms):
        self.acknowledged |= {int(event["event_id"][1:]) for event in self.events[: max(since, 0)]}
        await self.wait_for(lambda: len(self.events) > since, timeout_ms / 1000)
        rooms = {}
        for room in self.chats.values():
            if new := self._between(room, max(since, 0), len(self.events)):
                last = new[-self.PAGE :]
                timeline = {"limited": len(new) > self.PAGE, "prev_batch": str(last[0])}
                rooms[room] = {"timeline": {**timeline, "events": [self.events[at] for at in last]}}
        return {"next_batch": str(len(self.events)), **({"rooms": {"join": rooms}} if rooms else {})}

    def _between(self, room, start, end):
        return [at for at in range(start, end) if self.events[at]["room_id"] == room]

    def _in_room(self, room, call, request):
        name, query = self.name_of(room), request.query
        match call:
            case "GET", "messages":
                assert query["dir"] == "f"
                page = self._between(room, int(query["from"]), int(query["to"]))[: self.PAGE]
                return 200, {"chunk": [self.events[at] for at in page], **({"end": str(page[-1] + 1)} if page else {})}
            case "GET", "joined_members":
                people = {self.users[who]: who.title() for who in self.users if name in (who, "group")}
                return 200, {"joined": {user: {"display_name": n} for user, n in {**people, self.BOT: "Claw"}.items()}}
            case "GET", "state", "m.room.name":
                return (200, {"name": "Garden"}) if name == "group" else (404, {"errcode": "M_NOT_FOUND"})
            case "PUT", "typing", self.BOT:
                self.typing += [name] * request.json["typing"]
            case "PUT", "redact", event_id, _:
                self.shown.remove(self.find(event_id[1:]))
            case "PUT", "send", "m.room.message", transaction:
                assert len(request.body) < 65_000
                if transaction not in self.transactions:
                    self.transactions[transaction] = self._write(room, request.json)
                return 200, {"event_id": f"${self.transactions[transaction]}"}
            case _:
                raise LookupError(call)
        return 200, {}

    def _write(self, room, content):
        relation, newest = content.get("m.relates_to", {}), content.get("m.new_content", content)
        assert content["m.mentions"] == newest["m.mentions"] == {}, "@room may notify everyone"
        looks = _Markup(newest.get("formatted_body", "")).looks
        if "url" in content:
            data = self.media[content["url"]]
            assert content["info"]["size"] == len(data)
            assert (content["msgtype"] == "m.image") == content["info"]["mimetype"].startswith("image/")
            number = self.post_file(room, content["filename"], data, relation.get("event_id") == "$Root")
        elif relation.get("rel_type") == "m.replace":
            self.change(relation["event_id"][1:], newest["body"], **looks)
            number = next(self._numbers)
        else:
            number = self.post(room, content["body"], thread=relation.get("event_id") == "$Root", **looks)
        self.inject(room, self.BOT, content, number)
        return number


SERVICES = (Telegram, Slack, Discord, WhatsApp, Signal, IMessage, Matrix)

"""What the fakes of all chat services share: an HTTP server, the messages that people see, and scripted faults."""

import email.policy
import itertools
import json
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote

import h11
import trio
from trio_websocket import ConnectionClosed, wrap_server_stream

RETRY_AFTER_S = 6


def units(text):
    return len(text.encode("utf-16-le")) // 2


def utf8_bytes(text):
    return len(text.encode())


def cut(text, start, length):
    """Fails if either end is inside a character."""
    return text.encode("utf-16-le")[2 * start : 2 * (start + length)].decode("utf-16-le")


@dataclass
class Said:
    """What a person sends. `who` is "owner", "ann" or "bob"."""

    number: int
    who: str
    text: str
    group: bool = False
    thread: bool = False
    mention: bool = False
    file: tuple | None = None
    """Its name, type and content."""
    file_url: str | None = None


@dataclass
class Shown:
    """A message from the bot. `chat` is a person's name, or "group"."""

    id: int
    chat: str
    text: str
    thread: bool = False
    bold: list = field(default_factory=list)
    code: list = field(default_factory=list)
    links: list = field(default_factory=list)
    edits: int = 0


@dataclass
class Request:
    method: str
    path: str
    query: dict
    headers: dict
    body: bytes

    @property
    def json(self):
        assert not self.body or self.headers["content-type"].startswith("application/json")
        return json.loads(self.body or "{}")

    @property
    def form(self):
        """The fields of a multipart body. A file is its name, type and content."""
        head = f"content-type: {self.headers['content-type']}\r\n\r\n".encode()
        whole = email.message_from_bytes(head + self.body, policy=email.policy.HTTP)
        assert (whole.get_content_type(), whole.defects) == ("multipart/form-data", [])
        fields = {}
        for part in whole.iter_parts():
            name, data = part.get_param("name", header="content-disposition"), part.get_payload(decode=True)
            fields[name] = (
                (part.get_filename(), part.get_content_type(), data) if part.get_filename() else data.decode()
            )
        return fields


class Refusal(Exception):
    """`kind` is "limited", "down" or "gone". Each fake answers it in its service's own way."""

    def __init__(self, kind):
        self.kind = kind


class Fake:
    """A broken rule is an `assert`. It is answered with 400, and fails the test at its end."""

    can_edit = has_typing = has_groups = has_threads = has_acks = True
    size_of = staticmethod(units)
    token = "s3cret-token-0123456789"

    def __init__(self):
        self.shown, self.typing, self.violations, self.said = [], [], [], []
        self.faults = deque()
        """For each of the next writes, None or the kind of its refusal."""
        self.reads, self.read_faults = [], deque()
        """The time and chat of each call for history, and the refusals of the next ones."""
        self.unreadable = {}
        """The kind of refusal for all of a chat's history. "slow" is no answer until it is taken out."""
        self.uploads = []
        """The chat, name and content of each file from the bot, and whether it is in the thread."""
        self.acknowledged = set()
        self.is_down = False
        self.sends = 0
        self.gateway = None
        self._numbers = itertools.count(100)
        self._not_before_s = self._no_read_before_s = 0
        self._connections = set()
        self._news = trio.Event()

    async def start(self, nursery):
        self.nursery = nursery
        self.url = f"http://127.0.0.1:{await self.listen(self._serve_http)}"

    async def listen(self, serve):
        async def handle(stream):
            with trio.CancelScope() as scope, suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                self._connections.add(scope)
                if not self.is_down:
                    await serve(stream)

        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await self.nursery.start(trio.serve_listeners, handle, listeners)
        return listeners[0].socket.getsockname()[1]

    async def listen_for_websockets(self, converse):
        async def serve(stream):
            async with trio.open_nursery() as nursery:
                request = await wrap_server_stream(nursery, stream)
                try:
                    await converse(request.path, await request.accept())
                except AssertionError as broken:
                    self.violations.append(broken)
                except ConnectionClosed:
                    pass
                nursery.cancel_scope.cancel()

        self.serve_websocket = serve
        return f"ws://127.0.0.1:{await self.listen(serve)}"

    def cut_connections(self):
        while self._connections:
            self._connections.pop().cancel()

    def say(self, who, text, **options):
        said = Said(next(self._numbers), who, text, **options)
        self.said.append(said)
        self.deliver(said)
        return said

    def deliver(self, said):
        """Calling it again is a redelivery."""
        raise NotImplementedError

    def texts(self, chat):
        return [message.text for message in self.shown if message.chat == chat]

    def name_of(self, chat_id):
        return next(name for name, known in self.chats.items() if known == chat_id)

    def chat_of(self, said):
        return self.chats["group" if said.group else said.who]

    def file_of(self, number):
        return next(said.file for said in self.said if said.number == int(number))

    def write(self, text):
        assert text.strip(), "an empty message"
        assert self.size_of(text) <= self.limit, "too long"
        assert trio.current_time() >= self._not_before_s, "a rate limit was not honoured"
        if fault := self.faults.popleft() if self.faults else None:
            self._not_before_s = trio.current_time() + RETRY_AFTER_S * (fault == "limited") - 0.001
            raise Refusal(fault)

    async def read(self, chat_id, most, within_s):
        """A call for history, of which the service takes only so many."""
        now_s, chat = trio.current_time(), self.name_of(chat_id) if chat_id in self.chats.values() else chat_id
        self.reads.append((now_s, chat))
        assert now_s >= self._no_read_before_s, "a rate limit was not honoured"
        assert sum(at_s > now_s - within_s for at_s, _ in self.reads) <= most, "history is read too fast"
        await self.wait_for(lambda: self.unreadable.get(chat) != "slow")
        if fault := self.read_faults.popleft() if self.read_faults else self.unreadable.get(chat):
            self._no_read_before_s = now_s + RETRY_AFTER_S * (fault == "limited") - 0.001
            raise Refusal(fault)

    def add_people(self, count):
        """More senders, with ids in the form of the service's own. Returns their names."""
        ann, her_chat = self.users["ann"], self.chats["ann"]
        self.users, self.chats = dict(self.users), dict(self.chats)
        for number in range(count):
            user = self.users[f"p{number}"] = f"{ann}{number}"
            self.chats[f"p{number}"] = user if her_chat == ann else type(her_chat)(f"{her_chat}{number:03}")
        return [f"p{number}" for number in range(count)]

    def post(self, chat_id, text, **looks):
        self.write(text)
        self.sends += 1
        self.shown.append(Shown(next(self._numbers), self.name_of(chat_id), text, **looks))
        self.wake()
        return self.shown[-1].id

    def post_file(self, chat_id, name, data, thread=False):
        self.write(name)
        self.uploads.append((self.name_of(chat_id), name, data, thread))
        return next(self._numbers)

    def find(self, message_id):
        for message in self.shown:
            if message.id == int(message_id):
                return message
        raise Refusal("gone")

    def change(self, message_id, text, **looks):
        message = self.find(message_id)
        self.write(text)
        vars(message).update(looks, text=text, edits=message.edits + 1)
        self.wake()

    def wake(self):
        self._news.set()
        self._news = trio.Event()

    async def wait_for(self, condition, at_most_s=float("inf")):
        with trio.move_on_after(at_most_s):
            while not condition():
                await self._news.wait()

    async def _serve_http(self, stream):
        http = h11.Connection(h11.SERVER)
        while request := await _read_request(stream, http):
            try:
                status, body, *headers = await self.answer(request)
            except Refusal as refusal:
                status, body, *headers = self.refuse(refusal.kind)
            except (AssertionError, LookupError, ValueError) as broken:
                self.violations.append((request.path, repr(broken)))
                status, body, headers = 400, {}, []
            await stream.send_all(http.send(h11.Response(status_code=status, headers=headers)))
            if hasattr(body, "__aiter__"):
                async for chunk in body:
                    await stream.send_all(http.send(h11.Data(chunk)))
            elif status != 204:
                await stream.send_all(http.send(h11.Data(body if type(body) is bytes else json.dumps(body).encode())))
            await stream.send_all(http.send(h11.EndOfMessage()))
            http.start_next_cycle()


async def _read_request(stream, http):
    head, body = None, b""
    while not isinstance(event := http.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            if not (data := await stream.receive_some()):
                return None
            http.receive_data(data)
        elif isinstance(event, h11.Request):
            head = event
        else:
            body += event.data
    path, _, query = head.target.decode().partition("?")
    headers = {name.decode(): value.decode() for name, value in head.headers}
    return Request(head.method.decode(), unquote(path), dict(parse_qsl(query)), headers, body)

"""A gateway on a real port, in this process or in its own, and a small client of its protocol."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import time
import uuid
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import h11
import trio
from nacl.signing import SigningKey
from trio_websocket import ConnectionClosed, connect_websocket

from clawtrio.config.load import load_config
from clawtrio.gateway.opening import open_gateway
from clawtrio.nursery import open_plain_nursery
from clawtrio.testing import ScriptedModel

TOKEN = "test-token-0123456789abcdef"
MAIN = "agent:main:main"
READ, WRITE, ADMIN, APPROVALS, PAIRING = (
    f"operator.{name}" for name in ("read", "write", "admin", "approvals", "pairing")
)
COMPLETIONS = {"gateway": {"http": {"endpoints": {"chatCompletions": {"enabled": True}}}}}
PROXIED = {"x-forwarded-for": "192.0.2.7"}
"""With these headers a client on loopback counts as one from elsewhere."""
PATIENCE_S = 20


class Refused(Exception):
    def __init__(self, frame):
        super().__init__(frame["error"]["message"])
        self.frame, self.code = frame, frame["error"]["code"]
        self.details = frame["error"].get("details", {})


def shown(item):
    """The text of a chat event or of a row of history."""
    content = item.get("message", item).get("content") or ""
    return content if isinstance(content, str) else "".join(block.get("text", "") for block in content)


def merged(base, extra):
    nested = {name: merged(base[name], value) for name, value in extra.items() if type(base.get(name)) is dict}
    return {**base, **extra, **nested}


class Device:
    def __init__(self):
        self._key = SigningKey.generate()
        self.id = hashlib.sha256(bytes(self._key.verify_key)).hexdigest()
        self.public_key = self._text(bytes(self._key.verify_key))

    def proof(self, params, nonce, version="v3", signed_at=None):
        client, auth, signed_at = params["client"], params["auth"], signed_at or int(time.time() * 1000)
        fields = [version, self.id, client["id"], client["mode"], params["role"], ",".join(params["scopes"])]
        fields += [str(signed_at), auth.get("token") or auth.get("deviceToken") or "", nonce]
        fields += [client["platform"].lower(), ""] if version == "v3" else []
        signature = self._text(self._key.sign("|".join(fields).encode()).signature)
        return {
            "id": self.id,
            "publicKey": self.public_key,
            "signature": signature,
            "signedAt": signed_at,
            "nonce": nonce,
        }

    def _text(self, data):
        return base64.urlsafe_b64encode(data).decode().rstrip("=")


class Client:
    def __init__(self, socket):
        self.socket, self.frames, self.hello = socket, [], None
        self.is_closed = False
        self._news, self._responses_due = trio.Event(), {}

    async def request(self, method, **params):
        """Send a request, and return its id without waiting."""
        request_id = uuid.uuid4().hex
        self._responses_due[request_id] = 2 if method == "agent" else 1
        await self.socket.send_message(
            json.dumps({"type": "req", "id": request_id, "method": method, "params": params})
        )
        return request_id

    async def response(self, request_id, number=1):
        frame = await self.frame(lambda frame: frame.get("id") == request_id, number)
        if not frame["ok"]:
            raise Refused(frame)
        return frame["payload"]

    async def call(self, method, **params):
        return await self.response(await self.request(method, **params))

    async def send(self, message, key=MAIN, **params):
        params = {"idempotencyKey": uuid.uuid4().hex, **params}
        return (await self.call("chat.send", sessionKey=key, message=message, **params))["runId"]

    async def ask(self, message, key=MAIN, **params):
        return await self.end_of(await self.send(message, key, **params))

    async def end_of(self, run_id):
        return await self.event("chat", lambda event: event["runId"] == run_id and event["state"] != "delta")

    async def event(self, name, matches=lambda payload: True):
        return (await self.frame(lambda frame: frame.get("event") == name and matches(frame["payload"])))["payload"]

    def events(self, name, run_id=None):
        payloads = [frame["payload"] for frame in self.frames if frame.get("event") == name]
        return [payload for payload in payloads if run_id is None or payload.get("runId") == run_id]

    async def frame(self, matches, number=1):
        with trio.fail_after(PATIENCE_S):
            while len(found := list(filter(matches, self.frames))) < number:
                if self.is_closed:
                    raise ConnectionClosed(self.socket.closed)
                await self._news.wait()
        return found[number - 1]

    async def close_code(self):
        with suppress(ConnectionClosed):
            await self.frame(lambda _: False)
        return self.socket.closed.code

    async def greet(self, *, auth=None, scopes=(ADMIN,), device=None, tamper=dict, signing=None, **more):
        nonce = (await self.event("connect.challenge"))["nonce"]
        params = {"minProtocol": 4, "maxProtocol": 4, "role": "operator", "scopes": list(scopes)}
        params |= {"client": {"id": "cli", "mode": "cli", "version": "1", "platform": "Linux"}, **more}
        params["auth"] = {"token": TOKEN} if auth is None else auth
        if device:
            params["device"] = device.proof(params, nonce, **signing or {})
        self.hello = await self.call("connect", **tamper(params))
        return self

    async def _read(self):
        with suppress(ConnectionClosed):
            while not self.is_closed:
                self.frames.append(frame := json.loads(await self.socket.get_message()))
                if frame.get("id") in self._responses_due:
                    self._responses_due[frame["id"]] -= 1
                    assert self._responses_due[frame["id"]] >= 0, f"One response too many: {frame}"
                self._wake()
        self.is_closed = True
        self._wake()

    def _wake(self):
        self._news.set()
        self._news = trio.Event()


class HttpReply(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class Port:
    """The ways to reach a gateway on this machine."""

    def __init__(self, port, nursery):
        self.port, self.nursery = port, nursery

    async def websocket(self, headers=None, tls=False):
        extra = [(name.encode(), value.encode()) for name, value in (headers or {}).items()]
        return await connect_websocket(
            self.nursery, "127.0.0.1", self.port, "/", use_ssl=tls, extra_headers=extra, max_message_size=2**26
        )

    async def open(self, headers=None, tls=False):
        """A client that has not said `connect`."""
        client = Client(await self.websocket(headers, tls))
        self.nursery.start_soon(client._read)
        return client

    async def connect(self, headers=None, **greeting):
        return await (await self.open(headers)).greet(**greeting)

    async def stream(self):
        return await trio.open_tcp_stream("127.0.0.1", self.port)

    async def raw(self, data, half_close=True):
        """All that comes back for some bytes."""
        received = b""
        async with await self.stream() as stream:
            with trio.fail_after(PATIENCE_S), suppress(trio.BrokenResourceError):
                await stream.send_all(data)
                if half_close:
                    await stream.send_eof()
                async for piece in stream:
                    received += piece
        return received

    def request_bytes(self, method, path, body=None, headers=None, token=TOKEN):
        data = b"" if body is None else body if isinstance(body, bytes) else json.dumps(body).encode()
        fields = {"host": f"127.0.0.1:{self.port}", "content-length": len(data), "connection": "close"}
        fields |= ({"authorization": f"Bearer {token}"} if token else {}) | (headers or {})
        lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
        return "\r\n".join([*lines, "", ""]).encode() + data

    async def http(self, method, path, body=None, headers=None, token=TOKEN):
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method=method, target="/", headers=[("host", "x")]))
        parser.receive_data(await self.raw(self.request_bytes(method, path, body, headers, token), half_close=False))
        head, content = parser.next_event(), b""
        while isinstance(event := parser.next_event(), h11.Data):
            content += event.data
        return HttpReply(head.status_code, {name.decode(): value.decode() for name, value in head.headers}, content)


class Served(Port):
    def __init__(self, gateway, model, nursery):
        super().__init__(int(gateway.url.rstrip("/").rpartition(":")[2]), nursery)
        self.gateway, self.engine, self.model = gateway, gateway.engine, model


@asynccontextmanager
async def open_served(state_dir, config=None, model=None, *, environ=None, **engine_options):
    """A gateway in this process. Without a `model`, every call is held until the test answers it."""
    model = model or ScriptedModel()
    base = {
        "gateway": {"port": 0, "auth": {"token": TOKEN}},
        "agents": {"defaults": {"model": "scripted/model", "skipBootstrap": True}},
        "messages": {"queue": {"debounceMs": 0}},
    }
    loaded = load_config(state_dir, merged(base, config or {}), {"PATH": os.environ["PATH"], **(environ or {})})
    async with (
        open_gateway(loaded, providers={"scripted": model}, **engine_options) as gateway,
        open_plain_nursery() as nursery,
    ):
        yield Served(gateway, model, nursery)


def command_line(state_dir, *arguments):
    """The arguments and options that run `clawtrio` on a state directory, and on nothing of the user's."""
    environ = {"PATH": os.environ["PATH"], "HOME": str(state_dir), "OPENCLAW_STATE_DIR": str(state_dir)}
    return [sys.executable, "-P", "-m", "clawtrio", *map(str, arguments)], {"env": environ, "cwd": state_dir}


class Running(Port):
    def __init__(self, process, first_lines, nursery):
        super().__init__(int(re.search(r":(\d+)/", first_lines)[1]), nursery)
        self.process, self.first_lines = process, first_lines


@asynccontextmanager
async def open_process(state_dir, config=None, port=0):
    """`clawtrio gateway run`. Its log goes to `gateway.log` in the state directory."""
    if config is not None:
        (state_dir / "openclaw.json").write_text(json.dumps(merged({"gateway": {"auth": {"token": TOKEN}}}, config)))
    arguments, options = command_line(state_dir, "gateway", "run", "--port", port)
    with (state_dir / "gateway.log").open("ab") as log:
        process = await trio.lowlevel.open_process(arguments, stdout=subprocess.PIPE, stderr=log, **options)
    try:
        with trio.fail_after(60):
            first_lines = (await process.stdout.receive_some()).decode()
        assert first_lines, (state_dir / "gateway.log").read_text()
        async with open_plain_nursery() as nursery:
            yield Running(process, first_lines, nursery)
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdout.aclose()

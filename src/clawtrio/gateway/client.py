"""An operator's connection to the gateway of a state directory."""

from __future__ import annotations

import itertools
import socket
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

import msgspec
import trio
from trio_websocket import ConnectionClosed, HandshakeError, WebSocketConnection, connect_websocket

from clawtrio import __version__
from clawtrio.config.resolved import Config
from clawtrio.errors import ClawtrioError, InvalidRequest, Unavailable
from clawtrio.gateway.protocol import ADMIN, CLOSING, MAX_FRAME_BYTES, TICK_S, VERSION, Json
from clawtrio.gateway.secret import find_secret
from clawtrio.jsontext import decode_json, well_formed
from clawtrio.nursery import open_plain_nursery

if TYPE_CHECKING:
    import ssl

CONNECT_TIMEOUT_S: Final = 10
MAX_SILENCE_S: Final = 2.5 * TICK_S
MAX_UNREAD_EVENTS: Final = 10_000


class Disconnected(Unavailable):
    """No gateway answers. A request that was on its way may have been carried out."""


class Client:
    def __init__(self, websocket: WebSocketConnection, with_events: bool) -> None:
        self._websocket, self._with_events = websocket, with_events
        self._numbers = itertools.count(1)
        self._waiting: dict[str, trio.MemorySendChannel[Json]] = {}
        self._is_open = True
        self._publish, self.events = trio.open_memory_channel[tuple[str, Json]](MAX_UNREAD_EVENTS)
        """Names and payloads, until the connection ends."""

    async def call(self, method: str, params: Mapping[str, Any] | None = None) -> Any:
        """The response's payload. Raises `InvalidRequest`, `Unavailable` or `Disconnected`."""
        request_id = str(next(self._numbers))
        given = {name: _sendable(value) for name, value in (params or {}).items() if value is not None}
        frame = msgspec.json.encode({"type": "req", "id": request_id, "method": method, "params": given})
        if len(frame) > MAX_FRAME_BYTES:
            raise InvalidRequest(f"The gateway takes at most {MAX_FRAME_BYTES // 2**20} MB in one request.")
        self._waiting[request_id], responses = trio.open_memory_channel[Json](1)
        try:
            if not self._is_open:
                raise trio.EndOfChannel
            await self._websocket.send_message(frame.decode())
            response = await responses.receive()
        except (ConnectionClosed, trio.EndOfChannel):
            raise Disconnected("The connection to the gateway ended before its answer.") from None
        finally:
            self._waiting.pop(request_id, None)
        if not response["ok"]:
            raise _error(response["error"])
        return response["payload"]

    async def read_frames(self) -> None:
        with suppress(ConnectionClosed, trio.TooSlowError, trio.WouldBlock, msgspec.DecodeError):
            while True:
                with trio.fail_after(MAX_SILENCE_S):
                    frame = decode_json(await self._websocket.get_message())
                if frame["type"] == "res" and (waiter := self._waiting.pop(frame["id"], None)):
                    waiter.send_nowait(frame)
                elif frame["type"] == "event" and self._with_events:
                    self._publish.send_nowait((frame["event"], frame["payload"]))
        self._is_open = False
        self._publish.close()
        for waiter in self._waiting.values():
            waiter.close()


@asynccontextmanager
async def open_client(config: Config, port: int, *, with_events: bool = False) -> AsyncIterator[Client]:
    """Connect as an admin to a port of this machine."""
    auth, tls = await trio.to_thread.run_sync(_credentials, config)
    async with open_plain_nursery() as nursery:
        try:
            with trio.fail_after(CONNECT_TIMEOUT_S):
                websocket = await connect_websocket(
                    nursery, "127.0.0.1", port, "/", use_ssl=tls or False, max_message_size=2**30
                )
                client = Client(websocket, with_events)
                nursery.start_soon(client.read_frames)
                hello = await client.call("connect", _introduction(auth))
        except (OSError, HandshakeError, trio.TooSlowError, trio.BrokenResourceError):
            raise Disconnected(f"No gateway of {config.state_dir} answers on port {port}.") from None
        except InvalidRequest as refusal:
            raise Unavailable(
                f"The gateway refused this command ({refusal}). Both must see the same gateway.auth, "
                "OPENCLAW_GATEWAY_TOKEN or OPENCLAW_GATEWAY_PASSWORD, and the gateway reads them only as it starts."
            ) from None
        theirs = Path(hello["snapshot"]["stateDir"])
        if not await trio.to_thread.run_sync(lambda: theirs.resolve() == config.state_dir.resolve()):
            raise Disconnected(f"The gateway on port {port} serves {theirs}, not {config.state_dir}.")
        try:
            yield client
        finally:
            with trio.move_on_after(0.2, shield=True):
                await websocket.aclose()


def _introduction(auth: Json) -> Json:
    client = {"id": "cli", "mode": "cli", "version": __version__, "platform": sys.platform}
    return {
        "minProtocol": VERSION,
        "maxProtocol": VERSION,
        "client": {**client, "displayName": socket.gethostname()},
        "scopes": [ADMIN],
        "caps": ["tool-events", "lean-events"],
        "auth": auth,
    }


def _credentials(config: Config) -> tuple[Json, ssl.SSLContext | None]:
    secret, settings = find_secret(config), config.gateway.tls
    auth: Json = {secret.mode: secret.value} if secret.value else {}
    if not settings.enabled:
        return auth, None
    import ssl

    # The gateway's own certificate is the only one trusted, so the name in it does not matter.
    usual = config.state_dir / "gateway/tls/gateway-cert.pem"
    context = ssl.create_default_context(cafile=config.path.parent / Path(settings.cert_path or usual).expanduser())
    context.check_hostname, context.verify_flags = False, ssl.VERIFY_X509_PARTIAL_CHAIN
    return auth, context


def _sendable(value: object) -> object:
    """A command line's undecodable bytes arrive as lone surrogates."""
    return well_formed(value) if isinstance(value, str) else value


def _error(shape: Json) -> ClawtrioError:
    if shape.get("details", {}).get("code") == CLOSING:
        return Disconnected(shape["message"])
    return (Unavailable if shape["code"] == "UNAVAILABLE" else InvalidRequest)(shape["message"])

"""A WebSocket to a service, with the proxy and the certificates that its HTTP calls use."""

from __future__ import annotations

import base64
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Final
from urllib.parse import SplitResult, unquote, urlsplit

import trio
from trio_websocket import ConnectionClosed, HandshakeError, WebSocketConnection, wrap_client_stream

from clawtrio.channels import web
from clawtrio.errors import DeliveryError
from clawtrio.http import make_tls_context, proxy_for
from clawtrio.nursery import open_plain_nursery

MAX_FRAME_BYTES: Final = 16 << 20
MAX_PROXY_HEAD_BYTES: Final = 16 << 10
_SECURE: Final = ("wss", "https")

Stream = trio.SocketStream | trio.SSLStream[Any]


class SocketClosed(DeliveryError):
    def __init__(self, code: int, reason: str | None) -> None:
        super().__init__(f"The connection was closed: {reason or 'no reason given'} ({code})")
        self.code = code


@asynccontextmanager
async def open_socket(url: str, environ: Mapping[str, str]) -> AsyncIterator[WebSocketConnection]:
    """Left without a closing handshake, which Discord would take for the end of the session."""
    parts = urlsplit(url)
    try:
        async with AsyncExitStack() as closing, open_plain_nursery() as nursery:
            with web.reaching(url, web.TIMEOUT_S):
                stream = await _connect(parts, environ, closing)
                resource = f"{parts.path or '/'}?{parts.query}"
                socket = await wrap_client_stream(
                    nursery, stream, parts.netloc, resource, message_queue_size=256, max_message_size=MAX_FRAME_BYTES
                )
            yield socket
    except ConnectionClosed as closed:
        why = closed.reason
        raise (SocketClosed(why.code, why.reason) if why else SocketClosed(1006, None)) from None
    except (OSError, HandshakeError, trio.BrokenResourceError) as error:
        raise DeliveryError(f"No connection to {parts.hostname}: {error.__cause__ or error!r}") from None


async def _connect(server: SplitResult, environ: Mapping[str, str], closing: AsyncExitStack) -> Stream:
    proxy = proxy_for("https" if server.scheme in _SECURE else "http", *_address(server), environ)
    first = urlsplit(proxy) if proxy else server
    if proxy and first.scheme not in ("http", "https"):
        raise DeliveryError("HTTPS_PROXY and ALL_PROXY must be http:// or https:// URLs")
    plain = await trio.open_tcp_stream(*_address(first))
    closing.callback(plain.socket.close)
    stream = await _secured(plain, first, environ)
    if not proxy:
        return stream
    await _tunnel(stream, first, server)
    return await _secured(stream, server, environ)


def _address(url: SplitResult) -> tuple[str, int]:
    return url.hostname or "", url.port or (443 if url.scheme in _SECURE else 80)


async def _secured(stream: Stream, url: SplitResult, environ: Mapping[str, str]) -> Stream:
    if url.scheme not in _SECURE:
        return stream
    context = await trio.to_thread.run_sync(make_tls_context, environ)
    secured = trio.SSLStream(stream, context, server_hostname=url.hostname, https_compatible=True)
    await secured.do_handshake()  # Left to the WebSocket library, a bad certificate would show as a timeout.
    return secured


async def _tunnel(stream: Stream, proxy: SplitResult, server: SplitResult) -> None:
    target = "{}:{}".format(*_address(server))
    lines = [f"CONNECT {target} HTTP/1.1", f"Host: {target}"]
    if proxy.username:
        login = f"{unquote(proxy.username)}:{unquote(proxy.password or '')}"
        lines.append(f"Proxy-Authorization: Basic {base64.b64encode(login.encode()).decode()}")
    await stream.send_all("\r\n".join([*lines, "", ""]).encode())
    head = b""  # The client speaks first in the tunnel, so nothing follows the head.
    while b"\r\n\r\n" not in head and len(head) < MAX_PROXY_HEAD_BYTES and (more := await stream.receive_some()):
        head += more
    if not re.match(rb"HTTP/1\.[01] 2", head):
        status = head.partition(b"\r")[0][:80].decode(errors="replace")
        raise DeliveryError(f"The proxy gives no tunnel to {server.hostname}: {status or 'it hung up'}")

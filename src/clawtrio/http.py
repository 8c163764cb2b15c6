"""The HTTP client: one pool of connections, streamed or whole answers, and server-sent events.

Only connecting has a time limit of its own: put a cancel scope around the rest. Cancelling closes the socket at once.
Redirects are not followed. Errors name a host and never a path or a header, where secrets live.
"""

from __future__ import annotations

import encodings.idna  # noqa: F401  # The socket module would import it during the first request.
import ipaddress
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple, Self, cast
from urllib.parse import unquote, urlsplit

import httpcore2
import trio

from clawtrio.errors import ClawtrioError

CONNECT_TIMEOUT_S = 20
MAX_BODY_BYTES = 32 << 20
MAX_EVENT_BYTES = 16 << 20

_DEFAULT_HEADERS = {"user-agent": "clawtrio", "accept-encoding": "identity"}
_BROKEN = (httpcore2.NetworkError, httpcore2.RemoteProtocolError, httpcore2.ProxyError)


class HttpError(ClawtrioError):
    """No whole answer came. An answer with a status of 400 or more is not an error here."""


class Unsendable(HttpError):
    """The URL, a header or the proxy setting is malformed. Trying again will not help."""


class TooLarge(HttpError):
    """A body or an event is over its limit."""


class Event(NamedTuple):
    data: bytes
    name: str = "message"
    id: str | None = None


class EventParser:
    """Turns a stream of server-sent events, cut anywhere, into events."""

    def __init__(self) -> None:
        self._unfinished_line = bytearray()
        self._data: list[bytes] = []
        self._size = 0
        self._name = "message"
        self._id: str | None = None

    def split(self, chunk: bytes) -> list[bytes]:
        """The lines that the chunk completes."""
        *lines, rest = chunk.split(b"\n")
        if lines and self._unfinished_line:
            lines[0] = bytes(self._unfinished_line) + lines[0]
            self._unfinished_line.clear()
        self._unfinished_line += rest
        self._check_size()
        return lines

    def feed(self, chunk: bytes) -> list[Event]:
        events = []
        for line in self.split(chunk):
            if line and line != b"\r":
                self._read_field(line)
                continue
            if self._data:
                events.append(Event(b"\n".join(self._data), self._name, self._id))
            self._data, self._size, self._name = [], 0, "message"
        self._check_size()
        return events

    def _check_size(self) -> None:
        if self._size + len(self._unfinished_line) > MAX_EVENT_BYTES:
            raise TooLarge(f"A server-sent event is larger than {MAX_EVENT_BYTES >> 20} MiB")

    def _read_field(self, line: bytes) -> None:
        field, _, value = line.removesuffix(b"\r").partition(b":")
        field, value = field.removeprefix(b"\xef\xbb\xbf"), value.removeprefix(b" ")
        if field == b"data":
            self._data.append(value)
            self._size += len(line)
        elif field == b"event":
            self._name = value.decode(errors="replace")
        elif field == b"id":
            self._id = value.decode(errors="replace")


class Response:
    """An answer whose body is still on its way. The names in `headers` are in lower case."""

    def __init__(self, raw: httpcore2.Response, url: httpcore2.URL) -> None:
        self.status = raw.status
        self.headers = {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in raw.headers}
        self._raw = raw
        self._url = url
        self._chunks = cast("AsyncGenerator[bytes]", aiter(cast("AsyncIterator[bytes]", raw.stream)))
        self._parser = EventParser()

    async def receive_some(self) -> bytes:
        """The next piece of the body; empty at its end."""
        try:
            return await anext(self._chunks, b"")
        except _BROKEN as error:
            raise HttpError(f"The connection to {_host_of(self._url)} broke: {error}") from None

    async def read(self, limit: int = MAX_BODY_BYTES) -> bytes:
        body = bytearray()
        while chunk := await self.receive_some():
            body += chunk
            if len(body) > limit:
                raise TooLarge(f"The answer from {_host_of(self._url)} is larger than {limit:,} bytes")
        return bytes(body)

    async def receive_events(self) -> list[Event]:
        """The server-sent events that the next piece of the body completes; empty at its end."""
        while chunk := await self.receive_some():
            if events := self._parser.feed(chunk):
                return events
        return self._parser.feed(b"\n\n")  # Some servers leave out the blank line after their last event.

    async def receive_lines(self) -> list[Event]:
        """The same for a body with one event on each line."""
        while chunk := await self.receive_some():
            if lines := self._parser.split(chunk):
                return [Event(line) for line in lines]
        return [Event(line) for line in self._parser.split(b"\n") if line]

    async def skip_rest(self) -> None:
        """Let the connection be used again if the body ends sooner than a new connection could be made."""
        with trio.move_on_after(0.05 if self._url.scheme == b"https" else 0.002), suppress(HttpError):
            while await self.receive_some():
                pass

    async def _aclose(self) -> None:
        with trio.CancelScope(shield=True):
            await self._chunks.aclose()
            await self._raw.aclose()


class WholeResponse(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class HttpClient(trio.abc.AsyncResource):
    """Share one: it keeps connections open between requests. `environ` holds the proxy and certificate settings."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._pools: dict[tuple[bool, str], httpcore2.AsyncConnectionPool] = {}
        self._tls: ssl.SSLContext | None = None
        self._making_tls = trio.Lock()

    async def request(
        self,
        method: str,
        url: str,
        *,
        headers: Mapping[str, str] = {},
        body: bytes | None = None,
        limit: int = MAX_BODY_BYTES,
    ) -> WholeResponse:
        async with self.stream(method, url, headers=headers, body=body) as response:
            return WholeResponse(response.status, response.headers, await response.read(limit))

    @asynccontextmanager
    async def stream(
        self, method: str, url: str, *, headers: Mapping[str, str] = {}, body: bytes | None = None
    ) -> AsyncIterator[Response]:
        request = _build_request(method, url, headers, body)
        response = Response(await self._send(request), request.url)
        try:
            yield response
        finally:
            await response._aclose()

    async def aclose(self) -> None:
        while self._pools:
            await self._pools.popitem()[1].aclose()

    async def _send(self, request: httpcore2.Request) -> httpcore2.Response:
        pool = await self._pool_for(request.url)
        try:
            try:
                return await pool.handle_async_request(request)
            except _WentStale:
                return await pool.handle_async_request(request)
        except httpcore2.LocalProtocolError:
            raise Unsendable(f"A header for {_host_of(request.url)} has a character that HTTP forbids") from None
        except _BROKEN as error:
            raise HttpError(f"No answer from {_host_of(request.url)}: {error}") from None

    async def _pool_for(self, url: httpcore2.URL) -> httpcore2.AsyncConnectionPool:
        proxy = proxy_for(url.scheme.decode(), url.host.decode(), url.origin.port, self._environ)
        secure = url.scheme == b"https" or proxy.startswith("https:")
        if secure and self._tls is None:
            async with self._making_tls:
                self._tls = self._tls or await trio.to_thread.run_sync(make_tls_context, self._environ)
        if (secure, proxy) not in self._pools:
            self._pools[secure, proxy] = httpcore2.AsyncConnectionPool(
                ssl_context=self._tls,
                proxy=_parse_proxy(proxy, self._tls) if proxy else None,
                max_connections=1000,
                max_keepalive_connections=100,
                keepalive_expiry=55,  # Under the minute after which many load balancers forget a connection.
                network_backend=_Network(),
            )
        return self._pools[secure, proxy]


def is_loopback(host: str) -> bool:
    if host in ("127.0.0.1", "localhost") or host.endswith(".localhost"):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def proxy_for(scheme: str, host: str, port: int, environ: Mapping[str, str]) -> str:
    """The proxy that the usual variables name for this server, or "" to go directly."""

    def setting(name: str) -> str:
        return (environ.get(name) or environ.get(name.upper(), "")).strip()

    if is_loopback(host) or not (proxy := setting(f"{scheme}_proxy") or setting("all_proxy")):
        return ""
    for rule in setting("no_proxy").lower().replace(",", " ").split():
        name = rule.removesuffix(f":{port}").lstrip("*.").strip("[]")
        if rule == "*" or f".{host}".endswith(f".{name}"):
            return ""
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(name, strict=False):
                return ""
    return proxy if "://" in proxy else f"http://{proxy}"


def _parse_url(url: str) -> httpcore2.URL | None:
    with suppress(ValueError, TypeError):
        parsed = httpcore2.URL(url)
        if parsed.scheme in (b"http", b"https") and parsed.host:
            return parsed
    return None


def _parse_proxy(proxy: str, tls: ssl.SSLContext | None) -> httpcore2.Proxy:
    if (url := _parse_url(proxy)) is None:
        raise Unsendable("HTTPS_PROXY, HTTP_PROXY and ALL_PROXY must be http:// or https:// URLs")
    parts = urlsplit(proxy)
    auth = (unquote(parts.username).encode(), unquote(parts.password or "").encode()) if parts.username else None
    return httpcore2.Proxy(url, auth=auth, ssl_context=tls if url.scheme == b"https" else None)


def _build_request(method: str, url: str, headers: Mapping[str, str], body: bytes | None) -> httpcore2.Request:
    if (parsed := _parse_url(url)) is None:
        raise Unsendable("A URL must start with http:// or https://, name a host, and be in ASCII")
    merged = {"host": _host_of(parsed), **_DEFAULT_HEADERS}
    merged.update((name.lower(), value.strip()) for name, value in headers.items())
    if body is not None or method in ("POST", "PUT", "PATCH"):
        merged["content-length"] = str(len(body or b""))
    encoded = [(name.encode(), value.encode(errors="replace")) for name, value in merged.items()]
    return httpcore2.Request(method, parsed, headers=encoded, content=body)


def _host_of(url: httpcore2.URL) -> str:
    host = f"[{url.host.decode()}]" if b":" in url.host else url.host.decode()
    return f"{host}:{url.port}" if url.port else host


def make_tls_context(environ: Mapping[str, str]) -> ssl.SSLContext:
    file, folder = environ.get("SSL_CERT_FILE") or None, environ.get("SSL_CERT_DIR") or None
    try:
        if file or folder:
            return ssl.create_default_context(cafile=file, capath=folder)
        return httpcore2.default_ssl_context()
    except OSError as error:
        raise Unsendable(f"The certificates in {file or folder or 'the system store'} are unusable: {error}") from None


class _WentStale(httpcore2.ReadError):
    """A kept connection ended before a byte of the answer: the server closed it as the request set out."""


class _Connection(httpcore2.AsyncNetworkStream):
    """In place of the library's Trio stream, which sends a request in two writes and cannot tell a stale socket."""

    def __init__(self, stream: trio.abc.Stream, socket: trio.socket.SocketType) -> None:
        self._stream = stream
        self._socket = socket
        self._unsent: list[bytes] = []
        self._has_answered = False

    async def write(self, buffer: bytes, timeout: float | None = None) -> None:  # noqa: ASYNC109
        self._unsent.append(buffer)

    async def read(self, max_bytes: int, timeout: float | None = None) -> bytes:  # noqa: ASYNC109
        may_be_stale = bool(self._unsent) and self._has_answered
        if self._unsent:
            request, self._unsent = b"".join(self._unsent), []
            with suppress(trio.BrokenResourceError):  # A server may refuse a request, and close, before its end.
                await self._stream.send_all(request)
        try:
            data = bytes(await self._stream.receive_some(max_bytes))
        except (trio.BrokenResourceError, trio.ClosedResourceError) as error:
            raise (_WentStale if may_be_stale else httpcore2.ReadError)(str(error.__cause__ or error)) from None
        if may_be_stale and not data:
            raise _WentStale("the server closed the connection")
        self._has_answered = True
        return data

    async def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,  # noqa: ASYNC109
    ) -> Self:
        stream = trio.SSLStream(self._stream, ssl_context, server_hostname=server_hostname, https_compatible=True)
        self._stream, self._has_answered = stream, False
        try:
            async with _connecting():
                await stream.do_handshake()
        except BaseException:
            self._socket.close()
            raise
        return self

    async def aclose(self) -> None:
        self._socket.close()

    def get_extra_info(self, info: str) -> Any:
        return self._socket.is_readable() if info == "is_readable" else None


class _Network(httpcore2.AsyncNetworkBackend):
    async def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> _Connection:
        async with _connecting():
            stream = await trio.open_tcp_stream(host, port)
        return _Connection(stream, stream.socket)


@asynccontextmanager
async def _connecting() -> AsyncIterator[None]:
    try:
        with trio.fail_after(CONNECT_TIMEOUT_S):
            yield
    except trio.TooSlowError:
        raise httpcore2.ConnectError(f"no connection within {CONNECT_TIMEOUT_S} s") from None
    except (OSError, trio.BrokenResourceError) as error:
        cause = error.__cause__ or error
        raise httpcore2.ConnectError(str(cause.exceptions[0] if isinstance(cause, ExceptionGroup) else cause)) from None

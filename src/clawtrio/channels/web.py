"""How channels reach their services. Every failure is a `DeliveryError` that names no path, where tokens live."""

from __future__ import annotations

import math
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import TYPE_CHECKING, Any, Final, NamedTuple
from urllib.parse import quote, urlsplit

import msgspec
import trio

from clawtrio.errors import DeliveryError
from clawtrio.http import HttpClient, HttpError, TooLarge
from clawtrio.jsontext import decode_json
from clawtrio.nursery import open_plain_nursery

if TYPE_CHECKING:
    from trio_websocket import WebSocketConnection

TIMEOUT_S: Final = 30
DOWNLOAD_TIMEOUT_S: Final = 60
MAX_RETRY_AFTER_S: Final = 3600
MAX_FRAME_BYTES: Final = 16 << 20
MAX_LOOKUPS: Final = 2000


class Answer(NamedTuple):
    status: int
    headers: Mapping[str, str]
    decoded: Any

    @property
    def json(self) -> dict[str, Any]:
        """Empty if the body is no JSON object, as a proxy's error page is not."""
        return self.decoded if isinstance(self.decoded, dict) else {}

    def refusal(self, why: object = None, retry_after_s: object = None, permanent: bool | None = None) -> DeliveryError:
        """A wrong token or address is not permanent: replies wait in the outbox for the owner to mend it."""
        wait_s = None
        with suppress(ValueError):
            wait_s = float(str(retry_after_s or self.headers.get("retry-after")))
        if permanent is None:
            permanent = bool(why) and 400 <= self.status < 500 and self.status not in (401, 408, 429)
        return DeliveryError(
            f"{str(why or 'No usable answer')[:300]} (HTTP {self.status})",
            permanent=permanent,
            retry_after_s=min(wait_s, MAX_RETRY_AFTER_S) if wait_s and 0 < wait_s < math.inf else None,
        )


def segment(value: str) -> str:
    """An id as one part of a URL's path."""
    if value in ("", ".", ".."):
        raise DeliveryError(f"{value!r} is not an id", permanent=True)
    return quote(value, safe="")


async def call(
    http: HttpClient,
    method: str,
    url: str,
    body: object = None,
    headers: Mapping[str, str] = {},
    within_s: float = TIMEOUT_S,
) -> Answer:
    encoded = None if body is None else msgspec.json.encode(body)
    if encoded:
        headers = {"content-type": "application/json; charset=utf-8", **headers}
    with reaching(url, within_s):
        response = await http.request(method, url, headers=headers, body=encoded)
    decoded = None
    with suppress(msgspec.DecodeError):
        decoded = decode_json(response.body)
    return Answer(response.status, response.headers, decoded)


async def download(
    http: HttpClient, url: str, max_bytes: int, *, root: str, domains: tuple[str, ...] = (), token: str | None = None
) -> bytes:
    """Fetch a file only from the server at `root`, or over TLS from one of the service's `domains`."""
    parts = urlsplit(url)
    in_domain = parts.scheme == "https" and f".{parts.netloc}".endswith(tuple(f".{name}" for name in domains))
    if "@" in parts.netloc or not (in_domain or parts[:2] == urlsplit(root)[:2]):
        raise DeliveryError("it is not on the service's own servers")
    with reaching(url, DOWNLOAD_TIMEOUT_S):
        async with http.stream("GET", url, headers={"authorization": f"Bearer {token}"} if token else {}) as response:
            if response.status != 200:
                raise DeliveryError(f"the service answered HTTP {response.status}")
            try:
                return await response.read(max_bytes)
            except TooLarge:
                raise too_large(max_bytes) from None


def too_large(max_bytes: int) -> DeliveryError:
    return DeliveryError(f"it is larger than {max_bytes / 2**20:.3g} MB")


@contextmanager
def reaching(url: str, within_s: float) -> Iterator[None]:
    try:
        with trio.fail_after(within_s):
            yield
    except trio.TooSlowError:
        raise DeliveryError(f"No answer from {urlsplit(url).hostname} within {within_s:g} s") from None
    except HttpError as error:
        raise DeliveryError(str(error)) from None


class Lookups:
    """What a service has said about its users or chats, so that it is not asked for each message."""

    def __init__(self, ask: Callable[[str], Awaitable[Any]]) -> None:
        self._ask = ask
        self._known: dict[str, Any] = {}

    async def get(self, key: str) -> Any:
        if key not in self._known:
            if len(self._known) >= MAX_LOOKUPS:
                del self._known[next(iter(self._known))]
            self._known[key] = await self._ask(key)
        return self._known[key]

    def forget(self, key: str) -> None:
        self._known.pop(key, None)


class SocketClosed(DeliveryError):
    def __init__(self, code: int, reason: str | None) -> None:
        super().__init__(f"The connection was closed: {reason or 'no reason given'} ({code})")
        self.code = code


@asynccontextmanager
async def open_socket(url: str) -> AsyncIterator[WebSocketConnection]:
    """Left without a closing handshake, which Discord would take for the end of the session."""
    from trio_websocket import ConnectionClosed, HandshakeError, wrap_client_stream

    parts, stream = urlsplit(url), None
    host, secure = parts.hostname or "", parts.scheme == "wss"
    try:
        async with open_plain_nursery() as nursery:
            with reaching(url, TIMEOUT_S):
                stream = await _connect(host, parts.port or (443 if secure else 80), secure)
                resource = f"{parts.path or '/'}?{parts.query}"
                socket = await wrap_client_stream(
                    nursery, stream, parts.netloc, resource, message_queue_size=256, max_message_size=MAX_FRAME_BYTES
                )
            yield socket
    except ConnectionClosed as closed:
        why = closed.reason
        raise (SocketClosed(why.code, why.reason) if why else SocketClosed(1006, None)) from None
    except (OSError, HandshakeError, trio.BrokenResourceError) as error:
        raise DeliveryError(f"No connection to {host}: {error.__cause__ or error!r}") from None
    finally:
        if stream:
            await trio.aclose_forcefully(stream)


async def _connect(host: str, port: int, secure: bool) -> trio.SocketStream | trio.SSLStream[trio.SocketStream]:
    if not secure:
        return await trio.open_tcp_stream(host, port)
    context = await trio.to_thread.run_sync(ssl.create_default_context)
    stream = await trio.open_ssl_over_tcp_stream(host, port, ssl_context=context, https_compatible=True)
    try:
        await stream.do_handshake()  # Left to the WebSocket library, a bad certificate would show as a timeout.
    except BaseException:
        await trio.aclose_forcefully(stream)
        raise
    return stream

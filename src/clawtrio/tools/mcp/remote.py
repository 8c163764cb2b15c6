"""The transports of MCP over HTTP: the streamable one, and the older one that answers on a single event stream."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Final
from urllib.parse import urljoin, urlsplit

import msgspec
import trio

from clawtrio.config.tools import McpServer
from clawtrio.http import HttpClient, HttpError, Response, TooLarge
from clawtrio.jsontext import decode_json
from clawtrio.nursery import open_plain_nursery
from clawtrio.tools.jsonrpc import Message, OnNotification, OnRequest, Peer, RpcClosed, encode, error_of
from clawtrio.tools.mcp.shapes import routing_headers

_SESSION: Final = "mcp-session-id"
_MAX_REDIRECTS: Final = 3
_RESUME_AFTER_S: Final = 1
_LOST_SESSION: Final = rb"(?i)session[ _-]?id|(?:invalid|unknown) session|not initialized"


class SessionExpired(RpcClosed):
    """The server no longer knows the session, so it did not act on the request."""


class Remote:
    def __init__(
        self,
        nursery: trio.Nursery,
        client: HttpClient,
        settings: McpServer,
        on_request: OnRequest,
        on_notification: OnNotification,
    ) -> None:
        self._nursery, self._client, self._url = nursery, client, settings.url or ""
        self._transport = (settings.transport or settings.type or "").strip().lower()
        self._headers = {**settings.headers, "accept": "application/json, text/event-stream"}
        self._post_url: str | None = None  # Only the older transport has one of its own.
        self._is_stateless = False
        self.schemas: Mapping[str, Any] = {}
        """Of each tool's arguments. They can ask for some of those to be repeated in headers."""
        self.peer = Peer(nursery, self._send, on_request, on_notification)

    def agree_on(self, version: str, *, is_stateless: bool = False) -> None:
        self._headers["mcp-protocol-version"], self._is_stateless = version, is_stateless

    async def listen(self) -> bool:
        """Follow the stream of what a server says unasked, until it ends. False if it has no such stream."""
        if self._post_url:
            return False
        async with self._stream("GET", self._url) as response:
            if response.status == 405:
                return False
            _require_success(response)
            while events := await response.receive_events():
                for event in events:
                    self.peer.receive(event.data)
        return True

    async def end_session(self) -> None:
        self.peer.close("It was stopped.")
        if _SESSION in self._headers:
            with trio.CancelScope(shield=True, relative_deadline=1), suppress(HttpError):
                async with self._stream("DELETE", self._url):
                    pass

    async def _send(self, message: Message) -> None:
        is_first = message.get("method") == "initialize" and not self._post_url
        if is_first and self._transport == "sse":
            await self._open_event_stream()
        headers = {"content-type": "application/json"}
        headers |= routing_headers(message, self.schemas) if self._is_stateless else {}
        async with self._stream("POST", self._post_url or self._url, headers, encode(message)) as response:
            if response.status >= 400:
                await self._raise_what_is_said(response)
            if not (is_first and not self._transport and response.status in (400, 404, 405)):
                _require_success(response)
                if is_first and (session := response.headers.get(_SESSION)):
                    self._headers[_SESSION] = session
                if "method" in message and "id" in message and not self._post_url:
                    await self._read_answer(response, message["id"])
                await response.skip_rest()
                return
        await self._open_event_stream()
        await self._send(message)

    async def _raise_what_is_said(self, response: Response) -> None:
        body = await response.read()
        # The protocol asks for 404, but many servers that have been restarted answer 400.
        is_lost = response.status == 404 or (response.status == 400 and re.search(_LOST_SESSION, body))
        if is_lost and _SESSION in self._headers:
            self.peer.close("Its session has expired.")
            raise SessionExpired(self.peer.close_reason)
        with suppress(msgspec.DecodeError):
            if isinstance(answer := decode_json(body), dict) and "jsonrpc" in answer and (error := error_of(answer)):
                raise error

    async def _read_answer(self, response: Response, request_id: int) -> None:
        if "text/event-stream" in response.headers.get("content-type", "").lower():
            # A server may hang up and finish later. The call's time limit ends this.
            last_id = await self._read_events(response, request_id)
            while last_id and self.peer.awaits(request_id):
                await trio.sleep(_RESUME_AFTER_S)
                async with self._stream("GET", self._url, {"last-event-id": last_id}) as resumed:
                    _require_success(resumed)
                    last_id = await self._read_events(resumed, request_id) or last_id
        else:
            self.peer.receive(await response.read())
        if self.peer.awaits(request_id):
            raise HttpError("Its response ended without an answer.")

    async def _read_events(self, response: Response, request_id: int) -> str | None:
        """Until the answer or the stream's end. Returns the id from which the stream can be resumed."""
        last_id = None
        try:
            while self.peer.awaits(request_id) and (events := await response.receive_events()):
                for event in events:
                    self.peer.receive(event.data)
                    last_id = event.id
        except HttpError as error:
            if not last_id or isinstance(error, TooLarge):
                raise
        return last_id

    async def _open_event_stream(self) -> None:
        """Begin the older transport, which names in its first event where to post."""
        named = trio.Event()

        async def follow() -> None:
            try:
                async with self._stream("GET", self._url) as response:
                    _require_success(response)
                    while events := await response.receive_events():
                        for event in events:
                            if event.name == "endpoint":
                                self._post_url = _on_same_host(self._url, event.data.decode(errors="replace"))
                                named.set()
                            else:
                                self.peer.receive(event.data)
                self.peer.close("It ended its event stream.")
            except HttpError as error:
                self.peer.close(str(error))
            named.set()

        self._nursery.start_soon(follow)
        await named.wait()
        if self.peer.closed.is_set():
            raise RpcClosed(self.peer.close_reason)

    @asynccontextmanager
    async def _stream(
        self, method: str, url: str, headers: Mapping[str, str] = {}, body: bytes | None = None
    ) -> AsyncIterator[Response]:
        for _ in range(_MAX_REDIRECTS):
            async with self._client.stream(method, url, headers={**self._headers, **headers}, body=body) as response:
                if response.status not in (307, 308):
                    yield response
                    return
            url = _on_same_host(url, response.headers.get("location", ""))
        raise HttpError("It redirects too often.")


@asynccontextmanager
async def open_remote(
    settings: McpServer, environ: Mapping[str, str], on_request: OnRequest, on_notification: OnNotification
) -> AsyncIterator[Remote]:
    async with HttpClient(environ) as client, open_plain_nursery() as nursery:
        remote = Remote(nursery, client, settings, on_request, on_notification)
        try:
            yield remote
        finally:
            await remote.end_session()


def _on_same_host(base: str, address: str) -> str:
    url = urljoin(base, address.strip())
    if urlsplit(url)[:2] != urlsplit(base)[:2]:
        raise HttpError("It named an address on another host, which must not get its headers.")
    return url


def _require_success(response: Response) -> None:
    if not 200 <= response.status < 300:
        raise HttpError(f"It answered with HTTP status {response.status}.")

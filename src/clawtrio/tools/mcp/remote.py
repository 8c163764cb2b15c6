"""The transports of MCP over HTTP: the streamable one, and the older one that answers on a single event stream."""

from __future__ import annotations

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from urllib.parse import urljoin, urlsplit

import trio

from clawtrio.http import HttpClient, HttpError, Response
from clawtrio.nursery import open_plain_nursery
from clawtrio.tools.jsonrpc import Message, OnNotification, OnRequest, Peer, RpcClosed, encode


class SessionExpired(RpcClosed):
    """The server no longer knows the session, so it did not act on the request."""


class Remote:
    def __init__(
        self,
        nursery: trio.Nursery,
        client: HttpClient,
        url: str,
        headers: Mapping[str, str],
        on_request: OnRequest,
        on_notification: OnNotification,
    ) -> None:
        self._nursery, self._client, self._url = nursery, client, url
        self._headers = {**headers, "accept": "application/json, text/event-stream"}
        self._post_url: str | None = None  # Only the older transport has one of its own.
        self.peer = Peer(nursery, self._send, on_request, on_notification)

    async def open_event_stream(self) -> None:
        """Begin the older transport, which names in its first event where to post."""
        named = trio.Event()

        async def follow() -> None:
            try:
                await self._listen(named)
                self.peer.close("It ended its event stream.")
            except HttpError as error:
                self.peer.close(str(error))
            named.set()

        self._nursery.start_soon(follow)
        await named.wait()

    def initialized(self, version: str, *, listen: bool) -> None:
        """Note the agreed version. `listen` opens the stream on which a server may announce changes."""

        async def follow() -> None:
            with suppress(HttpError):  # A server need not offer one.
                await self._listen(trio.Event())

        self._headers["mcp-protocol-version"] = version
        if listen and not self._post_url:
            self._nursery.start_soon(follow)

    async def end_session(self) -> None:
        self.peer.close("It was stopped.")
        if "mcp-session-id" in self._headers:
            with trio.CancelScope(shield=True, relative_deadline=1), suppress(HttpError):
                await self._client.request("DELETE", self._url, headers=self._headers)

    async def _listen(self, named: trio.Event) -> None:
        async with self._client.stream("GET", self._url, headers=self._headers) as response:
            _require_success(response)
            while events := await response.receive_events():
                for event in events:
                    if event.name != "endpoint":
                        self.peer.receive(event.data)
                        continue
                    url = urljoin(self._url, event.data.decode(errors="replace").strip())
                    if urlsplit(url)[:2] != urlsplit(self._url)[:2]:
                        raise HttpError("It named an endpoint on another host, which must not get its headers.")
                    self._post_url = url
                    named.set()

    async def _send(self, message: Message) -> None:
        headers = {**self._headers, "content-type": "application/json"}
        url = self._post_url or self._url
        async with self._client.stream("POST", url, headers=headers, body=encode(message)) as response:
            if response.status == 404 and "mcp-session-id" in headers:
                self.peer.close("Its session has expired.")
                raise SessionExpired(self.peer.close_reason)
            _require_success(response)
            if session := response.headers.get("mcp-session-id"):
                self._headers["mcp-session-id"] = session
            if "method" in message and "id" in message and not self._post_url:
                await self._read_answer(response, message["id"])
            await response.skip_rest()

    async def _read_answer(self, response: Response, request_id: int) -> None:
        if "text/event-stream" in response.headers.get("content-type", "").lower():
            while self.peer.awaits(request_id) and (events := await response.receive_events()):
                for event in events:
                    self.peer.receive(event.data)
        else:
            self.peer.receive(await response.read())
        if self.peer.awaits(request_id):
            raise HttpError("Its response ended without an answer.")


@asynccontextmanager
async def open_remote(
    url: str,
    headers: Mapping[str, str],
    environ: Mapping[str, str],
    on_request: OnRequest,
    on_notification: OnNotification,
) -> AsyncIterator[Remote]:
    async with HttpClient(environ) as client, open_plain_nursery() as nursery:
        remote = Remote(nursery, client, url, headers, on_request, on_notification)
        try:
            yield remote
        finally:
            await remote.end_session()


def _require_success(response: Response) -> None:
    if not 200 <= response.status < 300:
        raise HttpError(f"It answered with HTTP status {response.status}.")

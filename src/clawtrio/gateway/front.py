"""HTTP/1.1 on one connection: requests in, responses out, within limits of size and time."""

from __future__ import annotations

from collections.abc import Mapping
from http import HTTPStatus
from typing import Final

import h11
import trio
from msgspec import Struct

from clawtrio.errors import ClawtrioError, InvalidRequest
from clawtrio.gateway.access import Peer
from clawtrio.transcript.lenient_json import encode

MAX_HEAD_BYTES: Final = 32 * 1024
HEAD_TIMEOUT_S: Final = 15
BODY_TIMEOUT_S: Final = 120
SEND_TIMEOUT_S: Final = 60
READ_BYTES: Final = 65_536

_ALWAYS: Final = {"x-content-type-options": "nosniff", "referrer-policy": "no-referrer", "cache-control": "no-store"}


class Response(Struct, frozen=True):
    status: int
    body: bytes = b""
    headers: Mapping[str, str] = {}


def json_response(value: object, status: int = 200, headers: Mapping[str, str] = {}) -> Response:
    return Response(status, encode(value), {"content-type": "application/json", **headers})


class HttpError(ClawtrioError):
    def __init__(self, status: int, message: str, headers: Mapping[str, str] = {}) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


def error_response(error: ClawtrioError) -> Response:
    """In the shape of OpenAI's errors."""
    if not isinstance(error, HttpError):
        error = HttpError(400 if isinstance(error, InvalidRequest) else 503, str(error))
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = {401: "unauthorized", 403: "forbidden", 429: "rate_limited"}.get(error.status, usual)
    return json_response({"error": {"message": str(error), "type": kind}}, error.status, error.headers)


class Exchange:
    """One request and its response."""

    def __init__(self, stream: trio.abc.Stream, http: h11.Connection, address: str) -> None:
        self.method = self.path = self.query = ""
        self.headers: dict[str, str] = {}
        """By lower-case name."""
        self.peer = Peer(address)
        self.received = bytearray(http.trailing_data[0])
        """The bytes that have been read, for the WebSocket library to read again."""
        self._stream, self._http = stream, http

    @property
    def has_begun_response(self) -> bool:
        return self._http.our_state not in (h11.IDLE, h11.SEND_RESPONSE)

    @property
    def wants_websocket(self) -> bool:
        return self.headers.get("upgrade", "").lower() == "websocket"

    @property
    def bearer(self) -> str | None:
        scheme, _, token = self.headers.get("authorization", "").partition(" ")
        return token.strip() if scheme.lower() == "bearer" else None

    async def read_head(self) -> bool:
        """False if the client has left, or has not asked in time."""
        event: object = None
        with trio.move_on_after(HEAD_TIMEOUT_S):
            event = await self._next_event(keep=True)
        if not isinstance(event, h11.Request):
            return False
        if len(self.received) - len(self._http.trailing_data[0]) > MAX_HEAD_BYTES:
            raise HttpError(431, f"The head of a request may take {MAX_HEAD_BYTES:,} bytes at most.")
        self.method = event.method.decode()
        self.path, _, self.query = event.target.decode("latin-1").partition("?")
        self.headers = {name.decode(): value.decode(errors="replace") for name, value in event.headers}
        self.peer = Peer.of(self.peer.address, self.headers)
        return True

    async def read_body(self, max_bytes: int) -> bytes:
        too_large = HttpError(413, f"The body of this request may take {max_bytes:,} bytes at most.")
        if int(self.headers.get("content-length", 0)) > max_bytes:
            raise too_large
        if self._http.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        with trio.move_on_after(BODY_TIMEOUT_S):
            while isinstance(event := await self._next_event(), h11.Data):
                body += event.data
                if len(body) > max_bytes:
                    raise too_large
            return bytes(body)
        raise HttpError(408, f"The body did not arrive within {BODY_TIMEOUT_S} s.")

    async def hung_up(self) -> None:
        """Returns when the client has closed the connection. The body must have been read."""
        try:
            while data := await self._stream.receive_some(READ_BYTES):
                self._http.receive_data(bytes(data))
                if len(self._http.trailing_data[0]) > MAX_HEAD_BYTES:
                    await trio.sleep_forever()  # It has sent its next request, which must wait in the socket.
        except trio.BrokenResourceError:
            pass

    async def respond(self, response: Response) -> None:
        headers = {**response.headers, "content-length": str(len(response.body))}
        has_body = response.body and self.method != "HEAD" and response.status != 304
        body = [h11.Data(response.body)] if has_body else []
        await self._send(self._head(response.status, headers), *body, h11.EndOfMessage())

    async def stream(self, data: bytes, content_type: str, *, last: bool = False) -> None:
        """Send a piece of a 200 response whose length is not known."""
        head = [] if self.has_begun_response else [self._head(200, {"content-type": content_type})]
        await self._send(*head, h11.Data(data), *([h11.EndOfMessage()] if last else []))

    def _head(self, status: int, headers: Mapping[str, str]) -> h11.Response:
        has_body = self.headers.get("content-length", "0") != "0" or "transfer-encoding" in self.headers
        if self._http.their_state is h11.SEND_BODY and not has_body:
            self._http.next_event()
        # A body that was not wanted is not read, so nothing can follow it on this connection.
        closing = {} if self._http.their_state is h11.DONE else {"connection": "close"}
        fields = list({**_ALWAYS, **headers, **closing}.items())
        return h11.Response(status_code=status, reason=HTTPStatus(status).phrase, headers=fields)

    async def _next_event(self, keep: bool = False) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                data = await self._stream.receive_some(READ_BYTES)
                self._http.receive_data(bytes(data))
                if keep:
                    self.received += data
        except h11.RemoteProtocolError as error:
            # h11's own message may quote a header, and with it a secret.
            raise HttpError(error.error_status_hint, "The request is not valid HTTP, or too long.") from None
        return event

    async def _send(self, *events: h11.Event) -> None:
        with trio.fail_after(SEND_TIMEOUT_S):
            await self._stream.send_all(b"".join(self._http.send(event) or b"" for event in events))

"""JSON-RPC in both directions, and its line-delimited form over the standard streams of a child process."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Final

import msgspec
import trio

from clawtrio.errors import ClawtrioError
from clawtrio.jsontext import decode_json
from clawtrio.nursery import open_plain_nursery
from clawtrio.tools.program import Program, by_line, open_program
from clawtrio.tools.program import RpcClosed as RpcClosed

Message = dict[str, Any]
OnRequest = Callable[[str, Any], Awaitable[Any]]
"""Gets a method and its params, and returns the result or raises `RpcError`."""
OnNotification = Callable[[str, Any], None]

METHOD_NOT_FOUND: Final = -32601
_INTERNAL_ERROR: Final = -32603
_MAX_ANSWERING: Final = 64
_POST_TIMEOUT_S: Final = 10
_MAX_CAUSE_CHARS: Final = 2000


class RpcError(ClawtrioError):
    """A request was answered with an error."""

    def __init__(self, message: str, code: Any = _INTERNAL_ERROR) -> None:
        super().__init__(message)
        self.code = code


class Peer:
    """Matches answers to requests. The transport gives it `send`, and calls `receive` and `close`."""

    def __init__(
        self,
        nursery: trio.Nursery,
        send: Callable[[Message], Awaitable[None]],
        on_request: OnRequest,
        on_notification: OnNotification,
    ) -> None:
        self._nursery, self._send = nursery, send
        self._on_request, self._on_notification = on_request, on_notification
        self._last_id = self._answering = 0
        self._waiting: dict[int, trio.MemorySendChannel[Message]] = {}
        self.closed = trio.Event()
        self.close_reason = ""

    async def request(self, method: str, params: Any = None, *, on_cancel: Callable[[int], None] | None = None) -> Any:
        """Raises `RpcError` or `RpcClosed`. If the wait is cancelled, `on_cancel` gets the request's id."""
        if self.closed.is_set():
            raise RpcClosed(self.close_reason)
        request_id = self._last_id = self._last_id + 1
        self._waiting[request_id], answers = trio.open_memory_channel[Message](1)
        try:
            await self._send({"id": request_id, **_call(method, params)})
            answer = await answers.receive()
        except trio.EndOfChannel:
            raise RpcClosed(self.close_reason) from None
        except trio.Cancelled:
            if on_cancel and self.awaits(request_id):
                on_cancel(request_id)
            raise
        finally:
            self._waiting.pop(request_id, None)
        if error := error_of(answer):
            raise error
        return answer.get("result")

    async def notify(self, method: str, params: Any = None) -> None:
        await self._send(_call(method, params))

    def notify_soon(self, method: str, params: Any = None) -> None:
        """Notify without waiting, and without learning whether it arrived."""
        if not self.closed.is_set():
            self._nursery.start_soon(self._post, _call(method, params))

    def awaits(self, request_id: int) -> bool:
        return request_id in self._waiting

    def receive(self, data: bytes) -> None:
        """Take a message or a batch. Anything else, such as a stray line of logging, is passed over."""
        with suppress(msgspec.DecodeError):
            decoded = decode_json(data.removeprefix(b"\xef\xbb\xbf"))
            for message in decoded if isinstance(decoded, list) else [decoded]:
                if isinstance(message, dict) and not self.closed.is_set():
                    self._dispatch(message)

    def close(self, reason: str) -> None:
        self.close_reason = self.close_reason or reason
        self.closed.set()
        while self._waiting:
            self._waiting.popitem()[1].close()

    def _dispatch(self, message: Message) -> None:
        method, message_id = message.get("method"), message.get("id")
        if not isinstance(method, str):
            if isinstance(message_id, int) and (waiter := self._waiting.pop(message_id, None)):
                waiter.send_nowait(message)
        elif message_id is None:
            self._on_notification(method, message.get("params"))
        elif self._answering >= _MAX_ANSWERING:
            self.close(f"It made more than {_MAX_ANSWERING} requests at once.")
        else:
            self._answering += 1
            self._nursery.start_soon(self._answer, message_id, method, message.get("params"))

    async def _answer(self, request_id: Any, method: str, params: Any) -> None:
        try:
            answer = {"result": await self._on_request(method, params)}
        except RpcError as error:
            answer = {"error": {"code": error.code, "message": str(error)}}
        await self._post({"id": request_id, **answer})
        self._answering -= 1

    async def _post(self, message: Message) -> None:
        with trio.move_on_after(_POST_TIMEOUT_S), suppress(ClawtrioError):
            await self._send(message)


def error_of(answer: Message) -> RpcError | None:
    """With its `data`, which often holds the cause of a bare "Internal error"."""
    if (error := answer.get("error")) is None:
        return None
    fields = error if isinstance(error, dict) else {}
    data = fields.get("data") or ""
    cause = data if isinstance(data, str) else msgspec.json.encode(data).decode()
    words = f"{fields.get('message', error)}: {cause[:_MAX_CAUSE_CHARS]}" if cause else fields.get("message", error)
    return RpcError(str(words), fields.get("code"))


def _call(method: str, params: Any) -> Message:
    return {"method": method} if params is None else {"method": method, "params": params}


def encode(message: Message, *, versioned: bool = True) -> bytes:
    return msgspec.json.encode({"jsonrpc": "2.0", **message} if versioned else message)


class Child(msgspec.Struct, frozen=True):
    peer: Peer
    pid: int
    marker: str
    """Names its `Family`."""


@asynccontextmanager
async def open_child(
    argv: Sequence[str],
    *,
    env: Mapping[str, str],
    cwd: Path | None,
    on_request: OnRequest,
    on_notification: OnNotification,
    versioned: bool = True,
    marker: str | None = None,
) -> AsyncIterator[Child]:
    """Run a program that speaks a message a line, and on leaving end it with all that it started.

    `versioned` is whether messages carry `"jsonrpc": "2.0"`. Raises `RpcClosed` if the program cannot be started.
    """
    async with open_program(argv, env=env, cwd=cwd, marker=marker) as program, open_plain_nursery() as nursery:

        async def send(message: Message) -> None:
            await program.send(encode(message, versioned=versioned) + b"\n")

        peer = Peer(nursery, send, on_request, on_notification)
        nursery.start_soon(_read, program, peer)
        try:
            yield Child(peer, program.process.pid, program.marker)
        finally:
            peer.close("It was stopped.")


async def _read(program: Program, peer: Peer) -> None:
    """Feed the peer until the program ends, and then close it with the program's last words."""
    try:
        await program.follow(by_line(peer.receive))
    except RpcClosed as error:
        peer.close(str(error))
    peer.close(program.ending)

"""JSON-RPC in both directions, and its line-delimited form over the standard streams of a child process."""

from __future__ import annotations

import os
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Final

import msgspec
import trio

from clawtrio.errors import ClawtrioError
from clawtrio.jsontext import decode_json
from clawtrio.nursery import open_plain_nursery
from clawtrio.tools.family import MARKER, Family

Message = dict[str, Any]
OnRequest = Callable[[str, Any], Awaitable[Any]]
"""Gets a method and its params, and returns the result or raises `RpcError`."""
OnNotification = Callable[[str, Any], None]

METHOD_NOT_FOUND: Final = -32601
_INTERNAL_ERROR: Final = -32603
_MAX_LINE_BYTES: Final = 32 << 20
_MAX_ANSWERING: Final = 64
_POST_TIMEOUT_S: Final = 10
_EXIT_S: Final = 0.5


class RpcError(ClawtrioError):
    """A request was answered with an error."""

    def __init__(self, message: str, code: Any = _INTERNAL_ERROR) -> None:
        super().__init__(message)
        self.code = code


class RpcClosed(ClawtrioError):
    """The other side is gone. A request that was under way may or may not have had its effect."""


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
        if (error := answer.get("error")) is not None:
            fields = error if isinstance(error, dict) else {}
            raise RpcError(str(fields.get("message", error)), fields.get("code"))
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
) -> AsyncIterator[Child]:
    """Run a program that speaks a message a line, and on leaving end it with all that it started.

    `versioned` is whether messages carry `"jsonrpc": "2.0"`. Raises `RpcClosed` if the program cannot be started.
    """
    marker, pipe = os.urandom(12).hex(), subprocess.PIPE
    try:
        process = await trio.lowlevel.open_process(
            argv, stdin=pipe, stdout=pipe, stderr=pipe, cwd=cwd, env={**env, MARKER: marker}, start_new_session=True
        )
    except (OSError, ValueError) as error:
        raise RpcClosed(f"It could not be started: {error}") from error
    assert process.stdin
    assert process.stdout
    assert process.stderr
    # One task writes, so that a sender which is cancelled never leaves half a line.
    to_write, unwritten = trio.open_memory_channel[bytes](16)

    async def send(message: Message) -> None:
        with suppress(trio.BrokenResourceError):  # The reader learns why, and closes the peer.
            await to_write.send(encode(message, versioned=versioned) + b"\n")

    try:
        async with open_plain_nursery() as nursery:
            peer = Peer(nursery, send, on_request, on_notification)
            nursery.start_soon(_write, unwritten, process.stdin)
            nursery.start_soon(_read, process, process.stdout, process.stderr, peer)
            try:
                yield Child(peer, process.pid, marker)
            finally:
                peer.close("It was stopped.")
    finally:
        with trio.CancelScope(shield=True):
            await process.stdin.aclose()
            with trio.move_on_after(_EXIT_S):
                await process.wait()
            await Family(process.pid, marker).end()
            await process.stdout.aclose()
            await process.stderr.aclose()
            with trio.move_on_after(_EXIT_S):
                await process.wait()


async def _write(lines: trio.MemoryReceiveChannel[bytes], stdin: trio.abc.SendStream) -> None:
    with lines, suppress(trio.BrokenResourceError):
        async for line in lines:
            await stdin.send_all(line)


async def _read(
    process: trio.Process, stdout: trio.abc.ReceiveStream, stderr: trio.abc.ReceiveStream, peer: Peer
) -> None:
    """Feed the peer until the program ends, and then close it with the program's last words."""
    complaint = b""

    async def keep_complaint() -> None:
        nonlocal complaint
        async for data in stderr:
            complaint = (complaint + data)[-2000:]

    async def await_exit() -> None:
        await process.wait()
        wind_down()  # A child of the program may hold its pipes open.

    def wind_down() -> None:
        nursery.cancel_scope.deadline = min(nursery.cancel_scope.deadline, trio.current_time() + 0.1)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(keep_complaint)
        nursery.start_soon(await_exit)
        unfinished = bytearray()
        async for data in stdout:
            unfinished += data
            if b"\n" in data:
                *lines, unfinished = unfinished.split(b"\n")
                for line in lines:
                    peer.receive(bytes(line))
            if len(unfinished) > _MAX_LINE_BYTES:
                peer.close(f"It sent a message of more than {_MAX_LINE_BYTES >> 20} MiB.")
                break
        wind_down()
    ending = "It closed its output." if process.returncode is None else f"It exited with code {process.returncode}."
    last_words = complaint.decode(errors="replace").strip().split("\n")[-3:]
    peer.close(" ".join([ending, *last_words]).strip())

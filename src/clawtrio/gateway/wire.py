"""The stream under a WebSocket, with a bounded buffer for all that goes out.

trio-websocket does the handshake and reads. Our own frames are put straight into the buffer: that never waits, so a
slow client holds nobody up, and the frames of one moment leave in one system call.
"""

from __future__ import annotations

import struct
from collections import deque
from contextlib import suppress
from typing import Final

import trio

from clawtrio.gateway.front import SEND_TIMEOUT_S

MAX_BUFFERED_BYTES: Final = 50 * 2**20
MAX_HANDSHAKE_BYTES: Final = 64 * 1024
CLOSE_TIMEOUT_S: Final = 1
_BATCH_BYTES: Final = 256 * 1024
_TEXT, _CLOSE = 0x81, 0x88


class Wire(trio.abc.Stream):
    def __init__(self, stream: trio.abc.Stream, already_read: bytes) -> None:
        self.is_closing = False
        self.was_too_slow = False
        self._stream, self._already_read = stream, already_read
        self._allowance: int | None = MAX_HANDSHAKE_BYTES
        self._pieces: deque[bytes | memoryview] = deque()
        self._held: list[bytes] = []
        self._holds = 0
        self._buffered = 0
        self._idle = trio.lowlevel.ParkingLot()
        self._flushing = trio.CancelScope()

    @property
    def is_trusted(self) -> bool:
        return self._allowance is None

    def trust(self) -> None:
        """Lift the limit on what a stranger may send."""
        self._allowance = None

    def send_text(self, body: bytes, tail: bytes = b"") -> None:
        self.add_text(body, tail)
        self.wake()

    def add_text(self, body: bytes, tail: bytes) -> None:
        """Buffer a frame, which leaves at the next `wake` at the latest."""
        length = len(body) + len(tail)
        head = _frame_head(_TEXT, length)
        if self._reserve(len(head) + length):
            (self._held if self._holds else self._pieces).extend((head, body, tail))

    def wake(self) -> None:
        if self._idle:
            self._idle.unpark()

    def hold(self) -> None:
        """Keep further text frames back until `release`. Pings and pongs still go out."""
        self._holds += 1

    def release(self) -> None:
        self._holds -= 1
        if not self._holds:
            self._queue_held()

    def close(self, code: int | None = None, reason: str = "") -> None:
        """Send what is buffered, for a short while, and then let `flush` return."""
        self._queue_held()
        if code is not None:
            body = struct.pack("!H", code) + reason.encode("ascii", "replace")[:123]
            self._send_raw(_frame_head(_CLOSE, len(body)) + body)
        if not self.is_closing:
            self.is_closing = True
            self._flushing.deadline = trio.current_time() + CLOSE_TIMEOUT_S
            self.wake()

    async def flush(self) -> None:
        """Send for as long as the connection lasts."""
        with self._flushing, suppress(trio.BrokenResourceError, trio.ClosedResourceError):
            while self._pieces or not self.is_closing:
                if not self._pieces:
                    await self._idle.park()
                    continue
                with trio.move_on_after(SEND_TIMEOUT_S) as sending:
                    await self._stream.send_all(self._take_batch())
                if sending.cancelled_caught:
                    self._give_up()
        self.is_closing = True
        self._pieces.clear()

    def _queue_held(self) -> None:
        if not self.is_closing:
            self._pieces += self._held
            self.wake()
        self._held.clear()

    def _send_raw(self, data: bytes) -> None:
        if self._reserve(len(data)):
            self._pieces.append(data)
            self.wake()

    def _reserve(self, size: int) -> bool:
        if self._buffered > MAX_BUFFERED_BYTES and not self.is_closing:
            self._give_up()
        self._buffered += size
        return not self.is_closing

    def _take_batch(self) -> bytes:
        batch, room = [], _BATCH_BYTES
        while self._pieces and room:
            piece = self._pieces.popleft()
            if len(piece) > room:
                self._pieces.appendleft(memoryview(piece)[room:])
                piece = piece[:room]
            batch.append(piece)
            room -= len(piece)
        self._buffered -= _BATCH_BYTES - room
        return b"".join(batch)

    def _give_up(self) -> None:
        self.is_closing = self.was_too_slow = True
        self._pieces.clear()
        self._flushing.cancel()

    # What trio-websocket uses

    async def receive_some(self, max_bytes: int | None = None) -> bytes | bytearray:
        if self._already_read:
            data, self._already_read = self._already_read, b""
            return data
        fresh = await self._stream.receive_some(max_bytes)
        if self._allowance is not None:
            self._allowance -= len(fresh)
            if self._allowance < 0:
                self.close(1009, "too much data before connect")
                raise trio.BrokenResourceError
        # `recv` cuts a large block down in place. A quiet client's last read would pin each such hole in the heap.
        return bytes(memoryview(fresh))

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        self._send_raw(bytes(data))

    async def wait_send_all_might_not_block(self) -> None:
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()


def _frame_head(first_byte: int, length: int) -> bytes:
    if length < 126:
        return bytes((first_byte, length))
    if length < 2**16:
        return struct.pack("!BBH", first_byte, 126, length)
    return struct.pack("!BBQ", first_byte, 127, length)

"""One WebSocket, from its upgrade to its close."""

from __future__ import annotations

import logging
import uuid
from contextlib import suppress
from functools import partial
from typing import Final

import msgspec
import trio
from trio_websocket import ConnectionClosed, WebSocketConnection, wrap_server_stream
from wsproto.utilities import ProtocolError

from clawtrio.errors import ClawtrioError, InvalidRequest, Unavailable
from clawtrio.gateway.access import Peer
from clawtrio.gateway.front import READ_BYTES, Exchange
from clawtrio.gateway.handshake import Connect, admit
from clawtrio.gateway.hub import Call, Gateway, Operator
from clawtrio.gateway.protocol import (
    INTERNAL_ERROR,
    MAX_FRAME_BYTES,
    OPENCLAW_TUI,
    Refusal,
    RequestFrame,
    error_frame,
    open_event_frame,
    response_frame,
)
from clawtrio.gateway.wire import Wire
from clawtrio.jsontext import decode_json
from clawtrio.logs import contained

log = logging.getLogger("clawtrio.gateway")

HANDSHAKE_TIMEOUT_S: Final = 15
PONG_PATIENCE_S: Final = 2
MAX_OPEN_CALLS: Final = 10_000
_FRAME: Final = msgspec.json.Decoder(RequestFrame)


class _Addressed(msgspec.Struct):
    id: str


async def serve_websocket(gateway: Gateway, stream: trio.abc.Stream, upgrade: Exchange) -> None:
    wire = Wire(stream, bytes(upgrade.received))
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_converse, gateway, wire, upgrade.peer, nursery)
            await wire.flush()
            nursery.cancel_scope.cancel()
    except* ProtocolError as errors:
        log.debug("A client broke the WebSocket protocol: %s", errors.exceptions[0])
    except* UnicodeError:
        if wire.is_trusted:
            raise
        log.debug("A client's upgrade has a header that wsproto cannot decode")
    if wire.was_too_slow:
        log.warning("Closed a client that did not keep up", extra={"fields": {"address": upgrade.peer.address}})


async def _converse(gateway: Gateway, wire: Wire, peer: Peer, nursery: trio.Nursery) -> None:
    with suppress(ConnectionClosed):
        with trio.move_on_after(HANDSHAKE_TIMEOUT_S) as handshake:
            # After a bad upgrade this never returns. It closes the wire, which ends the task.
            request = await wrap_server_stream(
                nursery, wire, max_message_size=MAX_FRAME_BYTES, receive_buffer_size=READ_BYTES
            )
            socket = await request.accept()
            operator = await _greet(gateway, wire, socket, peer)
        if handshake.cancelled_caught:
            wire.close(1008, "handshake timeout")
        elif operator:
            await _take_requests(gateway, operator, socket)
    wire.close()


async def _greet(gateway: Gateway, wire: Wire, socket: WebSocketConnection, peer: Peer) -> Operator | None:
    nonce, request_id = str(uuid.uuid4()), "connect"
    wire.send_text(open_event_frame("connect.challenge", {"nonce": nonce, "ts": gateway.engine.clock()}), b"}")
    try:
        try:
            frame = decode_json(await socket.get_message(), _FRAME)
            request_id = frame.id
            if frame.method != "connect":
                raise Refusal("invalid handshake: the first request must be connect")
            asked = decode_json(bytes(frame.params), msgspec.json.Decoder(Connect))
        except msgspec.DecodeError as error:
            raise Refusal(f"invalid connect params: {error}") from None
        operator, hello = await admit(gateway, wire, peer, nonce, asked)
    except ClawtrioError as error:
        log.info("Turned a client away", extra={"fields": {"address": peer.address, "reason": str(error)[:200]}})
        wire.send_text(error_frame(request_id, error))
        reason = error.details["code"] if isinstance(error, Refusal) and error.details else None
        wire.close(1002 if reason == "PROTOCOL_MISMATCH" else 1008, str(error))
        return None
    if asked.client.id == OPENCLAW_TUI:
        operator.after_acceptance = partial(_hold_for_a_round_trip, gateway, wire, socket)
    wire.trust()
    wire.send_text(response_frame(request_id, hello))
    return operator


def _hold_for_a_round_trip(gateway: Gateway, wire: Wire, socket: WebSocketConnection) -> None:
    """OpenClaw's TUIs act on a response only after the events that they read with it.

    They would miss that a run has begun or ended, and refuse all further input. A pong shows that the read is over.
    """

    async def release_at_pong() -> None:
        with contained("A ping"), trio.move_on_after(PONG_PATIENCE_S), suppress(ConnectionClosed, ProtocolError):
            await socket.ping()
        wire.release()

    wire.hold()
    gateway.nursery.start_soon(release_at_pong)


async def _take_requests(gateway: Gateway, operator: Operator, socket: WebSocketConnection) -> None:
    gateway.operators.add(operator)
    try:
        while True:
            message = await socket.get_message()
            if frame := _read_frame(operator, message):
                operator.calls.add(call := Call(gateway, operator, frame.id))
                if operator.device_id and not gateway.devices.paired(operator.device_id):
                    operator.dismiss(1008, "device removed")
                    return
                # Trio starts tasks in any order. Waiting for each to begin keeps sends, aborts and resets in order.
                begun = trio.Event()
                gateway.nursery.start_soon(_handle, call, frame, begun)
                del message, frame  # An idle connection must not keep its last attachment alive.
                await begun.wait()
    finally:
        gateway.operators.discard(operator)
        gateway.subscribers.discard(operator)
        gateway.followed.pop(operator, None)
        operator.wire.close()
        for wait in operator.waits:
            wait.cancel()


def _read_frame(operator: Operator, message: str | bytes) -> RequestFrame | None:
    try:
        return decode_json(message, _FRAME)
    except msgspec.DecodeError as error:
        request_id = "invalid"
        with suppress(msgspec.DecodeError):
            request_id = decode_json(message, msgspec.json.Decoder(_Addressed)).id
        operator.wire.send_text(error_frame(request_id, InvalidRequest(f"invalid request frame: {error}")))
        return None


async def _handle(call: Call, frame: RequestFrame, begun: trio.Event) -> None:
    begun.set()
    operator, method = call.operator, call.gateway.methods.get(frame.method)
    try:
        if method is None:
            raise InvalidRequest(f"unknown method: {frame.method[:100]}")
        operator.require(method.scope)
        if len(operator.calls) > MAX_OPEN_CALLS:
            raise Unavailable(f"{MAX_OPEN_CALLS:,} requests of this connection are waiting for their responses.")
        if (payload := await method.handler(call, method.decode(bytes(frame.params)))) is not None:
            call.answer(payload)
    except ClawtrioError as error:
        call.fail(error)
    except Exception:
        log.exception("The method %s failed", frame.method)
        call.fail(Refusal(INTERNAL_ERROR, "UNAVAILABLE"))
    finally:
        operator.calls.remove(call)

"""Each limit, and input that is not what it should be."""

import json
import random
import socket
from contextlib import suppress

import pytest
import trio

from clawtrio.gateway import front, hub, listener, opening, websocket, wire
from clawtrio.testing import ScriptedModel
from tests.support.gateway import COMPLETIONS, MAIN, TOKEN, Client, Refused, shown

UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n\r\n"
)


def masked(value, first_byte=0x81):
    """A client's frame, with a mask of zeros."""
    body = value if isinstance(value, bytes) else json.dumps(value).encode()
    length = bytes([0x80 | len(body)]) if len(body) < 126 else b"\xfe" + len(body).to_bytes(2)
    return bytes([first_byte]) + length + bytes(4) + body


CONNECT = masked(
    {
        "type": "req",
        "id": "1",
        "method": "connect",
        "params": {"minProtocol": 4, "maxProtocol": 4, "client": {"id": "cli"}}
        | {"scopes": ["operator.read"], "auth": {"token": TOKEN}},
    }
)


async def until(condition):
    with trio.fail_after(20):
        while not condition():
            await trio.sleep(0.002)


async def upgraded(served):
    stream = await served.stream()
    await stream.send_all(UPGRADE)
    assert (await stream.receive_some()).startswith(b"HTTP/1.1 101")
    return stream


async def test_a_stranger_may_send_little(serve):
    client = await (await serve()).open()
    await client.request("connect", padding="x" * 70_000)
    assert await client.close_code() == 1009


async def test_a_frame_past_the_limit_closes_the_connection(serve, monkeypatch):
    monkeypatch.setattr(websocket, "MAX_FRAME_BYTES", 200_000)
    client = await (await serve()).connect()
    await client.call("health", padding="x" * 199_000)
    await client.request("health", padding="x" * 201_000)
    assert await client.close_code() == 1009


async def test_silent_connections_are_closed(serve, monkeypatch):
    monkeypatch.setattr(front, "HEAD_TIMEOUT_S", 0.3)
    monkeypatch.setattr(front, "BODY_TIMEOUT_S", 0.01)
    monkeypatch.setattr(websocket, "HANDSHAKE_TIMEOUT_S", 0.2)
    served = await serve(COMPLETIONS)
    assert await served.raw(b"GET /heal", half_close=False) == b""
    assert await (await served.open()).close_code() == 1008
    assert (await served.http("POST", "/v1/chat/completions", headers={"content-length": 5})).status == 408


async def test_long_heads_and_bodies_are_refused(serve):
    served = await serve(COMPLETIONS)
    for size in (40_000, 400_000):
        assert (await served.http("GET", "/healthz", headers={"cookie": "x" * size})).status == 431
    assert (await served.http("POST", "/v1/chat/completions", headers={"content-length": 2**30})).status == 413


async def test_a_body_of_unstated_length_is_cut_off(serve, monkeypatch):
    monkeypatch.setattr("clawtrio.gateway.completions.MAX_FRAME_BYTES", 100)
    served = await serve(COMPLETIONS)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n"
    request = f"{head}Transfer-Encoding: chunked\r\n\r\nff\r\n{'x' * 255}\r\n"
    assert (await served.raw(request.encode(), half_close=False)).startswith(b"HTTP/1.1 413")


async def test_connections_are_limited_and_counted_back(serve, monkeypatch):
    monkeypatch.setattr(listener, "MAX_CONNECTIONS", 2)
    served = await serve()
    first, _ = await served.connect(), await served.connect()
    request = served.request_bytes("GET", "/healthz")
    assert await served.raw(request) == b""
    await first.socket.aclose()
    with trio.fail_after(20):
        while not await served.raw(request):
            pass


async def test_one_address_elsewhere_cannot_take_every_connection(serve, monkeypatch):
    monkeypatch.setattr(listener, "MAX_CONNECTIONS_FROM_ELSEWHERE", 1)
    served = await serve()
    await served.connect()
    assert await served.raw(served.request_bytes("GET", "/healthz"))
    monkeypatch.setattr(listener, "is_loopback", lambda address: False)
    assert await served.raw(served.request_bytes("GET", "/healthz")) == b""


async def test_open_calls_and_pending_turns_are_limited(serve, monkeypatch):
    monkeypatch.setattr(websocket, "MAX_OPEN_CALLS", 2)
    served = await serve({"clawtrio": {"maxPending": 1}})
    client = await served.connect()
    run = await client.send("hello")
    with pytest.raises(Refused, match="maxPending") as full:
        await client.send("more")
    assert (full.value.code, full.value.frame["error"]["retryable"]) == ("UNAVAILABLE", True)
    for _ in range(2):
        await client.request("agent.wait", runId=run)
    with pytest.raises(Refused, match="requests of this connection"):
        await client.call("health")
    [operator] = served.gateway.operators
    await client.socket.aclose()
    await until(lambda: not operator.calls)


@pytest.mark.parametrize(("limit", "value"), [("MAX_BUFFERED_BYTES", 500_000), ("SEND_TIMEOUT_S", 0.5)])
async def test_a_client_that_stops_reading_is_closed_and_others_miss_nothing(serve, monkeypatch, limit, value):
    monkeypatch.setattr(wire, limit, value)
    served = await serve()
    async with await upgraded(served) as slow:
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        await slow.send_all(CONNECT)
        quick = await served.connect()
        await until(lambda: len(served.gateway.operators) == 2)
        for n in range(1, 41):
            served.gateway.broadcast("tick", {"n": n, "padding": "x" * 200_000})
            await quick.event("tick", lambda tick, n=n: tick["n"] == n)
        await until(lambda: len(served.gateway.operators) == 1)
    assert [frame["seq"] for frame in quick.frames if "seq" in frame] == list(range(1, 41))


async def test_a_crowd_that_only_listens_hears_everything(serve):
    served = await serve(model=ScriptedModel(otherwise="ok"))
    talker, *crowd = [await served.connect() for _ in range(2 * hub.CROWD + 5)]
    for _ in range(2):
        run = (await talker.ask("hello"))["runId"]
        for client in crowd:
            await client.end_of(run)
            assert client.frames[2:] == [frame for frame in talker.frames if "seq" in frame]


async def test_ticks_and_frames_of_every_length_arrive(serve, monkeypatch):
    monkeypatch.setattr(opening, "TICK_S", 0.05)
    served = await serve()
    client = await served.connect()
    assert (await client.event("tick"))["ts"]
    sizes = [*range(60, 90), *range(65_470, 65_500), 700_000]
    for size in sizes:
        served.gateway.broadcast("chat", "x" * size)
    await client.call("health")
    assert list(map(len, client.events("chat"))) == sizes


async def test_openclaws_tui_hears_nothing_of_its_run_until_it_has_read_the_response(serve):
    served = await serve(model=ScriptedModel("ok"))
    watcher, received = await served.connect(), b""
    hello = {"minProtocol": 4, "maxProtocol": 4, "client": {"id": "openclaw-tui"}, "scopes": ["operator.write"]}
    async with await upgraded(served) as tui:
        for method, params in [
            ("connect", {**hello, "auth": {"token": TOKEN}}),
            ("chat.send", {"sessionKey": MAIN, "message": "hi", "idempotencyKey": "r"}),
        ]:
            await tui.send_all(masked({"type": "req", "id": "1", "method": method, "params": params}))
        await watcher.end_of("r")
        with trio.fail_after(20):
            while received[-6:-4] != b"\x89\x04":
                received += await tui.receive_some()
            assert received[:-6].endswith(b'"status":"started"}}')
            await tui.send_all(masked(received[-4:], 0x8A))
            while b'"final"' not in received:
                received += await tui.receive_some()


async def test_a_bad_frame_gets_an_error_and_the_connection_goes_on(serve):
    served = await serve(model=ScriptedModel("ok"))
    client = await served.connect()
    for number, text in enumerate(["{", "[]", '{"params":' + "[" * 100_000, b"\xff"], 1):
        await client.socket.send_message(text)
        await client.frame(lambda frame: frame.get("id") == "invalid" and not frame["ok"], number)
    await client.socket.send_message('{"id": "7", "method": 5}')
    with pytest.raises(Refused, match="invalid request frame"):
        await client.response("7")
    with pytest.raises(Refused, match="unknown method: nothing"):
        await client.call("nothing")
    with pytest.raises(Refused, match=r"invalid chat\.send params.*sessionKey"):
        await client.call("chat.send", message="hello")
    await client.ask("half \ud83d and whole \ud83d\ude00")
    first = (await client.call("chat.history", sessionKey=MAIN))["messages"][0]
    assert shown(first) == "half \ufffd and whole \U0001f600"


@pytest.mark.parametrize(
    "headers",
    [
        b"Host: localhost\r\nConnection: \xc0",
        b"Host: localhost\r\nSec-WebSocket-Protocol: \xc0",
        b"Host: localhost\r\nSec-WebSocket-Extensions: \xc0",
        b"Host: xn--a\r\nVia: a proxy",
    ],
)
async def test_an_upgrade_with_a_header_that_cannot_be_decoded_is_closed_without_a_traceback(serve, headers):
    assert await (await serve()).raw(UPGRADE.replace(b"Host: localhost", headers)) == b""


def damaged(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        at = rng.randrange(len(data))
        splice = rng.choice([b"", b"\r\n", b"\0", b"-1", b"9" * 30, rng.randbytes(2), data[:at][-20:]])
        data[at : at + rng.choice([0, 1, 1, 5])] = splice
    return bytes(data)


@pytest.mark.parametrize("seed", range(2))
async def test_damaged_http_and_websocket_bytes_crash_nothing(serve, seed):
    rng, served = random.Random(seed), await serve(COMPLETIONS, ScriptedModel(otherwise="ok"))
    question = {"messages": [{"role": "user", "content": "hi"}], "stream": True}
    requests = [
        UPGRADE,
        UPGRADE + CONNECT,
        served.request_bytes("GET", "/healthz", headers={"connection": "keep-alive"}, token=None) * 2,
        served.request_bytes("HEAD", "/web/app.js?v=1", headers={"origin": "http://localhost"}, token=None),
        served.request_bytes("POST", "/v1/chat/completions", question, {"expect": "100-continue"}),
    ]
    frames = CONNECT + masked(b"hi", 0x89) + masked(b'{"type":"req",', 0x01) + masked(b'"id":"2"}', 0x80)
    for _ in range(200):
        served.gateway.access._guesses.clear()
        reply = await served.raw(damaged(rng, rng.choice(requests)))
        assert reply == b"" or reply.startswith(b"HTTP/1.1 ")
    for _ in range(60):
        served.gateway.access._guesses.clear()
        async with await upgraded(served) as stream:
            await stream.send_all(damaged(rng, frames + masked(b"\x03\xe8", 0x88) + masked(b"", 0x89)))
            await stream.send_eof()
            with trio.fail_after(20), suppress(trio.BrokenResourceError):
                while await stream.receive_some():
                    pass
    assert (await served.http("GET", "/healthz")).status == 200
    await until(lambda: not served.gateway.operators)


ODD_VALUES = [None, True, 0, -1, 1, 2**70, 1e308, 0.5, "", " ", "main", "global", "agent:", "agent:x:y", "../..", "\0"]
ODD_VALUES += ["\ud83d", "x" * 1000, "custom", "deny", "9:9", "/new", [], ["main"], [{}], {}, {"a": [1]}]


@pytest.mark.parametrize("seed", range(2))
async def test_odd_params_get_a_response_and_crash_nothing(serve, seed):
    rng, served = random.Random(seed), await serve(model=ScriptedModel(otherwise="ok"))
    client: Client = await served.connect()
    await client.ask("hello")
    usual = {"key": MAIN, "sessionKey": MAIN, "message": "hi", "keys": [MAIN], "runId": "r", "entryId": "e"}
    usual |= {"type": "custom", "customType": "x"}
    for _ in range(400):
        method = rng.choice(list(served.gateway.methods.values()))
        names = getattr(method.params, "__struct_encode_fields__", ("key", "model", "label", "fastMode", "pinned"))
        odd = {name: rng.choice(ODD_VALUES) for name in rng.sample(names, min(len(names), rng.randint(0, 2)))}
        client.frames.clear()
        with suppress(Refused):
            await client.call(method.name, **usual | odd)
        assert not serve.crashes, (method.name, odd)


async def test_deep_data_is_refused_or_stays_readable(serve):
    client = await (await serve(model=ScriptedModel(otherwise="ok"))).connect()
    params = {"key": MAIN, "type": "custom_message", "customType": "x", "content": "hi", "details": "?"}
    for depth in (50, 150, 600, *range(930, 1000, 5)):
        frame = json.dumps({"type": "req", "id": str(depth), "method": "sessions.append", "params": params})
        client.frames.clear()
        await client.socket.send_message(frame.replace('"?"', "[" * depth + "]" * depth))
        assert (await client.frame(lambda frame: frame["type"] == "res"))["ok"] == (depth == 50)
    assert len((await client.call("chat.history", sessionKey=MAIN))["messages"]) == 1


async def test_half_a_character_from_a_model_harms_nothing(serve):
    served = await serve()
    client = await served.connect()
    run = await client.send("hello")
    held = await served.model.next_call()
    for piece in ("Hello ", "a \ud83d", "\ude00 b \ud83d c"):
        held.stream(piece)
    assert "\U0001f600" in shown(await client.event("chat", lambda event: shown(event).endswith("c")))
    await client.call("chat.abort", sessionKey=MAIN)
    assert (await client.end_of(run))["state"] == "aborted"

"""Every request is answered once, whatever goes wrong. The client fails a test if a response comes twice."""

from contextlib import nullcontext, suppress

import pytest

from clawtrio.config.load import load_config
from clawtrio.errors import InvalidRequest
from clawtrio.gateway import opening, wire
from clawtrio.gateway.client import Disconnected, open_client
from clawtrio.gateway.hub import HttpRoute, Method
from clawtrio.gateway.protocol import INTERNAL_ERROR, READ, Params
from clawtrio.testing import ScriptedModel
from tests.support.crashing_disk import FullDisk
from tests.support.gateway import COMPLETIONS, MAIN, PATIENCE_S, TOKEN, Device, Port, Refused, open_served

HELLO = {"messages": [{"role": "user", "content": "hello"}]}


@pytest.fixture(autouse=True)
def patient_goodbye(monkeypatch):
    monkeypatch.setattr(opening, "GOODBYE_S", PATIENCE_S)
    monkeypatch.setattr(wire, "CLOSE_TIMEOUT_S", PATIENCE_S)


def responses(client, request_id):
    frames = (frame for frame in client.frames if frame.get("id") == request_id)
    return ["ok" if frame["ok"] else frame["error"].get("details", {}).get("code") for frame in frames]


@pytest.mark.parametrize("trouble", [nullcontext, FullDisk])
async def test_every_method_answers(tmp_path, trouble):
    async with open_served(tmp_path, model=ScriptedModel(otherwise="ok")) as served:
        client = await served.connect()
        entry_id = (await client.call("chat.inject", sessionKey=MAIN, message="A note"))["messageId"]
        likely = {"key": MAIN, "sessionKey": MAIN, "keys": [MAIN], "message": "hello", "query": "hello", "id": "none"}
        likely |= {"entryId": entry_id, "type": "custom", "customType": "note", "label": "Plans"}
        likely["runId"] = (await client.ask("hello"))["runId"]
        with trouble():
            for method in sorted(
                served.gateway.methods, key=lambda name: name in ("sessions.reset", "sessions.delete")
            ):
                for params in ({}, likely):
                    with suppress(Refused):
                        await client.response(request_id := await client.request(method, **params))
                        await client.response(request_id, 2 if method == "agent" else 1)
        await client.call("health")
    assert not [frame for frame in client.frames if frame.get("error", {}).get("message") == INTERNAL_ERROR]


async def test_a_disk_that_fills_up_leaves_no_turn_unanswered(tmp_path):
    async with open_served(tmp_path, COMPLETIONS) as served:
        client = await served.connect()
        turn = await client.request("agent", message="hello")
        held = await served.model.next_call()
        with FullDisk():
            held.answer("ok")
            await client.frame(lambda frame: frame.get("id") == turn, 2)
            for stream in (False, True):
                assert (await served.http("POST", "/v1/chat/completions", {**HELLO, "stream": stream})).status == 503


async def test_stopping_answers_what_is_open(tmp_path, nursery):
    async with open_served(tmp_path) as served:
        client = await Port(served.port, nursery).connect()
        sent = await client.request("chat.send", sessionKey="other", message="hello")
        turn = await client.request("agent", message="hello")
        await client.response(sent)
        wait = await client.request("agent.wait", runId=(await client.response(turn))["runId"])
        await client.call("health")
    assert await client.close_code() == 1012
    assert [responses(client, each) for each in (sent, turn, wait)] == [["ok"], ["ok", "CLOSING"], ["CLOSING"]]
    assert not any(frame.get("error", {}).get("retryable") for frame in client.frames)


async def test_a_command_takes_such_an_answer_for_a_lost_connection(serve, tmp_path):
    served = await serve()

    async def linger(call, params):
        call.operator.dismiss(1012, "gateway stopping")

    served.gateway.add_methods(Method("linger", READ, Params, linger))
    async with open_client(load_config(tmp_path, {"gateway": {"auth": {"token": TOKEN}}}, {}), served.port) as client:
        with pytest.raises(Disconnected):
            await client.call("linger")


@pytest.mark.parametrize("stream", [False, True])
async def test_stopping_ends_a_completion_with_an_error(tmp_path, stream):
    async with open_served(tmp_path, COMPLETIONS) as served:
        socket = await served.stream()
        await socket.send_all(served.request_bytes("POST", "/v1/chat/completions", {**HELLO, "stream": stream}))
        (await served.model.next_call()).stream("So far")
        received = await socket.receive_some() if stream else b""
    async with socket:
        received += b"".join([piece async for piece in socket])
    assert received.startswith(b"HTTP/1.1 200" if stream else b"HTTP/1.1 503")
    assert received.count(b"The gateway is stopping") == 1
    assert received.endswith(b"data: [DONE]\n\n\r\n0\r\n\r\n") == stream


async def test_a_removed_device_hears_of_its_open_requests(serve):
    served, device = await serve(), Device()
    client = await served.connect(device=device)
    wait = await client.request("agent.wait", runId=await client.send("hello"))
    removal = await client.request("device.pair.remove", deviceId=device.id)
    assert await client.close_code() == 1008
    assert [responses(client, each) for each in (wait, removal)] == [["CLOSING"], ["ok"]]


async def test_a_fault_of_a_route_is_a_500(serve):
    async def fail(gateway, exchange):
        raise KeyError("a private detail")

    served = await serve()
    served.gateway.add_routes(HttpRoute("GET", "/fail", fail))
    reply = await served.http("GET", "/fail")
    assert (reply.status, b"private" in reply.body) == (500, False)
    assert "a private detail" in serve.crashes.pop()


async def test_half_a_character_in_an_answer_or_an_error_is_replaced(serve):
    """A file's name that is not UTF-8 has them."""

    async def name(call, params):
        return {"path": "caf\udce9"}

    async def refuse(*_):
        raise InvalidRequest("caf\udce9")

    served = await serve()
    served.gateway.add_methods(Method("name", READ, Params, name), Method("refuse", READ, Params, refuse))
    served.gateway.add_routes(HttpRoute("GET", "/refuse", refuse))
    client = await served.connect()
    with pytest.raises(Refused, match="caf\ufffd"):
        await client.call("refuse")
    assert await client.call("name") == {"path": "caf\ufffd"}
    assert (await served.http("GET", "/refuse")).json["error"]["message"] == "caf\ufffd"

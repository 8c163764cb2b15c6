"""The probes, the metrics, the page's files and OpenAI's API."""

import json

import pytest
import trio
from prometheus_client.parser import text_string_to_metric_families

from clawtrio.envelope import QueueOptions
from clawtrio.errors import ModelError
from clawtrio.gateway import completions, pages
from clawtrio.gateway.completions import _Said
from clawtrio.gateway.front import HttpError, json_response
from clawtrio.gateway.hub import HttpRoute, Method
from clawtrio.gateway.protocol import Params
from clawtrio.messages import Image, Usage, text_of
from clawtrio.testing import ScriptedModel
from tests.support.gateway import ADMIN, COMPLETIONS, READ

PATH = "/v1/chat/completions"


def question(content="hello", **more):
    return {"model": "openclaw", "messages": [{"role": "user", "content": content}], **more}


def chunks(reply):
    *events, done = reply.body.decode().removesuffix("\n\n").split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events]


async def test_probes_need_nothing_and_connections_are_kept(serve):
    served = await serve()
    assert (await served.http("GET", "/healthz", token=None)).json == {"ok": True, "status": "live"}
    assert (await served.http("GET", "/readyz?x=1", token=None)).json["ready"]
    assert (await served.http("HEAD", "/health")).body == b""
    assert (await served.http("POST", "/health")).headers["allow"] == "GET"
    assert (await served.http("GET", "/v1/models")).status == 404
    kept = served.request_bytes("GET", "/ready", headers={"connection": "keep-alive"})
    assert (await served.raw(kept * 3)).count(b"200 OK") == 3


async def test_metrics_are_behind_the_token(serve):
    served = await serve(model=ScriptedModel("ok"))
    await (await served.connect()).ask("hello")
    assert (await served.http("GET", "/metrics", token=None)).status == 401
    families = text_string_to_metric_families((await served.http("GET", "/metrics")).body.decode())
    samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert samples["clawtrio_turns_total", "answered"] == samples[("clawtrio_operators",)] == 1
    assert samples["clawtrio_lane_width", "main"] == 4


async def test_only_the_listed_files_are_served_with_a_policy_and_a_tag(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "FOLDER", tmp_path)
    (tmp_path / "index.html").write_text("<p>Hi")
    (tmp_path / "other.js").write_text("1")
    served = await serve()
    page = await served.http("GET", "/", token=None)
    assert (page.body, page.headers["content-type"]) == (b"<p>Hi", "text/html; charset=utf-8")
    assert "default-src 'none'" in page.headers["content-security-policy"]
    cached = {"if-none-match": page.headers["etag"]}
    assert (await served.http("GET", "/", headers=cached)).status == 304
    (tmp_path / "index.html").write_text("<p>Changed")
    assert (await served.http("GET", "/", headers=cached)).status == 200
    for path in ("/other.js", "/web/app.js", "/web/", "/web/../index.html", "/web/%2e%2e/index.html"):
        assert (await served.http("GET", path)).status == 404


async def test_a_service_adds_a_method_a_route_and_an_event(serve):
    class Ring(Params, frozen=True):
        how_often: int

    async def ring(call, params):
        call.gateway.broadcast("bell", {"times": params.how_often})
        return {}

    async def bell(gateway, exchange):
        return json_response([exchange.path, (await exchange.read_body(10)).decode()])

    served = await serve()
    served.gateway.add_methods(Method("bell.ring", READ, Ring, ring))
    served.gateway.add_routes(HttpRoute("POST", "/bell/*", bell))
    served.gateway.add_events("bell", scope=ADMIN)
    admin, reader = await served.connect(), await served.connect(scopes=[READ])
    await reader.call("bell.ring", howOften=2)
    assert (await admin.event("bell"), reader.events("bell")) == ({"times": 2}, [])
    assert (await served.http("POST", "/bell/door", b"ding")).json == ["/bell/door", "ding"]
    assert (await served.http("POST", "/bell/door", token=None)).status == 401


async def test_a_completion_is_a_turn_without_commands(serve):
    served = await serve(COMPLETIONS, ScriptedModel(otherwise="Hi"))
    earlier = [("system", "Be terse."), ("user", "my cat is Pamuk"), ("assistant", "noted"), ("user", "/new")]
    messages = [{"role": role, "content": content} for role, content in earlier]
    for _ in range(2):
        reply = await served.http("POST", PATH, {"model": "openclaw/main", "messages": messages, "user": "ada"})
        assert reply.json["choices"][0]["message"] == {"role": "assistant", "content": "Hi"}
    request = served.model.requests[-1]
    first, _, second = (text_of(message.content) for message in request.messages)
    assert request.system.endswith("Be terse.")
    assert ("Pamuk" in first, "Pamuk" in second, second.endswith("/new")) == (True, False, True)
    assert await served.engine.sessions.get("openai-user:ada")

    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
    await served.http("POST", PATH, question([{"type": "text", "text": "see"}, picture]))
    [message] = served.model.requests[-1].messages
    assert Image("iVBORw0KGgo=", "image/png") in message.content


async def test_a_stream_has_its_pieces_its_usage_and_its_errors(serve):
    served = await serve(COMPLETIONS)

    async def script():
        (await served.model.next_call()).answer(["Good ", "morning"], Usage(input=5, output=2))
        (await served.model.next_call()).answer(ModelError("No.", "bad_request"))
        held = await served.model.next_call()
        held.stream("Half")
        held.answer(ModelError("No.", "bad_request"))

    served.nursery.start_soon(script)
    asked = question(stream=True, stream_options={"include_usage": True})
    role, *pieces, finish, usage = chunks(await served.http("POST", PATH, asked))
    assert role["choices"][0]["delta"]["role"] == "assistant"
    assert "".join(piece["choices"][0]["delta"]["content"] for piece in pieces) == "Good morning"
    assert (finish["choices"][0]["finish_reason"], usage["usage"]["total_tokens"]) == ("stop", 7)
    early = await served.http("POST", PATH, asked)
    assert (early.status, early.headers["x-should-retry"]) == (502, "false")
    assert "No." in chunks(await served.http("POST", PATH, asked))[-1]["error"]["message"]


async def test_pieces_that_are_waiting_go_out_as_one(serve):
    served = await serve(COMPLETIONS, ScriptedModel(["word "] * 1000))
    _, *pieces, _ = chunks(await served.http("POST", PATH, question(stream=True)))
    assert "".join(piece["choices"][0]["delta"]["content"] for piece in pieces).split() == ["word"] * 1000
    assert len(pieces) < 100


def test_a_stream_goes_on_after_a_retry_only_if_the_text_is_repeated():
    said = _Said()
    said.add("One. Tw")
    said.rewind("One. ")
    assert [said.add("T"), said.add("wo."), said.add(" Three")] == ["", "o.", " Three"]
    said.rewind("")
    with pytest.raises(HttpError):
        said.add("Uno")


@pytest.mark.parametrize("stream", [False, True])
async def test_hanging_up_aborts_the_turn(serve, stream):
    served = await serve(COMPLETIONS)
    watcher = await served.connect()
    async with await served.stream() as socket:
        await socket.send_all(served.request_bytes("POST", PATH, question(stream=stream)))
        held = await served.model.next_call()
    assert (await watcher.event("chat"))["state"] == "aborted"
    assert held.hung_up.is_set()


async def test_two_requests_to_one_session_each_get_their_own_answer(serve):
    served, answers = await serve(COMPLETIONS), {}
    watcher = await served.connect()

    async def ask(text):
        reply = await served.http("POST", PATH, question(text), {"x-openclaw-session-key": "shared"})
        answers[text] = reply.json["choices"][0]["message"]["content"]

    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask, "a")
        held = await served.model.next_call()
        nursery.start_soon(ask, "b")
        await watcher.event("agent", lambda event: event["data"]["phase"] == "queued")
        held.answer("A")
        (await served.model.next_call()).answer("NO_REPLY")
    assert answers == {"a": "A", "b": ""}


async def test_a_quiet_stream_is_kept_alive_and_still_tells_of_a_failure(serve, monkeypatch):
    monkeypatch.setattr(completions, "KEEP_ALIVE_S", 0.01)
    served, received = await serve(COMPLETIONS), b""
    async with await served.stream() as socket:
        await socket.send_all(served.request_bytes("POST", PATH, question(stream=True)))
        with trio.fail_after(5):
            while received.count(b": working\n\n") < 2:
                received += await socket.receive_some()
        (await served.model.next_call()).answer(ModelError("No credit.", "bad_request"))
        async for piece in socket:
            received += piece
    assert b"No credit." in received


async def test_what_openais_libraries_send_back_and_leave_empty_is_taken(serve):
    served = await serve(COMPLETIONS, ScriptedModel('{"n": 1}'))
    declined = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "tool_calls": None}
    form = {"type": "json_schema", "json_schema": {"name": "count", "schema": {"required": ["n"]}}}
    asked = question(response_format=form, stream_options={"include_usage": None}, temperature=None)
    reply = await served.http("POST", PATH, {**asked, "messages": [declined, *asked["messages"]]})
    assert reply.json["choices"][0]["message"]["content"] == '{"n": 1}'
    assert '{"required":["n"]}' in served.model.requests[0].system


async def test_a_full_queue_refuses_the_new_request_and_not_one_that_waits(serve):
    served = await serve({**COMPLETIONS, "messages": {"queue": {"cap": 1}}})
    for text in ("runs", "waits"):
        await served.engine.submit("shared", text, queue=QueueOptions(mode="followup"))
    with trio.fail_after(5):
        reply = await served.http("POST", PATH, question(), {"x-openclaw-session-key": "shared"})
    assert reply.status == 429


async def test_bad_completion_requests_say_why(serve):
    served = await serve(COMPLETIONS)
    remote_picture = {"type": "image_url", "image_url": {"url": f"{served.gateway.url}a.png"}}
    for body, words in [
        (b"{", "not a chat completion"),
        (b'{"tool_choice":' + b"[" * 100_000, "nested"),
        (question(model="gpt-4"), "no model"),
        (question(model="openclaw/nobody"), "no agent"),
        (question(""), "empty"),
        (question(messages=[]), "user's"),
        (question(tool_choice="required"), "own tools"),
        (question([remote_picture]), "fetches nothing"),
    ]:
        reply = await served.http("POST", PATH, body)
        assert (reply.status, words in reply.json["error"]["message"]) == (400, True), reply.body
    assert (await served.http("POST", PATH, question(), token="wrong")).status == 401
    assert (await served.http("GET", "/v1/models/gpt-4")).status == 404
    assert not served.model.requests

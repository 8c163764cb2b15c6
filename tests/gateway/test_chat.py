"""Turns, as a client of the protocol sees them."""

import base64
import json

import pytest
import trio

from clawtrio.envelope import Outcome
from clawtrio.errors import ModelError
from clawtrio.gateway.methods import history as history_methods
from clawtrio.gateway.relay import delta_gap_s, ending
from clawtrio.messages import Image, text_of
from clawtrio.testing import ScriptedModel, call
from tests.support.gateway import APPROVALS, MAIN, READ, WRITE, Refused, shown

FOLLOWUP = {"messages": {"queue": {"mode": "followup"}}}
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(40)).decode()


def story(client, run_id):
    """What a client was told of one run, in order."""
    payloads = [frame["payload"] for frame in client.frames if frame.get("payload", {}).get("runId") == run_id]
    return [each.get("state") or each.get("data", {}).get("phase") or each.get("status") for each in payloads]


async def test_a_plain_turn_is_five_frames_without_a_null_or_a_gap(serve, monkeypatch):
    monkeypatch.setattr("clawtrio.gateway.relay.delta_gap_s", lambda _: 60)  # However slowly the pieces come.
    client = await (await serve(model=ScriptedModel(["Good ", "morning"]))).connect(caps=["lean-events"])
    end = await client.ask("hello", "Main")
    assert (end["sessionKey"], shown(end)) == (MAIN, "Good morning")
    assert story(client, end["runId"]) == ["started", "start", "delta", "end", "final"]
    assert [frame["seq"] for frame in client.frames if "seq" in frame] == [1, 2, 3, 4]
    assert "null" not in json.dumps(client.frames)


async def test_pipelined_sends_keep_their_order_and_each_response_comes_first(serve):
    served = await serve({"messages": {"queue": {"mode": "followup", "cap": 50}}})
    client = await served.connect(caps=["lean-events"])
    requests = [
        await client.request("chat.send", sessionKey=MAIN, message=f"m{n}", idempotencyKey=f"r{n}") for n in range(30)
    ]
    await client.response(requests[-1])
    for n in range(30):
        held = await served.model.next_call()
        assert held.news.endswith(f"m{n}")
        held.answer("ok")
    await client.end_of("r29")
    for n in range(1, 30):
        assert story(client, f"r{n}") == ["started", "queued", "start", "delta", "end", "final"]


async def test_a_pipelined_abort_stops_what_came_before_it_and_not_what_comes_after(serve):
    served = await serve()
    client = await served.connect()
    for n in range(10):
        await client.request("chat.send", sessionKey=f"s{n}", message="a", idempotencyKey=f"a{n}")
        aborting = await client.request("chat.abort", sessionKey=f"s{n}")
        await client.request("chat.send", sessionKey=f"s{n}", message="b", idempotencyKey=f"b{n}")
        assert (await client.response(aborting))["runIds"] == [f"a{n}"]


async def test_a_repeated_key_runs_once_and_says_how_far_it_is(serve):
    served = await serve()
    client = await served.connect()
    again = {"sessionKey": MAIN, "message": "pay", "idempotencyKey": "once"}
    first, second = await client.request("chat.send", **again), await client.request("chat.send", **again)
    assert [(await client.response(each))["status"] for each in (first, second)] == ["started", "in_flight"]
    held = await served.model.next_call()
    assert (await client.call("chat.send", **again))["status"] == "in_flight"
    held.answer("paid")
    await client.end_of("once")
    repeated = await client.call("chat.send", **again)
    assert (repeated["status"], repeated["outcome"]["text"]) == ("ok", "paid")
    assert len(served.model.requests) == story(client, "once").count("final") == 1
    assert not served.gateway.on_accepted


async def test_a_steered_message_ends_with_an_empty_final_that_names_its_run(serve):
    served = await serve()
    client = await served.connect()
    lead = await client.send("start")
    held = await served.model.next_call()
    steered = await client.send("also this")
    held.answer("One.")
    (await served.model.next_call()).answer("Two.")
    end = await client.end_of(steered)
    assert story(client, steered) == ["started", "steered", "final"]
    assert (end["answeredBy"], shown(end), shown(await client.end_of(lead))) == (lead, "", "One.\n\nTwo.")


@pytest.mark.parametrize(
    ("status", "reason", "state", "stop_reason", "words"),
    [
        ("aborted", "user", "aborted", "rpc", None),
        ("aborted", "interrupt", "aborted", "interrupt", "interrupted"),
        ("aborted", "reset", "aborted", "reset", "reset"),
        ("dropped", "overflow", "aborted", "overflow", "dropped"),
        ("dropped", "interrupt", "aborted", "interrupt", "dropped"),
        ("aborted", "timeout", "error", "timeout", "timed out"),
        ("aborted", "stalled", "error", "stalled", "stalled"),
        ("failed", "No credit.", "error", "error", "No credit."),
    ],
)
def test_each_bad_ending_says_what_it_was(status, reason, state, stop_reason, words):
    found, fields = ending(Outcome(run_id="r", session_key=MAIN, status=status, ended_at=1, reason=reason))
    assert (found, fields["stopReason"], fields["outcome"]) == (state, stop_reason, status)
    assert words in fields["errorMessage"] if words else "errorMessage" not in fields
    assert (state == "error" or status == "dropped") == bool(words and words in shown(fields))


async def test_a_failure_and_a_timeout_are_each_one_error(serve):
    client = await (await serve(model=ScriptedModel(ModelError("No credit.", "bad_request")))).connect()
    failed, late = await client.ask("hello"), await client.ask("hello", timeoutMs=50)
    assert "No credit." in failed["errorMessage"] == shown(failed)
    assert [event["state"] for event in client.events("chat")] == ["error", "error"]
    assert late["stopReason"] == "timeout"


async def test_deltas_are_coalesced_and_a_held_one_follows_unprompted(serve):
    served = await serve()
    client = await served.connect()
    run = await client.send("write")
    held = await served.model.next_call()
    for _ in range(2000):
        held.stream("word ")
    await client.event("chat", lambda event: shown(event).count("word") == 2000)
    first, rest = client.events("chat", run)
    assert shown(first).strip() == "word"
    assert first["deltaText"] + rest["deltaText"] == shown(rest)


def test_the_gap_between_deltas_grows_with_the_text():
    assert [delta_gap_s(length) for length in (1, 20_000, 40_000, 10**7)] == [0.05, 0.2, 0.4, 100]


async def test_tool_events_go_to_those_who_asked_for_them(serve):
    def double(n: int) -> int:
        """Doubles."""
        return 2 * n

    served = await serve(model=ScriptedModel(call("double", n=21), "Done"), tools=[double])
    cards, plain, watcher = await served.connect(caps=["tool-events"]), await served.connect(), await served.connect()
    await watcher.call("sessions.subscribe")
    run = (await cards.ask("go"))["runId"]
    start, result = [event["data"] for event in cards.events("agent") if event["stream"] == "tool"]
    assert (start["args"], shown(result["result"]), result["isError"]) == ({"n": 21}, "42", False)
    await plain.end_of(run)
    assert {event["stream"] for event in plain.events("agent")} == {"lifecycle", "assistant"}
    changed = await watcher.event("sessions.changed", lambda event: event.get("phase") == "end")
    assert (changed["sessionKey"], changed["hasActiveRun"]) == (MAIN, False)
    assert len(watcher.events("session.tool")) == 2
    assert shown(watcher.events("session.message")[0]) == "go"
    assert not plain.events("sessions.changed")


@pytest.mark.parametrize(("decision", "ran"), [("allow-once", True), ("deny", False)])
async def test_a_command_waits_for_an_approver(serve, decision, ran):
    served = await serve(model=ScriptedModel(call("exec", command="echo $((6*7))"), "Done"))
    writer, approver = await served.connect(scopes=[WRITE]), await served.connect(scopes=[READ, APPROVALS])
    run = await writer.send("go")
    asked = await approver.event("exec.approval.requested")
    notice = await writer.event("chat", lambda event: event.get("noticeFor") == run)
    assert notice["runId"] != run
    assert notice["message"]["command"]
    assert await approver.call("exec.approval.list") == [asked]
    assert (await approver.call("chat.history", sessionKey=MAIN))["approvals"] == [asked]
    assert "rights" in (await writer.ask("/new"))["errorMessage"]
    assert (await writer.ask(f"/approve {asked['id']}"))["state"] == "error"
    await approver.call("exec.approval.resolve", id=asked["id"], decision=decision)
    assert (await approver.event("exec.approval.resolved"))["decision"] == decision
    await writer.end_of(run)
    assert ("42" in text_of(served.model.requests[-1].messages[-1].content)) == ran
    assert not writer.events("exec.approval.requested")
    with pytest.raises(Refused) as late:
        await approver.call("exec.approval.resolve", id=asked["id"], decision="deny")
    assert late.value.code == "APPROVAL_NOT_FOUND"


async def test_pending_turns_show_in_history_and_in_the_list_until_they_are_stopped(serve):
    served = await serve(FOLLOWUP)
    client = await served.connect()
    running = await client.send("first")
    (await served.model.next_call()).stream("So far")
    queued = await client.send("second")
    history = await client.call("chat.history", sessionKey=MAIN)
    assert history["inFlightRun"] == {"runId": running, "text": "So far"}
    assert [turn["phase"] for turn in history["pendingTurns"]] == ["running", "queued"]
    assert (await client.call("turns.get", runId=queued))["turn"]["behind"] == running
    listed = await client.call("turns.list", limit=1)
    assert (len(listed["pending"]), listed["hasMore"]) == (1, True)
    assert {"name": "main", "width": 4, "running": 1, "waiting": 0} in listed["lanes"]
    assert (await client.call("agent.wait", runId=running, timeoutMs=1))["status"] == "timeout"

    stop = await client.call("chat.send", sessionKey=MAIN, message="/stop")
    assert stop["runIds"] == [queued, running]
    assert shown(await client.end_of(running)) == "So far"
    assert (await client.end_of(stop["runId"]))["message"]["command"]
    assert {turn["runId"] for turn in (await client.call("turns.list"))["ended"]} == {running, queued, stop["runId"]}
    assert await client.call("turns.get", runId="unknown") == {"turn": None}


async def test_agent_is_answered_twice(serve):
    model = ScriptedModel("Four.", ModelError("No.", "bad_request"))
    client = await (await serve({"agents": {"list": [{"id": "main"}, {"id": "ops"}]}}, model)).connect()
    request = await client.request("agent", message="2+2?", agentId="ops", idempotencyKey="sum", timeout=0)
    assert (await client.response(request))["sessionKey"] == "agent:ops:main"
    assert (await client.response(request, 2))["result"]["payloads"][0]["text"] == "Four."
    assert (await client.call("agent.wait", runId="sum"))["status"] == "ok"
    session_id = (await client.call("sessions.describe", key="main", agentId="ops"))["session"]["sessionId"]
    request = await client.request("agent", message="again", sessionId=session_id)
    assert (await client.response(request))["sessionKey"] == "agent:ops:main"
    with pytest.raises(Refused, match="No\\.") as failure:
        await client.response(request, 2)
    assert (failure.value.code, failure.value.frame["payload"]["status"]) == ("UNAVAILABLE", "error")


async def test_a_turn_outlives_its_client(serve):
    served = await serve()
    client, other = await served.connect(), await served.connect()
    await client.call("agent", message="hello", idempotencyKey="r")
    held = await served.model.next_call()
    await client.socket.aclose()
    held.answer("Still here")
    assert shown(await other.end_of("r")) == "Still here"


async def test_a_side_question_leaves_the_conversation_alone(serve):
    served = await serve(model=ScriptedModel("Noted.", "Pamuk."))
    client = await served.connect()
    await client.ask("my cat is Pamuk")
    assert "message" not in await client.ask("/btw who is my cat?")
    [side] = client.events("chat.side_result")
    assert (side["question"], side["text"], side["isError"]) == ("who is my cat?", "Pamuk.", False)
    assert "my cat is Pamuk" in text_of(served.model.requests[-1].messages[0].content)
    assert len((await client.call("chat.history", sessionKey=MAIN))["messages"]) == 2


@pytest.mark.parametrize(
    "upload",
    [
        {"mimeType": "IMAGE/PNG", "content": f"{PNG[:20]}\r\n{PNG[20:]}"},
        {"content": f"data:image/png;base64,{PNG}"},
        {"source": {"type": "base64", "media_type": "image/png", "data": PNG}},
    ],
)
async def test_an_image_reaches_the_model_and_the_history(serve, upload):
    served = await serve(model=ScriptedModel("A cat."))
    client = await served.connect()
    await client.ask("", attachments=[upload])
    assert Image(PNG, "image/png") in served.model.requests[0].messages[0].content
    assert PNG not in json.dumps(await client.call("chat.history", sessionKey=MAIN))
    assert PNG in json.dumps(await client.call("chat.history", sessionKey=MAIN, includeImages=True))


async def test_a_text_file_stays_text_and_other_files_are_refused(serve):
    served = await serve(model=ScriptedModel("Read."))
    client = await served.connect()
    note = base64.b64encode("\ufeffçay /queue interrupt".encode()).decode()
    await client.ask("see", attachments=[{"fileName": "a.md", "content": note}])
    assert text_of(served.model.requests[0].messages[0].content).endswith("'a.md':\nçay /queue interrupt")
    for content, why in [(PNG, "neither"), ("not base64!", "base64"), ("", "empty")]:
        with pytest.raises(Refused, match=why):
            await client.send("see", attachments=[{"mimeType": "application/pdf", "content": content}])


async def test_history_pages_backwards_and_shrinks_to_its_byte_limit(serve, monkeypatch):
    client = await (await serve(model=ScriptedModel(otherwise="ok"))).connect()
    questions = [f"{n} " + "x" * 500 for n in range(6)]
    for question in questions:
        await client.ask(question)
    [cut] = (await client.call("chat.history", sessionKey=MAIN, limit=1, offset=3, maxChars=3))["messages"]
    assert shown(cut).startswith("4 x\n[")
    assert not (await client.call("chat.history", sessionKey=MAIN, offset=99))["messages"]
    monkeypatch.setattr(history_methods, "MAX_HISTORY_BYTES", 3000)
    pages = [await client.call("chat.history", sessionKey=MAIN)]
    with trio.fail_after(20):
        while pages[0]["hasMore"]:
            pages.insert(0, await client.call("chat.history", sessionKey=MAIN, before=pages[0]["before"]))
    assert len(pages) > 1
    assert [shown(row) for page in pages for row in page["messages"]][::2] == questions

"""What clients read that follow a conversation by the `assistant` stream or by `session.message`."""

import pytest

from clawtrio.envelope import TurnOptions
from clawtrio.errors import ModelError
from clawtrio.testing import ScriptedModel, call
from tests.support.gateway import MAIN, shown

FOLLOWUP = {"messages": {"queue": {"mode": "followup"}}}
TUI = {"id": "openclaw-tui", "mode": "ui", "platform": "linux"}


def double(n: int) -> int:
    """Doubles."""
    return 2 * n


def rows(client):
    return [(event["message"]["role"], shown(event)) for event in client.events("session.message")]


async def row(client, text):
    return await client.event("session.message", lambda event: shown(event) == text)


async def test_the_assistant_stream_is_whole_before_the_lifecycle_ends(serve):
    client = await (await serve(model=ScriptedModel(["Good ", "morning, ", "Ada"]))).connect()
    await client.ask("hello")
    start, *pieces, end = (event["data"] for event in client.events("agent"))
    assert (start["phase"], end["phase"]) == ("start", "end")
    assert "".join(piece["delta"] for piece in pieces) == pieces[-1]["text"] == "Good morning, Ada"


async def test_the_assistant_stream_says_when_text_is_taken_back(serve):
    served = await serve()
    client = await served.connect()
    run = await client.send("hello")
    held = await served.model.next_call()
    held.stream("Half")
    held.answer(ModelError("Gone.", "network"))
    (await served.model.next_call()).answer("Whole")
    await client.end_of(run)
    pieces = [event["data"] for event in client.events("agent") if event["stream"] == "assistant"]
    assert [(each["text"], each.get("replace")) for each in pieces] == [("Half", None), ("", True), ("Whole", None)]


@pytest.mark.parametrize("greeting", [{"caps": ["lean-events"]}, {"client": TUI}])
async def test_a_lean_client_is_told_a_reply_once(serve, greeting):
    served = await serve(model=ScriptedModel("Hi", "HEARTBEAT_OK"))
    lean, full = await served.connect(**greeting), await served.connect()
    for client in (lean, full):
        await client.call("sessions.subscribe")
    await full.ask("hello")
    await row(full, "Hi")
    await served.engine.submit(MAIN, "Anything?", run_id="heartbeat:1", options=TurnOptions(ack_max_chars=9))
    await lean.end_of("heartbeat:1")
    assert rows(lean) == [("user", "hello")]
    assert {event["stream"] for event in lean.events("agent")} == {"lifecycle"}


async def test_subscribers_get_each_row_of_the_history_once_and_in_order(serve):
    script = [*(call("double", n=n) for n in range(6)), "Done", "NO_REPLY", *(f"answer {n}" for n in range(12))]
    served = await serve(FOLLOWUP, ScriptedModel(*script), tools=[double])
    client = await served.connect()
    await client.call("sessions.subscribe")
    for n in range(14):
        await client.request("chat.send", sessionKey=MAIN, message=f"question {n}")
    await row(client, "answer 11")
    await client.call("chat.inject", sessionKey=MAIN, message="A note")
    assert (await row(client, "A note"))["session"]["key"] == MAIN
    history = (await client.call("chat.history", sessionKey=MAIN))["messages"]
    assert [event["message"] for event in client.events("session.message")] == history
    assert (await client.call("sessions.get", key="main"))["messages"] == history
    assert len(history) == 14 + 12 + 13 + 1


async def test_a_row_that_is_read_before_word_of_it_comes_is_told_once(serve):
    served = await serve()
    client, heard = await served.connect(), []
    await client.call("sessions.subscribe")
    with served.engine.listen(heard.append):
        await served.engine.sessions.inject(MAIN, "first")
    await row(client, "first")
    for event in heard:
        served.engine._core.ledger.publish(event)
    await served.engine.sessions.inject(MAIN, "second")
    await row(client, "second")
    assert [text for _, text in rows(client)] == ["first", "second"]


async def test_one_session_can_be_followed_from_the_middle_of_a_run(serve):
    served = await serve()
    client = await served.connect()
    run = await client.send("old")
    (await served.model.next_call()).answer("Old answer")
    await client.end_of(run)
    served.engine.post(MAIN, "new")
    held = await served.model.next_call()
    assert await client.call("sessions.messages.subscribe", key="main") == {"subscribed": True, "key": MAIN}
    await client.call("chat.inject", sessionKey="other", message="Elsewhere")
    held.answer("New answer")
    await row(client, "New answer")
    await client.call("sessions.messages.unsubscribe", key="main")
    await client.call("chat.inject", sessionKey=MAIN, message="Unheard")
    await client.call("chat.history", sessionKey=MAIN)
    assert [text for role, text in rows(client) if role == "assistant"] == ["New answer"]
    assert not client.events("sessions.changed")


async def test_a_heartbeats_alert_is_a_row_and_its_prompt_is_not(serve):
    served = await serve(model=ScriptedModel("Hi", "The disk is full."))
    client = await served.connect()
    await client.call("sessions.subscribe")
    await client.ask("hello")
    await row(client, "Hi")
    await served.engine.submit(MAIN, "Anything?", run_id="heartbeat:1", options=TurnOptions(ack_max_chars=9))
    await row(client, "The disk is full.")
    assert [text for _, text in rows(client)] == ["hello", "Hi", "The disk is full."]
